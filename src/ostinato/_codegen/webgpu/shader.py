"""From a kernel's own functions to complete shaders, and the variants that fit them to WebGPU's limits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ostinato._codegen.webgpu import library
from ostinato._codegen.webgpu.bindings import bind
from ostinato._codegen.webgpu.printer import Printer, local
from ostinato._errors import Unsupported
from ostinato._ir.dim import MAX_SIZE, Dim, bounds, ceil_divide, minimum
from ostinato._ir.kernel import Buffer, Size
from ostinato._ir.term import find, substitute
from ostinato._plan.plan import Program, Target, Variant
from ostinato._plan.webgpu import DEFAULT_BINDINGS, ENABLE_SUBGROUPS, MANY_BINDINGS, PIECE_BYTES

# A dimension of a grid holds at most 65,535 workgroups, so they are counted in rows of this many.
_GRID_WIDTH = 16384

Limits = tuple[tuple[Dim, int], ...]


@dataclass(frozen=True)
class Draft:
    """A shader without its bindings and its library. It needs `groups` workgroups, and suits sizes within `limits`."""

    source: str
    groups: Dim
    limits: Limits = ()


@contextmanager
def entry_point(code: Printer, threads: int, groups: Dim, subgroups: bool = False) -> Iterator[tuple[Dim, Dim]]:
    """Opens `main`, and yields the number of the workgroup and of the thread within it."""
    parameters = ["@builtin(workgroup_id) id: vec3<u32>", "@builtin(local_invocation_index) invocation: u32"]
    parameters += ["@builtin(subgroup_size) lanes: u32"] * subgroups
    code.line(f"@compute @workgroup_size({threads})")
    with code.block(f"fn main({', '.join(parameters)})"):
        code.line(f"let group = i32(id.x + {_GRID_WIDTH}u * id.y);")
        code.line("let thread = i32(invocation);")
        code.line(f"if (group >= {code.index(groups)}) {{ return; }}")
        yield local(groups, "group"), local(threads, "thread")


def variants(
    name: str, drafts: Sequence[Draft], buffers: Sequence[Buffer], faults: bool, target: Target
) -> tuple[Variant, ...]:
    """One for each draft. The last draft serves once more for buffers that have outgrown their bindings."""
    budget = (MANY_BINDINGS if "many_bindings" in target.features else DEFAULT_BINDINGS) - faults
    least = {buffer: _piece_range(buffer)[0] for buffer in buffers}
    if sum(least.values()) > budget:
        largest = max(bounds(buffer.size)[0] * buffer.dtype.itemsize for buffer in buffers)
        raise Unsupported(
            f"kernel '{name}' uses a tensor of {largest >> 20} MiB, and so needs {sum(least.values())} WebGPU bindings "
            f"of {PIECE_BYTES >> 20} MiB where {target} allows {budget}. Use a narrower type or another provider."
        )
    most = _share_out(least, budget)
    choices = [(draft, least) for draft in drafts] + [(drafts[-1], most)] * (most != least)
    return tuple(_variant(name, draft, pieces, target) for draft, pieces in choices)


def _piece_range(buffer: Buffer) -> tuple[int, int]:
    low, high = (min(max(size, 1), MAX_SIZE) * buffer.dtype.itemsize for size in bounds(buffer.size))
    return -(-low // PIECE_BYTES), -(-high // PIECE_BYTES)


def _share_out(least: Mapping[Buffer, int], budget: int) -> dict[Buffer, int]:
    """Deals the spare bindings to the buffers that can grow, the one that can grow most first."""
    pieces = dict(least)
    order = sorted(least, key=lambda buffer: -bounds(buffer.size)[1] * buffer.dtype.itemsize)
    for buffer in itertools.chain.from_iterable([order] * budget):
        if sum(pieces.values()) < budget and pieces[buffer] < _piece_range(buffer)[1]:
            pieces[buffer] += 1
    return pieces


def _variant(name: str, draft: Draft, pieces: Mapping[Buffer, int], target: Target) -> Variant:
    capacities = ((buffer.size, count * PIECE_BYTES // buffer.dtype.itemsize) for buffer, count in pieces.items())
    limits = ((on_host(size), min(most, MAX_SIZE)) for size, most in (*draft.limits, *capacities))
    groups = on_host(draft.groups)
    return Variant(
        _program(name, draft.source, pieces, target),
        (minimum(groups, _GRID_WIDTH), ceil_divide(groups, _GRID_WIDTH)),
        tuple(dict.fromkeys(limit for limit in limits if bounds(limit[0])[1] > limit[1])),
    )


def on_host(dim: Dim) -> Dim:
    """A Dim in terms of the run's symbols."""
    return substitute(dim, {size: size.value for size in find(dim, Size)})


def _program(name: str, source: str, pieces: Mapping[Buffer, int], target: Target) -> Program:
    variables, accessors = bind(source, list(pieces), pieces, "f16" in target.features)
    head = [f"// {name}"]
    head += ["enable f16;"] * any("f16" in declaration for declaration in variables.values())
    head += [ENABLE_SUBGROUPS] * ("subgroup_size" in source)
    head += [f"@group(0) @binding({number}) {declaration}" for number, declaration in enumerate(variables.values())]
    functions = [source, *accessors]
    text = "\n\n".join(["\n".join(head), *functions, *library.definitions("\n".join(functions))])
    return Program(name, text + "\n", {variable: number for number, variable in enumerate(variables)})
