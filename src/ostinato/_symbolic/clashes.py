"""Traces sizes that clash back to the inputs that have them, for an error's message."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ostinato._symbolic.dim import Dim, Shape
from ostinato._symbolic.index import symbols

_MOST_SYMBOLS = 4


def origins_of(sizes: Sequence[Dim], operands: Mapping[str, Shape], input_symbols: Collection[str]) -> list[str]:
    """For each size, the axis of a node's operand that has it, and the model's own sizes that it is computed from."""
    axes = [(name, axis) for name, shape in operands.items() for axis in range(-len(shape), 0)]
    holders = [[(name, axis) for name, axis in axes if operands[name][axis] == size] for size in sizes]
    # Broadcasting aligns the last axes, so where a size occurs twice, it is the one that meets the others.
    aligned = set.intersection(*({axis for _, axis in each} for each in holders))
    origins = []
    for size, candidates in zip(sizes, holders):
        sources = sorted(name for name in symbols(size) if name in input_symbols)
        source = "from " + " and ".join(sources[:_MOST_SYMBOLS]) if sources else ""
        if not candidates:
            origins.append(source)
            continue
        name, axis = max(candidates, key=lambda each: (each[1] in aligned, each[1]))
        axis += len(operands[name])
        is_plain = sources in ([], [f"{name}.shape[{axis}]"])
        origins.append(f"axis {axis} of {name!r}" + ("" if is_plain else f" ({source})"))
    return origins
