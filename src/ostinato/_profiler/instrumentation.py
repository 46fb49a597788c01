"""Instrumented records: a bound segment's own launches, with timestamps, and with the kernels of metrics spliced in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Launch, Work
from ostinato._plan.plan import DeviceOperand, Location, Plan, Slot
from ostinato._profiler.entries import Reduction, StampLog
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.bound import BoundSegment, ControlBlock
from ostinato._runtime.sizing import Binding, Sized


class MetricSite(NamedTuple):
    """Where a metric's Plan reads its tensor, which is complete at `location` after the launch numbered `after`."""

    reduction: Reduction
    location: Location
    after: int
    plan: Plan
    binding: Binding


@dataclass(eq=False)
class InstrumentedSegment(BoundSegment):
    """`kernels` numbers the segment's own launches, unless that is all of them.

    `sites` has each metric's control block and result. Repeated runs leave their stamps in `log`.
    """

    kernels: tuple[int, ...] | None
    sites: Sequence[tuple[ControlBlock, object]]
    log: StampLog | None = None


def instrumented(arena: Arena, sized: Sized, sites: Sequence[MetricSite] = ()) -> InstrumentedSegment:
    key: tuple[object, ...] = "instrumented", sized.binding, arena.aliases
    if sites:
        key += tuple([(each.reduction, each.binding) for each in sites])
    found = arena.bound.get(key) or arena.bound.remember(key, _instrument(arena, sized, sites))
    assert isinstance(found, InstrumentedSegment)
    return found


def _instrument(arena: Arena, sized: Sized, sites: Sequence[MetricSite]) -> InstrumentedSegment:
    binding, bound = sized.binding, bind(arena, sized)
    launches: list[Launch[Any, Any]] = []
    kernels: list[int] = []
    ends: list[tuple[ControlBlock, object]] = []
    # A metric must have read its tensor before the slot is used again.
    readers: dict[Location, tuple[int, ...]] = {}
    pending = list(sites)
    for number in range(-1, len(binding.choices)):
        if number >= 0:
            launch = bound.work.launches[number]
            metrics = {each for location in binding.choices[number].step.buffers for each in readers.get(location, ())}
            kernels.append(len(launches))
            launches.append(replace(launch, after=tuple(sorted({kernels[each] for each in launch.after} | metrics))))
        while pending and pending[0].after == number:
            site, first = pending.pop(0), len(launches)
            ends.append(_splice(arena, site, tuple(kernels), launches))
            readers[site.location] = (*readers.get(site.location, ()), *range(first, len(launches)))
    stamps = arena.loader.device.allocate(16 * len(launches), Slot("scratch"))
    work = Work(launches, bound.work.sizes, bound.work.fault, stamps)
    slots = bound.slots | {site.location for site in sites}
    return InstrumentedSegment(
        bound.queue, work, bound.control, slots, bound.aliases, tuple(kernels) if sites else None, ends
    )


def _splice(
    arena: Arena, site: MetricSite, after: tuple[int, ...], launches: list[Launch[Any, Any]]
) -> tuple[ControlBlock, object]:
    """Appends a metric's launches, which have memory and a table of sizes to themselves."""
    loader, choices, first = arena.loader, site.binding.choices, len(launches)
    control = ControlBlock(site.binding.stage.segment, loader.device)
    memories = {
        slot: loader.device.allocate(nbytes, site.plan.slots[slot]) for slot, nbytes in site.binding.needs.items()
    }
    memories[_only_slot(site.plan.inputs)] = arena.memory(site.location)
    for kernel, choice in zip(loader.kernels([choice.program for choice in choices]), choices):
        buffers = tuple(memories[each] if isinstance(each, int) else arena.memory(each) for each in choice.step.buffers)
        follows = tuple(first + number for number in choice.after) or after
        launches.append(Launch(kernel, choice.grid, buffers, follows, control.table))
    return control, memories[_only_slot(site.plan.outputs)]


def _only_slot(operands: Mapping[str, object]) -> int:
    (operand,) = operands.values()
    assert isinstance(operand, DeviceOperand) and isinstance(operand.location, int)
    return operand.location
