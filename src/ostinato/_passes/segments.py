"""From a run of kernels to a segment: generated code, weights packed for it, a table of sizes, and slots."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from typing import TypeVar

import numpy as np

from ostinato._codegen.generator import Generator, Implementation
from ostinato._dtypes import Array
from ostinato._ir.dim import Atom, Axis, Dim, minimum, total
from ostinato._ir.index import loops, volume
from ostinato._ir.kernel import Attention, Buffer, Contraction, Fold, Kernel, Read, Size
from ostinato._ir.scalar import Apply, Checked
from ostinato._ir.term import Term, find, postorder, substitute, terms_in
from ostinato._passes.layout import Buffers
from ostinato._passes.loops import simplify_loops
from ostinato._passes.memory import Slots, dependencies
from ostinato._passes.tasks import KernelTask
from ostinato._plan.plan import Location, Origin, Segment, Step, Variant

T = TypeVar("T")

_NAMED_OPERATORS = 4
_UNNAMED = frozenset({"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Segments:
    """Builds the segments of one Plan. Identical kernels, as in a model's repeated layers, are generated once."""

    def __init__(self, generator: Generator, buffers: Buffers, weights: MutableMapping[str, Array]) -> None:
        self.generator, self.buffers, self.weights = generator, buffers, weights
        self.slots = Slots()
        self._implementations: dict[Kernel, tuple[str, Implementation]] = {}
        self._simplified: dict[Kernel, Kernel] = {}
        self._keys: dict[Buffer, str] = {}

    def location(self, buffer: Buffer) -> Location:
        """Where a buffer that outlives a segment is."""
        return self._weight(buffer, None) if buffer.constant else self.slots.own(buffer.position)

    def build(self, tasks: Sequence[KernelTask]) -> Segment:
        last_use = {buffer.position: task for task in tasks for buffer in task.kernel.buffers}
        sizes: dict[Dim, Size] = {}
        borrowed: dict[int, int] = {}
        needs: dict[int, dict[Dim, None]] = defaultdict(dict)
        steps: list[Step] = []
        accesses: list[tuple[list[int], list[int]]] = []
        for task in tasks:
            kernel = task.kernel
            name, implementation = self._implement(task, sizes)
            locations: list[Location] = []
            reads, writes = [], []
            for position, buffer in enumerate(_arguments(kernel)):
                if buffer.constant:
                    locations.append(self._weight(buffer, implementation.packings.get(position)))
                    continue
                nbytes, slot = buffer.size * buffer.dtype.itemsize, self.slots.owned(buffer.position)
                if slot is None and buffer.position not in borrowed:
                    borrowed[buffer.position] = self.slots.borrow(nbytes)
                slot = borrowed[buffer.position] if slot is None else slot
                locations.append(slot)
                (writes if buffer in kernel.written else reads).append(slot)
                if buffer in kernel.written:
                    needs[slot][nbytes] = None
            passing = []
            for scratch in implementation.scratch:
                nbytes = _on_host(scratch.bytes)
                slot = self.slots.own(("zeroed", len(locations))) if scratch.zeroed else self.slots.borrow(nbytes)
                passing += [] if scratch.zeroed else [slot]
                locations.append(slot)
                writes.append(slot)
                needs[slot][nbytes] = None
            self.slots.readers.update(reads)
            cost = _flops(kernel), _bytes(kernel)
            for variants in implementation.stages:
                steps.append(
                    Step(name, tuple(map(_hosted, variants)), tuple(locations), (), task.provenance.origins, *cost)
                )
                accesses.append((reads, writes))
                cost = 0, 0
            ended = [position for position in borrowed if last_use[position] is task]
            for slot in passing + [borrowed.pop(position) for position in ended]:
                self.slots.give_back(slot)
        return Segment(
            tuple(dataclasses.replace(step, after=after) for step, after in zip(steps, dependencies(accesses))),
            tuple(sizes),
            {slot: tuple(amounts) for slot, amounts in needs.items()},
            {check.code: check.message for task in tasks for check in find(task.kernel, Checked)},
        )

    def _implement(self, task: KernelTask, sizes: dict[Dim, Size]) -> tuple[str, Implementation]:
        arguments = {b: dataclasses.replace(b, position=k) for k, b in enumerate(_arguments(task.kernel))}
        kernel = substitute(task.kernel, arguments)
        if kernel not in self._simplified:
            self._simplified[kernel] = simplify_loops(kernel)
        kernel = _with_table(self._simplified[kernel], sizes)
        if kernel not in self._implementations:
            name = _name(task.provenance.origins)
            self._implementations[kernel] = name, self.generator.implement(kernel, name)
        return self._implementations[kernel]

    def _weight(self, buffer: Buffer, pack: Callable[[Array], Array] | None) -> str:
        """Weights are named by their content, so that Plans and targets that pack one alike share it."""
        if pack is None and buffer in self._keys:
            return self._keys[buffer]
        array = self.buffers.contents[buffer]
        raw = np.ascontiguousarray(pack(array) if pack else array).reshape(-1).view(np.uint8)
        key = hashlib.sha256(raw.data).hexdigest()[:32]
        self.weights.setdefault(key, raw)
        if pack is None:
            self._keys[buffer] = key
        return key


