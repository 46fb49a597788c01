"""What is timed: a decoder, the lengths of its prompts, and the number of tokens that follow."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CONTEXT, BLOCK, EPSILON = 8192, 32, 1e-5
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
# After the long prompt, this many tokens are fed one by one, and the logits of each are compared.
CHECKED = 8


@dataclass(frozen=True)
class Architecture:
    """A Llama whose head is its table of embeddings."""

    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int
    rope_base: float
    head_width: int = 64


ARCHITECTURES = {
    "smollm2-135m": Architecture(30, 576, 1536, 9, 3, 49152, 1e5),
    "llama-3.2-1b": Architecture(16, 2048, 8192, 32, 8, 128256, 5e5),
    "tiny": Architecture(2, 128, 256, 2, 1, 512, 1e4),
}


@dataclass(frozen=True)
class Case:
    """Without a `given` folder, the model has seeded weights and is written under `folder`.

    `activations` is the type of all but 4-bit weights.
    """

    name: str
    is_quantised: bool
    activations: str
    prompt: int
    long_prompt: int
    tokens: int
    folder: Path
    given: Path | None = None

    @property
    def architecture(self):
        return ARCHITECTURES[self.name]

    @property
    def path(self):
        return self.given or self.folder / f"{self.name}-{'int4-' * self.is_quantised}{self.activations}"

    @property
    def settings(self):
        return json.loads((self.path / "genai_config.json").read_text())["model"]

    @property
    def text(self):
        """The long prompt, and the tokens that are checked after it."""
        return np.random.default_rng(0).integers(100, self.settings["vocab_size"], self.long_prompt + CHECKED).tolist()


def survey(case):
    """The bytes that an average token must read, of weights and cache, and how far off the logits may be."""
    import onnx

    def itemsize(type):
        return onnx.helper.tensor_dtype_to_np_dtype(type).itemsize

    decoder = case.settings["decoder"]
    graph = onnx.load(case.path / decoder["filename"], load_external_data=False).graph
    # Of a table, a token reads one row.
    whole = {name for node in graph.node if node.op_type.startswith("MatMul") for name in node.input}
    weights = sum(
        int(np.prod(each.dims)) * itemsize(each.data_type) for each in graph.initializer if each.name in whole
    )
    caches = [itemsize(each.type.tensor_type.elem_type) for each in graph.input if each.name.startswith("past")]
    row = sum(caches) * decoder["num_key_value_heads"] * decoder["head_size"]
    # At accuracy level 4, every runtime may round activations to 8 bits.
    is_rounded = any(each.name == "accuracy_level" and each.i == 4 for node in graph.node for each in node.attribute)
    return weights + row * (case.prompt + case.tokens // 2), 1e-1 if is_rounded else 1e-2 if caches[0] == 2 else 1e-4
