"""The calls that import the compiler."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ostinato._dtypes import Array
from ostinato._errors import BuildFailure
from ostinato._onnx.model import Declaration, Model
from ostinato._plan.plan import Example, Program, Target
from ostinato._processors import usable_processors
from ostinato._runtime.compiled.progress import report
from ostinato._storage.bundle import Bundle, weight_keys

if TYPE_CHECKING:
    from ostinato._codegen.pool import BuildPool
    from ostinato._compiler.ops.lowering import Lowered

Offer: TypeAlias = Callable[[Program], None]

# Each Triton worker takes memory, and few models have work for more.
_MOST_BUILD_THREADS = 32


class Draft(NamedTuple):
    """A model that is lowered without an example, and its outputs with the types and shapes that it leaves out."""

    lowered: Lowered
    outputs: tuple[Declaration, ...]
    has_caches: bool


def draft_of(model: Model, target: Target) -> Draft:
    report(f"Compiling for {target}", 0, 100)
    from ostinato._compiler.pipeline import analyse

    lowered, outputs, updatable = analyse(model)
    # A decoder has two for each layer.
    return Draft(lowered, outputs, has_caches=len(updatable) >= 2)


def compile_plan(
    model: Model,
    target: Target,
    packed: Mapping[str, Array],
    example: Example | None,
    optimizes: bool = True,
    offer: Offer | None = None,
    draft: Draft | None = None,
) -> Bundle:
    """A Plan and all its weights, which may still be views of the model. Those in `packed` are not stored again."""
    report(stage := f"Compiling for {target}", 0, 100)
    from ostinato._compiler.context import Observer
    from ostinato._compiler.pipeline import compile_model

    weights = dict(packed)
    observer = Observer(offer, lambda fraction: report(stage, int(99 * fraction), 100))
    plan = compile_model(model, target, weights, example, optimizes, observer, draft.lowered if draft else None)
    report(stage, 100, 100)
    return Bundle([plan], {key: weights[key] for key in weight_keys(plan)})


def require_builder(target: Target) -> None:
    """Fails early if kernels cannot be built. Otherwise that would show only when a run first needs one."""
    if target.device == "cuda" and importlib.util.find_spec("triton") is None:
        raise BuildFailure("compiling for CUDA needs Triton. Install ostinato[cuda], or load a precompiled engine.")


def build_threads() -> int:
    return min(usable_processors(), _MOST_BUILD_THREADS)


def new_pool(target: Target, threads: int) -> BuildPool:
    require_builder(target)
    from ostinato._codegen.backend import build_pool

    return build_pool(target, threads)


def build_binaries(
    programs: Sequence[Program], target: Target, started: Mapping[str, Future[bytes]]
) -> Iterator[tuple[str, bytes]]:
    """Each program's key and binary. Those that have been `started` are only waited for."""
    report(stage := f"Building kernels for {target}", 0, len(programs))
    rest = [program for program in programs if program.key not in started]
    built = zip((program.key for program in rest), new_pool(target, build_threads()).build(rest), strict=True)
    for done, pair in enumerate(itertools.chain(built, ((key, job.result()) for key, job in started.items())), 1):
        yield pair
        report(stage, done, len(programs))
