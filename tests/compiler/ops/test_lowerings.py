"""Each row is a model with free sizes, the feeds that it is compared with onnxruntime on, and perhaps an opset."""

import pytest

from tests.compiler.ops.tables import feeds, model
from tests.support import agree

MATRICES = "3x5 1x1 0x4 7x20"
IMAGES = "2x4x7x9 1x4x3x3 1x4x12x5"

ELEMENTWISE = [
    ("Add(x, w)", "2x3,2x3 2x1,1x3 1x1,4x2 0x3,1x3"),
    ("Sum(x, w, z, x, w, z, x)", "2x3,3,2x1 0x1,1,1x1"),
    ("a = Mul(x, x); Mul(a, x)", "40:uint8<200"),
    ("a = Sub(x, 5); b = Div(a, -3); c = Mod(a, -3); Add(b, c)", "30:int64"),
    ("a = Sub(x, 4); Pow(a, w)", "30:int64,30:int64"),
    ("a = Less(x, w); Where(a, x, 0.5)", "3x5,5 0x1,1"),
    ("Clip(x, , 0.5)", MATRICES),
    ("Clip<min = -0.5, max = 0.25>(x)", MATRICES, 9),
    ("a = Mul(x, 300.0); Cast<to = 5>(a)", MATRICES),
    ("PRelu(x, normal[4, 1, 1])", IMAGES),
    ("Softmax(x)", "2x3x4 1x1x1", 11),
    ("LogSoftmax<axis = 0>(x)", MATRICES),
    ("Hardmax(x)", "3x5 1x1"),
]
VIEWS = [
    ("Reshape(x, [0, -1, 2])", "3x4 1x2 5x10"),
    ("a = Shape(x); b = Gather(a, [1, 0]); Reshape(x, b)", "3x5 1x1 2x7"),
    ("a = Shape(w); Reshape<allowzero = 1>(x, a)", "2x6,4x3 0x2,5x0"),
    ("Squeeze(x)", "1x3x1 2x1x2"),
    ("a = Unsqueeze(x, [-1, 0]); a2 = Transpose(a); Flatten<axis = -2>(a2)", MATRICES),
    ("a = Shape(w); Expand(x, a)", "3x1,2x1x4 1x1,0x2x2"),
    ("Tile(x, [2, 3])", MATRICES),
    ('DepthToSpace<blocksize = 2, mode = "CRD">(x)', IMAGES),
    ("SpaceToDepth<blocksize = 2>(x)", "2x3x4x6 1x1x2x2"),
    ("Slice(x, [1, -3], [-1, 9223372036854775807])", MATRICES),
    ("Slice(x, [-1, 6], [-9223372036854775807, 1], [0, 1], [-1, -2])", MATRICES),
    ("Slice(x, [-30], [4], [1], [3])", MATRICES),
    ("a = Shape(w); b = Neg(a); Slice(x, b, [2147483647])", "5,2 5,0 5,9 0,1"),
    ("y, u, v = Split<axis = 1, num_outputs = 3>(x)", "2x8 0x3 1x9"),
    ("Concat<axis = 1>(x, w, z, x, w)", "2x3,2x1,2x4 1x0,1x2,1x0 0x1,0x1,0x1"),
    ("Pad(x, [1, -1, 0, 2], 1.5)", "3x5 1x2 0x4"),
    ('Pad<mode = "reflect">(x, [2, 1, 0, 2])', "3x5 7x3"),
    ('Pad<mode = "edge">(x, [2, -1, 0, 3])', "3x5 1x2"),
    ('Pad<mode = "wrap">(x, [2, 1, 0, 2])', "3x5 2x2"),
    ("Trilu<upper = 0>(x, -1)", MATRICES),
    ("a = Size(x); Range(a, 1, -2)", "9 1 0"),
    ("a = Size(x); b = Cast<to = 1>(a); Range(0.0, b, 1.0)", "9 1 0"),
    ("a = Abs(x); Range(0.0, a, 0.125)", ":float32"),
]
LOOKUPS = [
    ("a = Sub(w, 3); Gather<axis = 1>(x, a)", "2x3,2x2:int64<6 1x4,0x1:int64"),
    ("Gather(x, -1)", "3x5 1x0"),
    ("GatherElements(x, w)", "3x5,7x4:int32<3"),
    ("GatherND<batch_dims = 1>(x, w)", "2x3x4,2x5x1:int64<3 1x1x2,1x1x1:int64<1"),
    ("OneHot<axis = 0>(x, 4, [0.5, 2.0])", "2x3:int64<6 1x1:int64"),
    ("ScatterElements(x, w, z)", "3x5,6x4:int64<3,6x4"),
    ('ScatterElements<axis = 1, reduction = "max">(x, w, z)', "3x5,3x9:int64<5,3x9"),
    ('ScatterND<reduction = "add">(x, w, z)', "4x3,9x1:int64<4,9x3 2x1,0x1:int64,0x1"),
    ("y, u = TopK(x, [3])", "2x5 1x3 0x4 2x70 1x1500 1x40000"),
]
REDUCTIONS = [
    ("ReduceSum<keepdims = 0>(x, [0])", MATRICES),
    ("ReduceMean<axes = [0, -1]>(x)", "2x3x4 1x1x1", 13),
    ("ReduceMax(x)", "3x5:int32 1x1:int32"),
    ("ReduceLogSumExp(x, [1])", MATRICES),
    ("ArgMin<axis = 1, select_last_index = 1>(x)", "3x40:int32 1x1:int32"),
    ("CumSum<exclusive = 1, reverse = 1>(x, 1)", MATRICES),
    ("LayerNormalization(x, w, z)", "3x5,5,5 0x2,2,2 2x300,300,300"),
    ("BatchNormalization(x, normal[4], normal[4], normal[4], [1.0, 2.0, 0.5, 3.0])", IMAGES),
    ("InstanceNormalization(x, normal[4], normal[4])", IMAGES),
    ("GroupNormalization<num_groups = 2>(x, normal[4], normal[4])", IMAGES),
    ("LRN<size = 3, alpha = 0.5>(x)", IMAGES),
]
PRODUCTS = [
    ("MatMul(x, w)", "2x1x3x4,5x4x2 1x1x1x1,1x1x1 1x2x3x0,2x0x2"),
    ("MatMul(x, w)", "4,2x4x3"),
    ("Gemm<transA = 1, alpha = 0.5, beta = 2.0>(x, w, z)", "4x3,4x5,5 1x1,1x1,1"),
    ('Einsum<equation = "bhwc,hkc->bhwk">(x, w)', "2x3x4x5,3x6x5 1x1x1x1,1x1x1"),
    ('Einsum<equation = "...ii,...j,jk">(x, w, z)', "2x3x3,2x4,4x5"),
    ("Det(x)", "2x4x4 1x1x1"),
    ("Attention<is_causal = 1>(x, w, z)", "2x4x5x8,2x2x5x8,2x2x5x4 1x4x1x8,1x2x1x8,1x2x1x4", 23),
    ("DFT(x)", "2x12x1 1x1x1 1x7x2"),
    ("STFT(x, 3, normal[8])", "2x30x1 1x8x1"),
]
WINDOWS = [
    ("Conv<pads = [1, 0, 2, 1], strides = [2, 1], group = 2>(x, normal[6, 2, 3, 2], normal[6])", IMAGES),
    ('Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 4>(x, normal[4, 1, 4, 3])', IMAGES),
    ("Conv<dilations = [2]>(x, w)", "2x3x9,4x3x2 1x1x3,1x1x2"),
    ('Pad<mode = "wrap">(x, [0, 3, 1, 2])', "2x70 3x4 1x2"),
    ("Conv<group = 4, pads = [8, 9, 8, 7], strides = [2, 1]>(x, normal[8, 1, 17, 17], normal[8])", IMAGES),
    ("ConvTranspose<strides = [2, 2]>(x, normal[4, 3, 2, 2], normal[3])", IMAGES),
    (
        "ConvTranspose<strides = [3, 1], pads = [4, 1, 0, 2], dilations = [2, 2], group = 2>(x, normal[4, 3, 3, 2])",
        IMAGES,
    ),
    ("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 0]>(x, normal[4, 3, 3, 3])", IMAGES),
    ("ConvTranspose<strides = [3, 4], pads = [0, 5, 1, 0], group = 2>(x, normal[4, 3, 2, 7])", IMAGES),
    ("ConvTranspose<strides = [5], pads = [3, 3]>(x, normal[2, 3, 12])", "1x2x9 2x2x1"),
    ("ConvTranspose<strides = [4], pads = [2, 2], output_padding = [1]>(x, normal[2, 3, 8])", "1x2x9 2x2x1"),
    ('ConvTranspose<strides = [2, 3], auto_pad = "SAME_UPPER">(x, normal[4, 1, 3, 2])', IMAGES),
    ("y, u = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 0], ceil_mode = 1>(x)", IMAGES),
    ("MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(x)", "1x2x5x6 1x2x1x2"),
    ("AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(x)", "1x2x3x6 1x2x2x1"),
    ("AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)", IMAGES),
    ("AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)", IMAGES),
    ('LpPool<kernel_shape = [2, 2], p = 3, auto_pad = "SAME_UPPER">(x)', IMAGES),
    ("y, u = MaxPool<kernel_shape = [7, 5], pads = [3, 2, 3, 1], ceil_mode = 1>(x)", IMAGES),
    ("AveragePool<kernel_shape = [5, 7], strides = [2, 1], pads = [2, 3, 2, 3]>(x)", IMAGES),
    ("LpPool<kernel_shape = [7, 1, 7], p = 3, strides = [1, 2, 1], pads = [3, 0, 3, 3, 0, 3]>(x)", "1x2x4x5x6"),
    ("GlobalAveragePool(x)", IMAGES),
    ("Col2Im<strides = [2, 1], pads = [1, 0, 1, 0]>(x, [4, 4], [2, 3])", "2x12x6 1x6x6"),
]
SAMPLING = [
    ("Resize(x, , [1.0, 1.0, 2.0, 3.0])", IMAGES),
    (
        'Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , [1.0, 1.0, 0.7, 1.6])',
        IMAGES,
    ),
    ("a = Shape(w); Resize(x, , , a)", "1x2x4x6,1x2x7x4 1x1x1x1,1x1x3x2"),
    ('a = Shape(w); Resize<mode = "linear">(x, , , a)', "1x2x4x6,1x2x7x4 1x1x1x1,1x1x3x2"),
    ('Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , [1.0, 1.0, 0.5, 2.0])', IMAGES),
    ('Resize<mode = "cubic", exclude_outside = 1>(x, , [1.0, 1.0, 1.5, 0.8])', IMAGES),
    ('Resize<mode = "linear", antialias = 1, axes = [2, 3]>(x, , , [3, 4])', IMAGES),
    ("Resize(x, [1.0, 1.0, 0.6, 1.5])", IMAGES, 10),
    ('Upsample<mode = "linear">(x, [1.0, 1.0, 2.0, 2.0])', IMAGES, 9),
    ("GridSample(x, w)", "2x3x4x5,2x3x6x2 1x1x1x1,1x2x2x2"),
    ('GridSample<mode = "cubic", padding_mode = "border">(x, w)', "2x3x4x5,2x3x6x2"),
    ('GridSample<padding_mode = "reflection", align_corners = 1>(x, w)', "1x2x3x4x5,1x2x3x6x3"),
    (
        "a = Add(w, [-1.0, 0.0, 6.0, 9.0]); RoiAlign<output_height = 2, output_width = 3>(x, a, z)",
        "2x3x8x8,9x4,9:int64<2",
    ),
    ("a = Cast<to = 1>(w); MaxRoiPool<pooled_shape = [2, 3]>(x, a)", "9x2x7x8,6x5:int32<9"),
]
ROWS = [*ELEMENTWISE, *VIEWS, *LOOKUPS, *REDUCTIONS, *PRODUCTS, *WINDOWS, *SAMPLING]


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_a_model_with_free_sizes_agrees_with_onnxruntime(row):
    nodes, shapes, *opset = row
    inputs = feeds(shapes)
    opened = agree(model(nodes, inputs[0], *opset), *inputs)
    assert not opened.stats()["host_nodes"]
