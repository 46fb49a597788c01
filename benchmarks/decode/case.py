"""What is timed: a decoder, the length of its prompt, and the number of tokens that follow."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# SmolLM2-135M's, but for the number of layers.
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}
HEAD_WIDTH = ARCHITECTURE["head_dim"]


@dataclass(frozen=True)
class Case:
    """Without a `given` export, the model has seeded weights and is exported into the folder."""

    type: str
    layers: int
    prompt: int
    tokens: int
    folder: Path
    given: Path | None = None

    @property
    def path(self):
        return self.given or self.folder / f"decoder_{self.type}_{self.layers}_layers.onnx"

    @property
    def expected_path(self):
        """PyTorch's float32 logits at the `checked` places."""
        return self.folder / f"decoder_{self.layers}_layers_{self.prompt}_{self.tokens}.expected.npy"

    @property
    def capacity(self):
        return self.prompt + self.tokens

    @property
    def text(self):
        return np.random.default_rng(0).integers(100, ARCHITECTURE["vocab_size"], self.capacity).tolist()

    @property
    def checked(self):
        """The places in the text whose logits are compared, from the prompt's last to the very last."""
        return np.unique(np.linspace(self.prompt - 1, self.capacity - 1, 17).astype(int)).tolist()


def survey(case):
    """The bytes that an average token must read, of weights and cache, and how far off the logits may be."""
    import onnx

    def itemsize(type):
        return onnx.helper.tensor_dtype_to_np_dtype(type).itemsize

    graph = onnx.load(case.path, load_external_data=False).graph
    # Of a table, a token reads one row.
    lookups = ("Gather", "GroupQueryAttention", "RotaryEmbedding")
    whole = {name for node in graph.node if not node.op_type.startswith(lookups) for name in node.input}
    weights = sum(math.prod(each.dims) * itemsize(each.data_type) for each in graph.initializer if each.name in whole)
    caches = [each.type.tensor_type for each in graph.input if each.name.startswith("past")]
    row = sum(each.shape.dim[1].dim_value * HEAD_WIDTH * itemsize(each.elem_type) for each in caches)
    # onnxruntime, which then gives the expected logits, rounds activations to 8 bits.
    is_quantised = any(node.op_type == "MatMulNBits" for node in graph.node)
    tolerance = 1e-1 if is_quantised else 1e-2 if itemsize(caches[0].elem_type) == 2 else 1e-4
    return weights + row * (case.prompt + case.tokens // 2), tolerance
