"""Kernels of every form, built by hand. `n` is a size that only the table knows."""

import dataclasses

from ostinato._dtypes import DType
from ostinato._ir.arithmetic import clamp, erf, exp, greater, lesser, remainder, sqrt, where
from ostinato._ir.kernel import (
    NORM,
    PEAK,
    Attention,
    Buffer,
    Contraction,
    Fixpoint,
    Pointwise,
    QuantizedMatMul,
    Read,
    Reduction,
    Rowwise,
    Scan,
    Serial,
    Size,
    Store,
)
from ostinato._ir.operators import Op, ZeroedRows
from ostinato._ir.scalar import Accumulator, Computed, Expr, carried, inside_of, masked, position, scalar, within
from ostinato._symbolic.dim import Axis, Symbol, less_than, maximum, minimum
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import substitute

n = Size(0, Symbol("n"))
FLOAT, HALF = DType.float32, DType.float16

_ORDERED = [Op.MIN, Op.MAX, Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL]
_ARITHMETIC = [*_ORDERED, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.REMAINDER, Op.NEGATE, Op.ABS]
_LOGIC = [Op.AND, Op.OR, Op.XOR, Op.NOT]
_FUNCTIONS = [Op.SQRT, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.FLOOR, Op.CEIL, Op.ROUND]
_ROUNDINGS = [Op.ROUND_FLOAT16, Op.ROUND_BFLOAT16]
_UNARY = {*_FUNCTIONS, *_ROUNDINGS, Op.NEGATE, Op.ABS, Op.NOT}


class Buffers:
    """Numbers a kernel's buffers as they are made."""

    def __init__(self):
        self.count = 0

    def new(self, dtype, size, constant=False):
        self.count += 1
        return Buffer(self.count - 1, dtype, size, constant)

    def dense(self, dtype, *axes, constant=False):
        return read(self.new(dtype, volume(axes), constant), ravel(axes, extents(axes)))

    def store(self, value, *axes, dtype=None, mask=()):
        return Store(self.new(dtype or value.dtype, volume(axes)), ravel(axes, extents(axes)), value, mask)


def read(buffer, offset, mask=()):
    return Read.simplified(buffer.dtype.compute, mask, buffer, offset)


def operators(dtype):
    """Every operator of a type, on every pair of elements."""
    make, i, j = Buffers(), Axis(16, "i"), Axis(16, "j")
    a, b = make.dense(dtype, i), make.dense(dtype, j)
    if dtype.is_float:
        ops = [*_ARITHMETIC, *_FUNCTIONS, Op.POWER, *_ROUNDINGS * (dtype is FLOAT)]
    else:
        ops = [*_ORDERED, *_LOGIC] if dtype is DType.bool else [*_ARITHMETIC, *_LOGIC, Op.SHIFT_LEFT, Op.SHIFT_RIGHT]
    values = [Expr.apply(op, a) if op in _UNARY else Expr.apply(op, a, b) for op in ops]
    values += [where(a < b, a, 1), a.astype(DType.bool) ^ (b < 1), a.astype(DType.float64) + 0.1]
    if dtype is FLOAT:
        values += [a.bitcast(DType.uint32), a * -0.0, a + 1e-40, greater(a, -float("inf")), scalar(2.5, FLOAT)]
    return Pointwise(tuple(make.store(value, i, j) for value in values), (i, j))


def storage():
    """Loads and stores of every narrow type."""
    make, i = Buffers(), Axis(n, "i")
    narrow = [HALF, DType.bfloat16, DType.int8, DType.uint8, DType.int16, DType.uint16]
    loaded = [make.dense(dtype, i) for dtype in narrow]
    stores = [make.store(x * 3 + 1, i, dtype=x.buffer.dtype) for x in loaded] + [make.store(x, i) for x in loaded]
    return Pointwise(tuple(stores), (i,))


