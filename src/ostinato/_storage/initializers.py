"""Weights that the caller gives in place of a model's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class Initializers:
    """The arrays never change, so all the copies of a SessionOptions share them. A model must have those `required`."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    required: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.arrays)

    def __deepcopy__(self, memo: object) -> Initializers:
        return self

    def adding(self, arrays: Mapping[str, Array], are_required: bool) -> Initializers:
        if repeated := sorted(arrays.keys() & self.arrays.keys()):
            raise InvalidArgument(f"the initializer {repeated[0]!r} has been added already. Use new SessionOptions.")
        return Initializers({**self.arrays, **arrays}, self.required.union(arrays if are_required else ()))

    def refuse(self, reason: str) -> None:
        if self:
            raise InvalidArgument(f"the session options replace initializers, but {reason}")
