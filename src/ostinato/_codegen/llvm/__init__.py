"""The CPU back end: the vector-loop form, printed as LLVM IR."""

from functools import partial

from ostinato._codegen.llvm.architectures import architecture_of
from ostinato._codegen.llvm.printer import print_program
from ostinato._codegen.vector.backend import VectorBackend
from ostinato._plan.plan import Target

_CORES = 8


def backend_of(target: Target) -> VectorBackend:
    architecture = architecture_of(target)
    printer = partial(print_program, architecture=architecture)
    return VectorBackend(architecture.machine, _CORES, printer, shares_host=True)
