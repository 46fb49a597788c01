"""Triton source for NVIDIA GPUs. Only `worker` and `prelude` import Triton."""

from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.dispatch import TritonGenerator
from ostinato._plan.plan import Target


def generator(target: Target) -> TritonGenerator:
    return TritonGenerator(Chip.of(target))
