"""What tuning has found: which of some rival programs is the fastest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ostinato._plan.cache import Cache, key_of
from ostinato._plan.plan import Block, Branch, Instruction, Loop, Plan, Segment, Target, Variant

# The keys of the programs of a step's variants that have equal limits.
Field: TypeAlias = tuple[str, ...]


class Verdicts:
    """A verdict is a place in a field, and a cache entry of its own. Models with a kernel in common share it."""

    def __init__(self, target: Target, cache: Cache) -> None:
        self._target, self._cache = target, cache
        self._known: dict[Field, int] = {}

    def get(self, field: Field) -> int | None:
        if field not in self._known and (entry := self._cache.get(key_of("verdict", self._target, field))):
            self._known.setdefault(field, entry["place"][0])
        return self._known.get(field)

    def put(self, field: Field, place: int) -> None:
        """The first verdict stands, so that all of a session's records compute the same bits."""
        place = self._known.setdefault(field, place)
        self._cache.put(key_of("verdict", self._target, field), {"place": memoryview(bytes([place]))})

    def applied(self, plan: Plan) -> Plan:
        """The Plan without rivals. Of those that were never timed, the first stays."""
        return replace(plan, body=self._block(plan.body))

    def _block(self, block: Block) -> Block:
        return tuple(map(self._instruction, block))

    def _instruction(self, instruction: Instruction) -> Instruction:
        match instruction:
            case Segment(steps):
                kept = (replace(step, variants=tuple(self._winners(step.variants))) for step in steps)
                return replace(instruction, steps=tuple(kept))
            case Branch(condition, then, otherwise):
                return Branch(condition, self._block(then), self._block(otherwise))
            case Loop(condition, body):
                return Loop(condition, self._block(body))
        return instruction

    def _winners(self, variants: Sequence[Variant]) -> Iterator[Variant]:
        for limits in dict.fromkeys(variant.limits for variant in variants):
            rivals = [variant for variant in variants if variant.limits == limits]
            yield rivals[self.get(tuple(each.program.key for each in rivals)) or 0 if len(rivals) > 1 else 0]
