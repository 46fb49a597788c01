"""From a kernel's own functions to a complete shader, with the limits that WebGPU puts on its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ostinato._codegen.backend import bindings_for
from ostinato._codegen.wgsl import library
from ostinato._codegen.wgsl.bindings import Pieces, bind
from ostinato._codegen.wgsl.printer import Printer
from ostinato._codegen.wgsl.vectorization import local
from ostinato._dataclasses import dataclass
from ostinato._errors import Unsupported
from ostinato._ir.kernel import Buffer
from ostinato._plan.plan import Program, Target, Variant
from ostinato._plan.webgpu import DEFAULT_BINDINGS, ENABLE_SUBGROUPS, MANY_BINDINGS, PIECE_BYTES, SOFTWARE
from ostinato._symbolic.dim import MAX_SIZE, Dim, bounds, ceil_divide, minimum

# A dimension of a grid holds at most 65,535 workgroups, so they are counted in rows of this many.
_GRID_WIDTH = 16384
# Mesa's software driver silently ends a thread's loops after 65,535 iterations in all. This leaves some for the
# kernel's last stores.
_MOST_SOFTWARE_ITERATIONS = 64000


@dataclass(frozen=True)
class ShaderBody:
    """A shader without bindings or library. It needs `groups` workgroups, whose threads loop `iterations` times."""

    source: str
    groups: Dim
    iterations: Dim

    @staticmethod
    def of(main: Printer, groups: Dim, functions: Iterable[str] = ()) -> ShaderBody:
        return ShaderBody("\n\n".join([main.text, *functions]), groups, main.iterations)


@contextmanager
def entry_point(code: Printer, threads: int, groups: Dim, subgroups: bool = False) -> Iterator[tuple[Dim, Dim]]:
    """Opens `main`, and yields the number of the workgroup and of the thread within it.

    A grid's z size is always 1, so the workgroup's z gives the library a `zero` that the driver cannot fold.
    """
    parameters = ["@builtin(workgroup_id) id: vec3<u32>", "@builtin(local_invocation_index) invocation: u32"]
    parameters += ["@builtin(subgroup_size) lanes: u32"] * subgroups
    code.line("var<private> zero: u32;\n")
    code.line(f"@compute @workgroup_size({threads})")
    with code.block(f"fn main({', '.join(parameters)})"):
        code.line("zero = id.z;")
        code.line(f"let group = i32(id.x + {_GRID_WIDTH}u * id.y);")
        code.line("let thread = i32(invocation);")
        code.line(f"if (group >= {code.index(groups)}) {{ return; }}")
        yield local(groups, "group"), local(threads, "thread")


def bindings_allowed(target: Target) -> int:
    return MANY_BINDINGS if "many_bindings" in target.features else DEFAULT_BINDINGS


def least_pieces(buffers: Iterable[Buffer]) -> dict[Buffer, range]:
    return {buffer: range(bindings_for(buffer, bounds(buffer.size)[0], PIECE_BYTES)) for buffer in buffers}


def fitted(name: str, shader: ShaderBody, least: Pieces, can_fault: bool, target: Target, large: bool) -> Variant:
    """If it is for `large` sizes, the spare bindings go to the buffers that can outgrow theirs."""
    needed = sum(map(len, least.values())) + can_fault
    if needed > bindings_allowed(target):
        raise Unsupported(
            f"kernel '{name}' needs {needed} bindings of at most {PIECE_BYTES >> 20} MiB each for its tensors, and "
            f"{target} has {bindings_allowed(target)}. Use a narrower type, or another provider."
        )
    return _variant(name, shader, _share_out(least, bindings_allowed(target) - needed) if large else least, target)


def _share_out(least: Pieces, spare: int) -> Pieces:
    """Gives the spare bindings round-robin to the buffers that can grow, starting with the one that can grow most."""
    pieces = dict(least)
    growing = [buffer for buffer in least if not isinstance(buffer.size, int)]
    for buffer in sorted(growing, key=lambda buffer: -bounds(buffer.size)[1] * buffer.dtype.itemsize) * spare:
        if spare and len(pieces[buffer]) < bindings_for(buffer, bounds(buffer.size)[1], PIECE_BYTES):
            pieces[buffer], spare = range(len(pieces[buffer]) + 1), spare - 1
    return pieces


def _variant(name: str, shader: ShaderBody, pieces: Pieces, target: Target) -> Variant:
    limits = []
    for buffer in (buffer for buffer in pieces if not isinstance(buffer.size, int)):
        limits.append((buffer.size, min(len(pieces[buffer]) * PIECE_BYTES // buffer.dtype.itemsize, MAX_SIZE)))
    if target.architecture == SOFTWARE:
        limits.append((shader.iterations, _MOST_SOFTWARE_ITERATIONS))
    return Variant(
        _program(name, shader.source, pieces, target),
        (minimum(shader.groups, _GRID_WIDTH), ceil_divide(shader.groups, _GRID_WIDTH)),
        tuple(dict.fromkeys(limit for limit in limits if bounds(limit[0])[1] > limit[1])),
    )


def _program(name: str, source: str, pieces: Pieces, target: Target) -> Program:
    variables, accessors = bind(source, pieces, "f16" in target.features)
    head = [f"// {name}"]
    head += ["enable f16;"] * any("f16" in declaration for declaration in variables.values())
    head += [ENABLE_SUBGROUPS] * ("subgroup_size" in source)
    head += [f"@group(0) @binding({number}) {declaration}" for number, declaration in enumerate(variables.values())]
    functions = [source, *accessors]
    text = "\n\n".join(["\n".join(head), *functions, *library.definitions("\n".join(functions))])
    return Program(name, text + "\n", {variable: number for number, variable in enumerate(variables)})
