"""Writes the seeded model with the nodes that onnxruntime-genai's builder would, but without PyTorch or a network."""

import json

import numpy as np
import onnx
from onnx import helper

from benchmarks.cases import TYPES
from benchmarks.decode import weights
from benchmarks.decode.case import BLOCK, CONTEXT, EPSILON

_DATA, _PAGE = "model.onnx.data", 4096
_STANDARD = {"Add", "Cast", "Gather", "MatMul", "Mul", "ReduceSum", "Reshape", "Shape", "Sigmoid", "Sub", "Transpose"}


class _Writer:
    def __init__(self, case, data):
        self.case, self.dtype, self.data = case, np.dtype(TYPES[case.activations]), data
        self.nodes, self.initializers = [], []

    def constant(self, array):
        array, name = np.asarray(array), f"weight_{len(self.initializers)}"
        array = array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array
        if array.nbytes < _PAGE:
            self.initializers.append(onnx.numpy_helper.from_array(array, name))
            return name
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        tensor.data_location = tensor.EXTERNAL
        for key, value in {"location": _DATA, "offset": self.data.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.writelines([array.data, bytes(-array.nbytes % _PAGE)])
        self.initializers.append(tensor)
        return name

    def __call__(self, operator, *inputs, outputs=None, **attributes):
        name = f"{operator}_{len(self.nodes)}"
        domain = "" if operator in _STANDARD or operator == "SimplifiedLayerNormalization" else "com.microsoft"
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, inputs, outputs or [name], name, domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def matrix(self, shapes):
        """The weights of one product, whose outputs are those of all these matrices."""
        if not self.case.is_quantised:
            return [self.constant(_joined([weights.floats(*each) for each in shapes.items()], axis=1))]
        codes, scales = zip(*(weights.blocks(*each) for each in shapes.items()))
        return [self.constant(_joined(each, axis=0)) for each in (codes, scales)]

    def product(self, x, shapes, matrix=None, outputs=None):
        matrix = matrix or self.matrix(shapes)
        if not self.case.is_quantised:
            return self("MatMul", x, *matrix, outputs=outputs)
        sizes = {"N": sum(shape[0] for shape in shapes.values()), "K": next(iter(shapes.values()))[1]}
        # The builder asks for integer activations on the CPU alone.
        level = 4 if self.dtype == np.float32 else 0
        return self("MatMulNBits", x, *matrix, outputs=outputs, bits=4, block_size=BLOCK, accuracy_level=level, **sizes)

    def normalised(self, x, added, name):
        """The sum, and its normalisation."""
        gains = weights.gains(name, self.case.architecture.width)
        if added is None:
            return x, self("SimplifiedLayerNormalization", x, gains, epsilon=EPSILON)
        outputs = [name, "", "", f"{name}.sum"]
        return outputs[3], self("SkipSimplifiedLayerNormalization", x, added, gains, outputs=outputs, epsilon=EPSILON)


def export(case):
    """The settings are written last, so a folder that has them is whole."""
    if (settings := case.path / "genai_config.json").exists():
        return
    case.path.mkdir(parents=True, exist_ok=True)
    sizes = case.architecture
    with open(case.path / _DATA, "wb") as data:
        graph = _graph(_Writer(case, data), sizes)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), case.path / "model.onnx")
    decoder = {"filename": "model.onnx", "head_size": sizes.head_width, "hidden_size": sizes.width}
    decoder |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.key_heads}
    model = {"type": "llama", "context_length": CONTEXT, "vocab_size": sizes.vocabulary}
    model |= {"eos_token_id": 0, "pad_token_id": 0, "decoder": decoder | {"num_hidden_layers": sizes.layers}}
    settings.write_text(json.dumps({"model": model, "search": {"past_present_share_buffer": True}}))


def _graph(add, sizes):
    def declared(name, dtype, *shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])

    inputs = [declared("input_ids", np.int64, "length"), declared("attention_mask", np.int64, "total")]
    outputs = [declared("logits", add.dtype, "length", sizes.vocabulary)]
    lasts = add("Cast", add("Sub", add("ReduceSum", "attention_mask", [1], keepdims=0), [1]), to=onnx.TensorProto.INT32)
    total = add("Cast", add("Gather", add("Shape", "attention_mask"), 1), to=onnx.TensorProto.INT32)
    angles = np.outer(np.arange(CONTEXT), sizes.rope_base ** -np.linspace(0, 1, sizes.head_width // 2, endpoint=False))
    common = lasts, total, add.constant(np.cos(angles)), add.constant(np.sin(angles))
    table = add.matrix(head := {"embed_tokens": (sizes.vocabulary, sizes.width)})
    if add.case.is_quantised:
        codes = add("Reshape", table[0], [sizes.vocabulary, sizes.width // 2])
        x = add("GatherBlockQuantized", codes, "input_ids", table[1], bits=4, block_size=BLOCK, quantize_axis=1)
    else:
        x = add("Gather", add("Transpose", table[0], perm=[1, 0]), "input_ids")
    added = None
    for layer in range(sizes.layers):
        q, k, v, o, gate, up, down = ({f"layers.{layer}.{name}": each} for name, each in weights.shapes(sizes).items())
        past, present = ([f"{side}.{layer}.key", f"{side}.{layer}.value"] for side in ("past_key_values", "present"))
        inputs += [declared(name, add.dtype, sizes.key_heads, "past", sizes.head_width) for name in past]
        outputs += [declared(name, add.dtype, sizes.key_heads, "total", sizes.head_width) for name in present]
        x, y = add.normalised(x, added, f"layers.{layer}.input_layernorm")
        heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1}
        y = add.product(y, q | k | v), "", "", *past, *common
        y = add("GroupQueryAttention", *y, outputs=[f"attended.{layer}", *present], **heads)
        x, y = add.normalised(x, add.product(y, o), f"layers.{layer}.post_attention_layernorm")
        gated, raised = add.product(y, gate), add.product(y, up)
        added = add.product(add("Mul", add("Mul", gated, add("Sigmoid", gated)), raised), down)
    add.product(add.normalised(x, added, "norm")[1], head, table, outputs=["logits"])
    return helper.make_graph(add.nodes, "decoder", inputs, outputs, add.initializers)


def _joined(arrays, axis):
    return np.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]
