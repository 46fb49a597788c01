"""Lets a model append to its inputs in place, for a runtime whose callers keep the tensors that they fed.

The input is then a prefix of the output, in the same memory. It stays valid as long as no kernel writes to its rows.

One arm of a branch may append to an input while the other makes the output anew, as in a merged decoder. That arm then
leaves the input alone, and its tensor goes to a further output, which the runtime hands out instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import field, replace

from ostinato._codegen.backend import Hardware
from ostinato._compiler.analysis.updates import Arguments, arms_of, update_of
from ostinato._compiler.ops.common import replaced
from ostinato._compiler.ops.lowering import Lowered
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.graph import Branch, Graph, Result
from ostinato._ir.instructions import KEEPS_PREFIXES, replacement_of
from ostinato._ir.primitives import Scatter, Write
from ostinato._ir.scalar import position, scalar
from ostinato._ir.tensor import Parameter, Tensor, Value, full
from ostinato._plan.plan import SharedBuffer
from ostinato._symbolic.constraints import SymbolSource
from ostinato._symbolic.dim import Dim, Symbol, always, known_factor, product


@dataclass(frozen=True)
class _Append:
    """An output that is the input `base`, with more rows along an axis. `size` is how many it comes to."""

    output: str
    base: Parameter
    axis: int
    size: Dim = field(compare=False)


def append_in_place(lowered: Lowered, hardware: Hardware) -> tuple[Lowered, dict[str, SharedBuffer]]:
    """Shares each input that an output extends along a free axis. Those that reach the same size form a group."""
    appends = _appends(lowered, hardware)
    groups = {size: group for group, size in enumerate(dict.fromkeys(each.size for each in appends.values()))}
    shared = {each.base.name: SharedBuffer(each.output, each.axis, groups[each.size]) for each in appends.values()}
    branches: dict[Value, dict[int, _Append]] = {}
    for value, append in appends.items():
        if isinstance(value, Result):
            branches.setdefault(value.call, {})[value.position] = append
    replacements: dict[str, Value] = {}
    binders: dict[str, SymbolSource[Value]] = {}

    def in_place(value: Value, original: Value) -> Value:
        if isinstance(value, Branch) and original in branches:
            value = _with_replacements(value, branches[original])
            names = (replacement_of(each.output) for each in branches[original].values())
            replacements.update(zip(names, value.results[-len(branches[original]) :]))
            binders.update({symbol.name: SymbolSource(value) for symbol in value.binds})
        elif isinstance(value, Result) and original in appends:
            return value.call.results[value.position]
        elif isinstance(value, Scatter) and original in appends:
            return _keeping_prefix(value, appends[original].axis)
        return value

    graph, count = lowered.graph.rewritten(in_place), len(lowered.outputs)
    results = (*graph.results[:count], *replacements.values(), *graph.results[count:])
    graph = replace(graph, results=results, sources={**graph.sources, **binders}) if replacements else graph
    return replace(lowered, graph=graph, outputs=(*lowered.outputs, *replacements)), shared


def _appends(lowered: Lowered, hardware: Hardware) -> Mapping[Value, _Append]:
    graph = lowered.graph
    uses = Counter([*graph.results, *(operand for value in graph.values for operand in value.operands)])
    uses.update(source.value for source in graph.sources.values())
    taken = {name for name, _ in lowered.elements.values()}
    found: dict[Value, _Append] = {}
    for output, value in zip(lowered.outputs, graph.results):
        if value not in found and (append := _append(output, value)):
            base, axis = append.base, append.axis
            row_bytes = known_factor(product(base.shape[axis + 1 :])) * base.dtype.itemsize
            # A branch's result may lie in either of two places, so only the runtime can read it.
            is_readable = not isinstance(value, Result) or uses[value] == 1
            if base.name not in taken and row_bytes % hardware.copy_alignment == 0 and is_readable:
                found[value] = append
                taken.add(base.name)
    return found


def _append(output: str, value: Value) -> _Append | None:
    if isinstance(value, Result) and isinstance(value.call, Branch):
        found = (_append_in(arm, arguments, output, value.position) for arm, arguments in arms_of(value.call))
        return next(filter(None, found), None)
    if not (isinstance(value, Tensor) and (update := update_of(value))):
        return None
    base, axis = update
    if axis is None or isinstance(base.shape[axis], int) or base.dtype is not value.dtype:
        return None
    grows_elsewhere = isinstance(value, Scatter) and value.shape != replaced(base.shape, axis, value.shape[axis])
    return None if grows_elsewhere else _Append(output, base, axis, value.shape[axis])


def _append_in(arm: Graph, arguments: Arguments, output: str, place: int) -> _Append | None:
    """What an arm's own kernels append to, in its caller's terms."""
    if not arm.results or isinstance(arm.results[place], Result) or not (append := _append(output, arm.results[place])):
        return None
    given = arguments[arm.parameters.index(append.base)]
    return replace(append, base=given) if isinstance(given, Parameter) else None


def _with_replacements(branch: Branch, appends: Mapping[int, _Append]) -> Branch:
    """Each result in `appends` then extends its input in both arms, and has a replacement among the last results."""
    binds, kinds = list(branch.binds), list(branch.kinds)
    for place, append in appends.items():
        output, base, axis = append.output, append.base, append.axis
        name, result = replacement_of(output), branch.results[place]
        assert isinstance(result, Tensor)
        binds += (rows := Symbol(f"<rows of {output}>"), new_rows := Symbol(f"<rows of {name}>"), Symbol(name, 0, 1))
        kinds[place] = base.dtype, replaced(base.shape, axis, rows)
        kinds.append((base.dtype, replaced(result.shape, axis, new_rows)))
    (then, first), (otherwise, second) = (_arm_with_replacements(*arm, appends) for arm in arms_of(branch))
    return Branch((*first, *second), tuple(binds), tuple(kinds), branch.condition, then, otherwise)


def _arm_with_replacements(arm: Graph, arguments: Arguments, appends: Mapping[int, _Append]) -> tuple[Graph, Arguments]:
    if not arm.results:
        return arm, arguments
    appended = {place for place, each in appends.items() if _append_in(arm, arguments, each.output, place) == each}
    axes = {arm.results[place]: appends[place].axis for place in appended}
    # Passes know that a parameter is shared by its name, so each takes that of its input.
    named: dict[Value | None, Tensor] = {each.base: replace(each.base, is_input=False) for each in appends.values()}
    renamed = {parameter: named[given] for parameter, given in zip(arm.parameters, arguments) if given in named}

    def in_place(value: Value, original: Value) -> Value:
        if isinstance(value, Scatter) and original in axes:
            return _keeping_prefix(value, axes[original])
        return renamed.get(value, value)

    graph = arm.rewritten(in_place)
    results, exports = list(graph.results), list(graph.exports)
    for place, append in appends.items():
        base, axis, result = append.base, append.axis, results[place]
        assert isinstance(result, Tensor)
        if is_replaced := place not in appended:
            extension, replacement = named[base], result
        else:
            extension, replacement = result, full(base.dtype, replaced(result.shape, axis, 0), 0)
        results[place] = extension
        results.append(replacement)
        exports += (extension.shape[axis], replacement.shape[axis], int(is_replaced))
    added = [base for base in named if base not in arguments]
    parameters = (*(renamed.get(each, each) for each in arm.parameters), *(named[base] for base in added))
    return replace(graph, parameters=parameters, results=tuple(results), exports=tuple(exports)), (*arguments, *added)


def _keeping_prefix(scatter: Scatter, axis: int) -> Scatter:
    """Data decides where a scatter writes. One that aims at the prefix faults, and goes to the first new row."""
    rows = scatter.base.shape[axis]
    kept = KEEPS_PREFIXES * rows

    def checked(write: Write) -> Write:
        if always(write.index[axis] - rows):
            return write
        past = scalar(write.index[axis] - kept, DType.int32)
        row = kept + position(past, scatter.shape[axis] - kept, "an update would change an earlier output")
        return replace(write, index=(*write.index[:axis], row, *write.index[axis + 1 :]))

    return replace(scatter, writes=tuple(map(checked, scatter.writes)))