def _arguments(kernel: Kernel) -> list[Buffer]:
    """A kernel's buffers in an order that follows from its structure alone: those it reads, then those it writes."""
    return sorted(find(kernel.fields[::-1], Buffer), key=lambda buffer: buffer in kernel.written)


def _with_table(kernel: Kernel, sizes: dict[Dim, Size]) -> Kernel:
    """Leaves to the host every part of a size that is more than a sum of products."""

    def is_entry(term: Term) -> bool:
        return isinstance(term, Atom) and not term.varies

    def tabled(value: T) -> T:
        parts = postorder(terms_in(value), lambda term: () if is_entry(term) else term.children)
        replacements: dict[Term, Term] = {}
        for part in parts:
            if isinstance(part, Atom) and is_entry(part):
                replacements[part] = sizes.setdefault(part, Size(len(sizes), part))
            elif isinstance(part, Axis):
                replacements[part] = Axis(tabled(part.extent), part.name)
            elif isinstance(part, Buffer):
                replacements[part] = dataclasses.replace(part, size=tabled(part.size))
        return substitute(value, {old: new for old, new in replacements.items() if old is not new})

    return tabled(kernel)


def _on_host(value: T) -> T:
    return substitute(value, {size: size.value for size in find(value, Size)})


def _hosted(variant: Variant) -> Variant:
    return dataclasses.replace(variant, grid=_on_host(variant.grid), limits=_on_host(variant.limits))


def _name(origins: Sequence[Origin]) -> str:
    operators = list(dict.fromkeys(origin.operator for origin in origins))
    named = [operator for operator in operators if operator not in _UNNAMED] or operators
    name = "_".join(re.sub("[^a-z0-9]", "", operator.lower()) for operator in named[:_NAMED_OPERATORS])
    return f"{name or 'copy'}_kernel"


def _flops(kernel: Kernel) -> Dim:
    match kernel:
        case Contraction(_, batch, rows, columns, depth):
            return 2 * volume(batch + rows + columns + depth)
        case Attention(_, batch, queries, keys, depth, width):
            return 2 * volume((*batch, queries, keys)) * (depth.extent + width.extent)
    operations = (term for term in find(kernel, Apply) + find(kernel, Fold) if term.dtype.is_float)
    return total(volume(find(operation, Axis)) for operation in operations)


def _bytes(kernel: Kernel) -> Dim:
    """Each element that is touched, counted once."""
    accesses = {access.buffer: access.offset for access in (*find(kernel, Read), *kernel.stores)}
    return total(minimum(b.size, volume(loops([offset]))) * b.dtype.itemsize for b, offset in accesses.items())
