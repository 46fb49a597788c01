"""A WebGPU binary is its WGSL, which the driver compiles when it is loaded."""

from collections.abc import Callable

from ostinato._plan.plan import Program, Target

IS_PARALLEL = False


def new_builder(target: Target) -> Callable[[Program], bytes]:
    return lambda program: program.source.encode()