def indexing():
    """A transpose, a padding, and offsets that are not affine."""
    make, i, j = Buffers(), Axis(n, "i"), Axis(5, "j")
    source = make.new(FLOAT, 5 * n)
    values = [
        read(source, j * n + i),
        within(inside_of([i - 2], [n]), read(source, (i - 2) * 5 + j), 7.0),
        read(source, (i - 7) % n * 5 + minimum(j + 1, 4)),
        scalar((i * 3 - 10) // 4 + j * n, DType.int64),
    ]
    stores = [make.store(value, i, j) for value in values]
    return Pointwise((*stores, make.store(values[0], i, j, mask=(less_than(j, 3), i - 1))), (i, j))


def short_strides(dtype, length=n):
    """Reads that reach both ends of their buffers, and then others that are padded."""
    make, i = Buffers(), Axis(length, "i")
    values = [read(make.new(dtype, length), length - 1 - i)]
    for step in (2, 3, 4):
        size = maximum(step * (length - 1) + 1, 0)
        source = make.new(dtype, size)
        padded = (read(source, place, inside_of([place], [size])) for place in (step * i - 5, step * i + 2))
        values += [read(source, step * i), sum(padded, read(source, size - 1 - step * i))]
    return Pointwise((make.store(sum(value * (k + 1) for k, value in enumerate(values)), i),), (i,))


def interleaving(dtype, channels):
    """Between planes and pixels, both ways."""
    make, i, c = Buffers(), Axis(n, "i"), Axis(channels, "c")
    value = make.dense(dtype, c, i) + make.dense(dtype, i, c)
    return Pointwise((make.store(value, i, c, dtype=dtype), make.store(value, c, i, dtype=dtype)), (i, c))


def borders(length, dtype=FLOAT):
    """Rows that are padded with a number, with their ends, and with their mirror images."""
    make, row, i = Buffers(), Axis(2, "row"), Axis(length + 13, "i")
    source, j = make.new(dtype, 2 * length), i - 10
    edge, mirror = (maximum(minimum(place, length - 1), 0) for place in (j, maximum(j, -j)))
    values = [within(inside_of([j], [length]), read(source, row * length + j), 7)]
    values += [read(source, row * length + place) for place in (edge, mirror)]
    stores = [make.store(value, row, i) for value in values]
    return Pointwise((*stores, make.store(values[1], row, i, mask=(j - 1,))), (row, i))


def narrow_parts(dtype):
    """Each row is copied from one of two sources."""
    make, row, i = Buffers(), Axis(3, "row"), Axis(n, "i")
    first, rest = read(make.new(dtype, n), i, (-row,)), read(make.new(dtype, 2 * n), (row - 1) * n + i, (row - 1,))
    return Pointwise((make.store(within([-row], first, rest), row, i, dtype=dtype),), (row, i))


def many_parts():
    """As a concatenation's stores are, once they have been fused."""
    make, i = Buffers(), Axis(n, "i")
    source, whole = make.new(FLOAT, 11 * n), make.new(FLOAT, 11 * n)
    return Pointwise(tuple(Store(whole, k * n + i, read(source, (10 - k) * n + i) * k) for k in range(11)), (i,))


def gathered_columns():
    make, i, j = Buffers(), Axis(11, "i"), Axis(n, "j")
    column = position(make.dense(DType.uint8, j), 256)
    return Pointwise((make.store(read(make.new(FLOAT, 11 * 256), i * 256 + column), i, j),), (i, j))


def gather(rows):
    make, i, j = Buffers(), Axis(n, "i"), Axis(8, "j")
    row = position(make.dense(DType.uint8, i), rows, "an index is out of range")
    return Pointwise((make.store(read(make.new(FLOAT, rows * 8, True), row * 8 + j), i, j),), (i, j))


def _window(make, dtype, size, channels, step, channels_first=False):
    """An image of n by 6 pixels under a square window, with padding."""
    y, x = Axis((n + step - 1) // step, "y"), Axis(6 // step, "x")
    r, s, c = Axis(size, "r"), Axis(size, "s"), Axis(channels, "c")
    place = y * step + r - size // 2, x * step + s - size // 2
    offset = ravel((c, *place), (channels, n, 6)) if channels_first else ravel((*place, c), (n, 6, channels))
    return (y, x), (r, s, c), read(make.new(dtype, n * 6 * channels), offset, inside_of(place, (n, 6)))


def depthwise(size):
    make = Buffers()
    pixels, (r, s, c), pixel = _window(make, HALF, size, 24, 1)
    total = Reduction(FLOAT, Op.ADD, (r, s), pixel * make.dense(HALF, r, s, c, constant=True))
    return Pointwise((make.store(total, *pixels, c, dtype=HALF),), (*pixels, c))


def convolution(channels, step=1, channels_first=False):
    make, k = Buffers(), Axis(40, "k")
    pixels, depth, pixel = _window(make, HALF, 3, channels, step, channels_first)
    weights = make.dense(HALF, *depth, k, constant=True)
    value = greater(Accumulator(FLOAT) + make.dense(HALF, k, constant=True) + make.dense(HALF, *pixels, k), 0)
    return Contraction((make.store(value, *pixels, k, dtype=HALF),), (), pixels, (k,), depth, pixel, weights)


def product(left, right, rows=n, columns=40, depth=100, batch=1, constant=True):
    make, i, j, k = Buffers(), Axis(rows, "i"), Axis(columns, "j"), Axis(depth, "k")
    outer = (Axis(batch, "b"),) if batch != 1 else ()
    operands = make.dense(left, *outer, i, k), make.dense(right, *outer, k, j, constant=constant)
    store = make.store(Accumulator(left.compute), *outer, i, j, dtype=left if left.is_float else None)
    return Contraction((store,), outer, (i,), (j,), (k,), *operands)


def small_byte_product():
    kernel = product(DType.uint8, DType.int8, columns=27, depth=260)
    weights = kernel.right.buffer
    return substitute(kernel, {weights: Buffer(*weights.fields[:4], is_small=True)})


def merged_products():
    make, i, j, k = Buffers(), Axis(n, "i"), Axis(96, "j"), Axis(32, "k")
    operands = make.dense(HALF, i, k), make.dense(HALF, k, j, constant=True)
    stores = []
    for own in (j, j - 32, j - 64):
        mask = inside_of([own], [32])
        value = masked(erf(Accumulator(FLOAT) * 0.1 + read(make.new(HALF, 32, True), own)), mask)
        stores.append(Store(make.new(HALF, n * 32), i * 32 + own, value, mask))
    return Contraction(tuple(stores), (), (i,), (j,), (k,), *operands)


def normalisation(rows, columns):
    make, i, j = Buffers(), Axis(rows, "i"), Axis(columns, "j")
    x = exp(make.dense(FLOAT, i, j))
    centred = x - Reduction(FLOAT, Op.ADD, (j,), x) / columns
    value = centred / sqrt(Reduction(FLOAT, Op.ADD, (j,), centred * centred) + 1) * make.dense(FLOAT, j, constant=True)
    return Rowwise((make.store(value, i, j),), (i,), (j,), True)


def reductions():
    """Down the columns of matrices, with every kind of reduction."""
    make, i, j = Buffers(), Axis(20, "i"), Axis(n, "j")
    x, whole = make.dense(FLOAT, j, i), make.dense(DType.int64, j, i)
    parts = [
        (Op.MAX, x),
        (Op.MIN, whole),
        (Op.MULTIPLY, whole | 1),
        (Op.MAX, (x > 2).astype(DType.int32)),
        (Op.ADD, scalar(2, FLOAT)),
    ]
    return Rowwise(tuple(make.store(Reduction(body.dtype, op, (j,), body), i) for op, body in parts), (i,), (j,), False)


def scan(dtype=DType.int32, rows=40, along_rows=False):
    make, i, step = Buffers(), Axis(rows, "i"), Axis(n, "step")
    order = (step, i) if along_rows else (i, step)
    x = abs(make.dense(dtype, *order))
    return Scan((make.store(Accumulator(dtype), *order),), (i,), step, Op.ADD, x)


def pointer_chase(rows, walks, limit):
    """Each walk halves its place, by a table, until that is 0, and adds up what it finds on the way."""
    make, i, j = Buffers(), Axis(rows, "i"), Axis(walks, "j")
    first, halves, gains = make.dense(DType.uint8, i, j), make.new(DType.uint8, 256, True), make.new(FLOAT, 256, True)
    start = first.astype(DType.int32), scalar(0, FLOAT)
    place, total = carried(start)
    step = place >> 1 & read(halves, Computed(256, place)).astype(DType.int32) | place >> 2
    gain = where(place > 0, read(gains, Computed(256, place)), 0)
    stores = make.store(place, i, j), make.store(total, i, j)
    return Fixpoint(stores, (i, j), start, (step, total + gain), place > 0, limit)


def euclid():
    make, i = Buffers(), Axis(n, "i")
    start = make.dense(DType.uint32, i), make.dense(DType.uint32, i)
    a, b = carried(start)
    step = where(b > 0, b, a), where(b > 0, remainder(a, greater(b, 1)), 0)
    return Fixpoint((make.store(a, i),), (i,), start, step, b > 0, 64)


def attention(dtype, queries=n, keys=n, depth=24, zeroed=ZeroedRows.NONE, reach=0, width=40):
    """Causal. The first query sees `reach` keys."""
    make, h = Buffers(), Axis(2, "h")
    q, k, d, w = Axis(queries, "q"), Axis(keys, "k"), Axis(depth, "d"), Axis(width, "w")
    reads = make.dense(dtype, q, h, d), make.dense(dtype, k, h, d), make.dense(dtype, k, h, w)
    score = within([less_than(k, 9 * q + reach)], Accumulator(FLOAT) * 0.2 + make.dense(dtype, k), -float("inf"))
    store = make.store(Accumulator(FLOAT), q, h, w, dtype=dtype)
    return Attention((store,), (h,), q, k, d, w, *reads, score, zeroed)


def with_sink(kernel):
    (store,) = kernel.stores
    share = NORM / (NORM + exp(scalar(kernel.batch[0] * 3, FLOAT) - PEAK))
    return dataclasses.replace(kernel, stores=(dataclasses.replace(store, value=store.value * share),))


def windowed_attention(dtype, window=70, **sizes):
    """Each head has its own lead of the queries over the keys."""
    kernel = attention(dtype, zeroed=ZeroedRows.MASKED, **sizes)
    lead = read(Buffer(len(kernel.buffers), DType.uint8, 2, False), kernel.batch[0]) - 100
    ends = [lead + kernel.queries + 1 - behind for behind in (window, 0)]
    score = where((ends[0] <= kernel.keys) & (ends[1] > kernel.keys), kernel.score, -float("inf"))
    return dataclasses.replace(kernel, score=score, key_range=tuple(position(clamp(end, 0, n), n + 1) for end in ends))


def partly_used_cache(dtype, queries):
    """Each head has its own number of values."""
    kernel = attention(dtype, queries=queries, zeroed=ZeroedRows.MASKED, reach=200 * (queries == 1))
    count = read(Buffer(len(kernel.buffers), DType.uint8, 2, False), kernel.batch[0])
    return dataclasses.replace(kernel, length=position(lesser(count, n), n + 1))


def softmax(rows, columns, along_rows=False):
    make, i, j = Buffers(), Axis(rows, "i"), Axis(columns, "j")
    order = (j, i) if along_rows else (i, j)
    x = make.dense(FLOAT, *order) * 3
    weight = exp(x - Reduction(FLOAT, Op.MAX, (j,), x))
    return Rowwise((make.store(weight / Reduction(FLOAT, Op.ADD, (j,), weight), *order),), (i,), (j,), True)


def whole_reduction():
    """Of a matrix whose rows have gaps between them."""
    make, i, j = Buffers(), Axis(3, "i"), Axis(n, "j")
    x = read(make.new(FLOAT, 3 * n + 6), i * (n + 2) + j)
    return Rowwise(tuple(make.store(Reduction(FLOAT, op, (i, j), x)) for op in (Op.MIN, Op.MAX)), (), (i, j), False)


def pooling(channels):
    """A row of n pixels, under a window of 3 that moves by 2."""
    make, x, s, c = Buffers(), Axis((n + 1) // 2, "x"), Axis(3, "s"), Axis(channels, "c")
    place = 2 * x + s - 1
    pixel = within(inside_of([place], [n]), read(make.new(FLOAT, n * channels), place * channels + c), -float("inf"))
    return Pointwise((make.store(Reduction(FLOAT, Op.MAX, (s,), pixel), x, c),), (x, c))


def scatter():
    """Sums of rows by a computed index, which repeats."""
    make, step, j = Buffers(), Axis(n, "step"), Axis(20, "j")
    row = position(make.dense(DType.int32, step) & 3, 4)
    update, result = make.dense(DType.int32, step, j), make.new(DType.int32, 80)
    return Serial((Store(result, row * 20 + j, read(result, row * 20 + j) + update),), (j,), (step,))


def upsampling(channels):
    """A transposed convolution: each row's columns are the channels of two pixels that lie apart."""
    make, i, half, j, k = Buffers(), Axis(n, "i"), Axis(2, "half"), Axis(channels, "j"), Axis(12, "k")
    operands = make.dense(FLOAT, i, k), make.dense(FLOAT, k, half, j, constant=True)
    return Contraction((make.store(Accumulator(FLOAT), half, i, j),), (), (i,), (half, j), (k,), *operands)


def transposed_product():
    """All three matrices lie column by column."""
    make, i, j, k = Buffers(), Axis(n, "i"), Axis(21, "j"), Axis(9, "k")
    operands = make.dense(FLOAT, k, i), make.dense(FLOAT, j, k)
    return Contraction((make.store(Accumulator(FLOAT), j, i),), (), (i,), (j,), (k,), *operands)


def framed_signal():
    """A convolution of one channel, whose padding falls within its only axis of depth."""
    make, i, j, k = Buffers(), Axis((n + 3) // 4, "i"), Axis(18, "j"), Axis(16, "k")
    place = 4 * i + k - 6
    operands = read(make.new(FLOAT, n), place, inside_of([place], [n])), make.dense(FLOAT, k, j, constant=True)
    return Contraction((make.store(Accumulator(FLOAT), i, j),), (), (i,), (j,), (k,), *operands)


def transposition(columns):
    make, b, i, j = Buffers(), Axis(2, "b"), Axis(n, "i"), Axis(columns, "j")
    value = make.dense(FLOAT, b, j, i) + make.dense(HALF, b, i, j) * make.dense(HALF, j, i)
    return Pointwise((make.store(value, b, i, j),), (b, i, j))


def image_convolution(height, width, channels, filters, border=1, types=(FLOAT, FLOAT), dilation=1):
    """Of two images, with a residual."""
    make, b, k = Buffers(), Axis(2, "b"), Axis(filters, "k")
    y, x = (Axis(size + 2 * border - 2 * dilation, name) for size, name in [(height, "y"), (width, "x")])
    r, s, c = Axis(3, "r"), Axis(3, "s"), Axis(channels, "c")
    place, image = (
        (y + r * dilation - border, x + s * dilation - border),
        make.new(types[0], 2 * height * width * channels),
    )
    pixel = read(image, ravel((b, *place, c), (2, height, width, channels)), inside_of(place, (height, width)))
    weights = make.dense(types[1], r, s, c, k, constant=True)
    store = make.store(Accumulator(pixel.dtype) + make.dense(pixel.dtype, b, y, x, k), b, y, x, k)
    return Contraction((store,), (), (b, y, x), (k,), (r, s, c), pixel, weights)


def planar_product(dtype, step, columns):
    """Two images of n pixels, which are stored with their channels first, at every `step`th place."""
    make, b, i, j, k = Buffers(), Axis(2, "b"), Axis(n, "i"), Axis(columns, "j"), Axis(6, "k")
    operands = make.dense(dtype, b, i, k), make.dense(dtype, k, j, constant=True)
    value = Accumulator(dtype) + make.dense(dtype, j) + make.dense(dtype, b, j, i)
    store = Store(make.new(dtype, 2 * columns * n * step), ((b * columns + j) * n + i) * step, value)
    return Contraction((store,), (), (b, i), (j,), (k,), *operands)


def quantized_matmul(dtype, columns, depth, block, has_zeros=False, rounds_left=False, bits=4, matrices=1):
    """With a residual. Of several matrices, each of three groups of rows looks one up."""
    make, i, j, k = Buffers(), Axis(n, "i"), Axis(columns, "j"), Axis(depth, "k")
    batch, weights = (Axis(3, "g"),) * (matrices > 1), matrices * columns * depth
    left, codes = make.dense(dtype, *batch, i, k), make.new(DType.uint32, weights * bits // 32, True)
    scales, *zeros = (make.new(dtype, weights // block, True) for _ in range(1 + has_zeros))
    store = make.store(Accumulator(FLOAT) + make.dense(dtype, *batch, i, j), *batch, i, j, dtype=dtype)
    tables, matrix = (codes, scales, next(iter(zeros), None)), picked(make, batch, matrices) if batch else 0
    return QuantizedMatMul((store,), (i,), j, k, left, *tables, block, rounds_left, None, bits, batch, matrix)


def picked(make, batch, matrices):
    return position(remainder(make.dense(DType.int32, *batch) & 0xFFFF, matrices), matrices)


def grouped_product(columns, depth, dtype=FLOAT):
    """Each of three groups of rows looks up one of five matrices."""
    make, g, i, j, k = Buffers(), Axis(3, "g"), Axis(n, "i"), Axis(columns, "j"), Axis(depth, "k")
    left, weights = make.dense(dtype, g, i, k), make.new(dtype, 5 * depth * columns, True)
    right = read(weights, (picked(make, (g,), 5) * depth + k) * columns + j)
    return Contraction((make.store(Accumulator(FLOAT), g, i, j),), (g,), (i,), (j,), (k,), left, right)


# Each with the values of n to try it at.
KERNELS = {
    "storage": (storage(), [0, 1, 300]),
    "indexing": (indexing(), [0, 1, 61]),
    "short_strides": (short_strides(FLOAT), [0, 1, 32, 75]),
    "short_strides_of_bytes": (short_strides(DType.uint8, 71), [0]),
    "pairs": (interleaving(HALF, 2), [0, 35]),
    "triples": (interleaving(FLOAT, 3), [1, 48]),
    "quadruples": (interleaving(DType.int64, 4), [21]),
    "borders": (borders(n), [1, 3, 35, 9000]),
    "known_borders": (borders(70), [0]),
    "borders_of_bytes": (borders(n, DType.uint8), [1, 3, 9, 35, 9000]),
    "parts_of_bytes": (narrow_parts(DType.int8), [0, 7, 141]),
    "parts_of_halves": (narrow_parts(HALF), [61]),
    "parts_of_flags": (narrow_parts(DType.bool), [77]),
    "many_parts": (many_parts(), [1, 2100]),
    "gathered_columns": (gathered_columns(), [0, 1030]),
    "gather": (gather(256), [0, 37]),
    "depthwise": (depthwise(3), [1, 7]),
    "wide_depthwise": (depthwise(7), [4]),
    "widest_depthwise": (depthwise(13), [3]),
    "convolution": (convolution(32), [0, 1, 7]),
    "first_convolution": (convolution(3, step=2, channels_first=True), [1, 9]),
    "wide_convolution": (image_convolution(5, n, 5, 20, border=2, dilation=2), [3, 45]),
    "byte_convolution": (image_convolution(3, n, 8, 20, types=(DType.uint8, DType.int8)), [2, 37]),
    "transposition": (transposition(37), [1, 16, 45]),
    "float32_product": (product(FLOAT, FLOAT), [1, 70]),
    "bfloat16_product": (product(DType.bfloat16, DType.bfloat16), [19]),
    "mixed_product": (product(FLOAT, HALF, columns=1), [19]),
    "byte_product": (product(DType.uint8, DType.int8, depth=700), [5]),
    "small_byte_product": (small_byte_product(), [1, 14]),
    "signed_byte_product": (product(DType.int8, DType.int8, columns=21, depth=34), [0, 1, 9]),
    "single_column": (product(FLOAT, FLOAT, columns=1, depth=37), [0, 11]),
    "int64_product": (product(DType.int64, DType.int64, depth=30), [3]),
    "free_product": (product(HALF, HALF, rows=3, columns=n + 1, depth=n, batch=2, constant=False), [0, 1, 150]),
    "large_product": (product(FLOAT, FLOAT, columns=130, depth=400), [3, 200]),
    "wide_product": (product(FLOAT, FLOAT, columns=613, depth=101), [0, 1]),
    "batched_product": (product(FLOAT, FLOAT, rows=11, columns=64, depth=7, batch=3), [0]),
    "fed_product": (product(FLOAT, FLOAT, columns=53, depth=19, batch=2, constant=False), [0, 1, 9]),
    "fed_halves": (product(HALF, HALF, rows=5, columns=n + 2, depth=9, constant=False), [0, 24, 47]),
    "deep_fed_product": (product(FLOAT, FLOAT, rows=9, columns=200, depth=2400, constant=False), [0]),
    "fed_bytes": (product(DType.uint8, DType.int8, columns=21, depth=24, batch=2, constant=False), [0, 1, 9]),
    "free_bytes": (product(DType.int8, DType.int8, rows=5, columns=n + 2, depth=2 * n, constant=False), [0, 19]),
    "vector_product": (product(FLOAT, FLOAT, rows=1, depth=n, constant=False), [0, 50]),
    "transposed_product": (transposed_product(), [1, 13]),
    "planar_product": (planar_product(FLOAT, 1, 29), [0, 1, 128, 203]),
    "strided_planar_product": (planar_product(FLOAT, 2, 3), [75]),
    "upsampling": (upsampling(24), [9]),
    "narrow_upsampling": (upsampling(2), [9]),
    "framed_signal": (framed_signal(), [1, 50]),
    "quantized_matmul": (quantized_matmul(FLOAT, 70, 96, 32), [0, 1, 2, 19]),
    "half_quantized_matmul": (quantized_matmul(HALF, 5, 256, 128, has_zeros=True), [1, 6]),
    "byte_quantized_matmul": (quantized_matmul(FLOAT, 21, 96, 32, bits=8), [1, 19]),
    "grouped_quantized_matmul": (quantized_matmul(HALF, 21, 128, 64, True, matrices=5), [0, 1, 7]),
    "grouped_product": (grouped_product(210, 250), [0, 1, 7]),
    "merged_products": (merged_products(), [20]),
    "normalisation": (normalisation(n, 100), [0, 1, 7]),
    "long_normalisation": (normalisation(2, n), [0, 1, 200, 9000]),
    "softmax": (softmax(3, n), [0, 1, 77]),
    "column_softmax": (softmax(37, n, along_rows=True), [1, 5]),
    "whole_reduction": (whole_reduction(), [0, 1, 90]),
    "pooling": (pooling(20), [0, 1, 6, 41]),
    "narrow_pooling": (pooling(1), [1, 70]),
    "scatter": (scatter(), [0, 30]),
    "reductions": (reductions(), [0, 1, 700]),
    "pointer_chase": (pointer_chase(n, 11, 16), [0, 1, 150]),
    "single_pointer_chase": (pointer_chase(n, 2, 3), [1, 13]),
    "euclid": (euclid(), [0, 1, 139]),
    "scan": (scan(), [0, 1, 9]),
    "long_scan": (scan(DType.int64, 2), [300, 9001, 70001]),
    "wide_scan": (scan(rows=2103, along_rows=True), [3]),
    "column_scan": (scan(FLOAT, 21, along_rows=True), [5, 2500]),
    "attention": (attention(HALF, zeroed=ZeroedRows.NAN), [0, 1, 20, 150]),
    "float32_attention": (attention(FLOAT, queries=5), [0, 1, 70]),
    "decoding": (attention(FLOAT, queries=1, zeroed=ZeroedRows.NAN, reach=200), [0, 1, 300]),
    "partly_used_cache": (partly_used_cache(HALF, 20), [0, 300]),
    "decoding_from_partly_used_cache": (partly_used_cache(FLOAT, 1), [1, 300]),
    "windowed_attention": (windowed_attention(HALF, reach=300), [0, 5, 330]),
    "attention_with_sink": (with_sink(attention(FLOAT, reach=1)), [20, 150]),
    "decoding_with_sink": (with_sink(attention(FLOAT, queries=1, reach=200)), [3, 300]),
    "wide_attention": (attention(HALF, queries=20, depth=1100, width=1030, reach=50), [70]),
    "wide_decoding": (attention(HALF, queries=1, depth=1100, width=1030, reach=50), [70]),
    "deep_attention": (attention(DType.bfloat16, queries=3, depth=256), [40]),
}
OPERATOR_TYPES = [FLOAT, DType.float64, DType.int32, DType.uint32, DType.int64, DType.uint64, DType.bool]
