"""Kernels for processors: lowered to one vector-loop form, which is printed as LLVM IR."""

from functools import partial

from ostinato._codegen.cpu.architectures import architecture_of
from ostinato._codegen.cpu.llvm import print_program
from ostinato._codegen.cpu.lowering import LoopGenerator
from ostinato._codegen.generator import Generator
from ostinato._plan.plan import Target


def generator(target: Target) -> Generator:
    return LoopGenerator(architecture_of(target).machine, partial(print_program, has_vnni="vnni" in target.features))
