"""What is timed: a model in one type at one batch size, with its inputs and its files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.architectures import ARCHITECTURES

TOKENS = {"minilm": 16, "bert": 128}
# The kernels were developed on these four.
MODELS = (*TOKENS, "resnet50", "mobilenetv2")
TYPES = {"fp16": "float16", "fp32": "float32"}
# Two inputs are checked in turn, so a runtime that replays a stale answer fails.
SEEDS = (1, 2)


@dataclass(frozen=True)
class Case:
    """A `dynamic` text model is exported with a free batch size and length."""

    model: str
    type: str
    batch: int
    folder: Path
    dynamic: bool = False

    def __str__(self):
        return f"{self.model}_{self.type}_{'dynamic' if self.dynamic else f'b{self.batch}'}"

    @property
    def path(self):
        return self.folder / f"{self}.onnx"

    @property
    def feed_path(self):
        return self.path.with_suffix(".npz")

    @property
    def expected_path(self):
        """PyTorch's float32 answers, one for each seed. Written last, so it also marks a finished export."""
        return self.path.with_suffix(".expected.npy")

    def tolerance(self, device):
        """On CUDA, float32 products are TF32's, whose operands have float16's precision."""
        return 1e-2 if self.type == "fp16" or device == "cuda" else 1e-4

    def feed(self, seed=SEEDS[0]):
        if other := ARCHITECTURES.get(self.model):
            random, shape = np.random.default_rng(seed), (self.batch, *other.shape)
            if other.input == "input_ids":
                return {other.input: random.integers(3, 2000, shape)}
            values = images(self.batch, seed, shape[-1]) if other.input == "pixel_values" else random.normal(size=shape)
            return {other.input: values.astype(np.float16).astype(TYPES[self.type])}
        if self.model in TOKENS:
            return sentences(self.batch, TOKENS[self.model], seed)
        return {"pixel_values": images(self.batch, seed).astype(TYPES[self.type])}


def sentences(batch, length, seed):
    """Token numbers, with up to a quarter of each row padded."""
    random = np.random.default_rng(seed)
    lengths = length - random.integers(0, length // 4 + 1, (batch, 1))
    mask = (np.arange(length) < lengths).astype(np.int64)
    tokens = random.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


def images(batch, seed, side=224):
    """Patches of colour at several scales. Plain noise would average to the same features for every image."""
    random = np.random.default_rng(seed)
    layers = (random.normal(0, 0.5, (batch, 3, cells, cells)) for cells in (1, 4, 28 if side % 28 == 0 else 32, side))
    total = sum(layer.repeat(side // layer.shape[2], 2).repeat(side // layer.shape[3], 3) for layer in layers)
    return total.astype(np.float16).astype(np.float32)


def relative_error(got, expected):
    """The norm of the difference over the norm of the answer. It is infinite for a wrong shape or a NaN."""
    if got.shape != expected.shape or not np.isfinite(got).all():
        return float("inf")
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected))
