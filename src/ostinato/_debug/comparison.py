"""Compares a program on the oracle with a recording of another run, one stored tensor at a time.

Each tensor is replaced by the recorded one once it has been compared. Errors therefore do not add up along a deep
model, and the first tensor that differs is wrong by itself.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._debug.subject import Subject
from ostinato._debug.tolerance import Tolerance
from ostinato._dtypes import Array
from ostinato._errors import OstinatoError
from ostinato._ir.interpreter import GuardFailed
from ostinato._ir.kernel_graph import KernelGraph


@dataclass(eq=False)
class Recording:
    """A run's outputs and its named tensors. One in a loop has a value for each iteration."""

    tensors: dict[str, list[Array]] = field(default_factory=lambda: defaultdict(list))
    outputs: Mapping[str, Any] = field(default_factory=dict)

    def add(self, name: str, array: Array) -> None:
        self.tensors[name].append(array)


@dataclass(eq=False)
class Comparison:
    """Of `stage` with the reference. It ends at the first `problem`, which is with `tensor` if that is not empty."""

    stage: str
    tolerance: Tolerance
    compared: int = 0
    worst_error: float = 0.0
    problem: str = ""
    tensor: str = ""

    def add(self, name: str, found: Any, expected: Any) -> None:
        if self.problem:
            return
        error = self.tolerance.error(found, expected)
        self.compared, self.worst_error = self.compared + 1, max(self.worst_error, error)
        if error > self.tolerance.limit:
            self.tensor, self.problem = name, _problem(found, expected, error, self.tolerance.limit)

    def add_outputs(self, found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
        for name, value in expected.items():
            self.add(name, found[name], value)

    def fail(self, error: Exception) -> None:
        self.problem = self.problem or f"it raises {type(error).__name__}: {error}"


class _Stop(Exception):
    pass


def record(subject: Subject) -> Recording:
    """Of the reference."""
    recording = Recording()
    recording.outputs = subject.interpret(subject.reference, recording.add)
    return recording


def follow(
    subject: Subject,
    program: KernelGraph,
    recording: Recording,
    comparison: Comparison,
    unchecked: Collection[str] = (),
) -> None:
    """Adds to the comparison each tensor that both store, and the outputs. The `unchecked` are only replaced."""
    counts: Counter[str] = Counter()
    is_reference = program is subject.reference

    def compare(name: str, own: Any, recorded: Any) -> None:
        if name not in unchecked:
            comparison.add(name, *((recorded, own) if is_reference else (own, recorded)))
        if comparison.problem:
            raise _Stop

    def observe(name: str, own: Array) -> Array | None:
        values, count = recording.tensors.get(name, ()), counts[name]
        if count >= len(values):
            return None
        counts[name] += 1
        compare(name, own, values[count])
        return values[count]

    try:
        outputs = subject.interpret(program, observe)
        for name, recorded in recording.outputs.items():
            compare(name, outputs[name], recorded)
    except _Stop:
        pass
    except GuardFailed:
        comparison.problem = "it computes a size or a condition otherwise"
    except (OstinatoError, LookupError, ValueError) as error:
        # The oracle raises the last two where a kernel leaves its buffers, or uses a symbol that is not bound.
        comparison.fail(error)


def _problem(found: Any, expected: Any, error: float, limit: float) -> str:
    if isinstance(found, np.ndarray) and isinstance(expected, np.ndarray):
        if found.shape != expected.shape:
            return f"its shape is {list(found.shape)}, and not {list(expected.shape)}"
        with np.errstate(all="ignore"):
            is_same = (found == expected) | ((found != found) & (expected != expected))
            gaps = 1 if expected.dtype.kind in "ObcSU" else np.abs(found.astype(float) - expected.astype(float))
        index = tuple(map(int, np.unravel_index(np.argmax(np.where(is_same, -1, gaps)), expected.shape)))
        example = f"At {list(index)} it has {found[index]!s}, where the reference has {expected[index]!s}"
        return f"its error is {error:.2g}, and the tolerance is {limit:g}. {example}"
    return f"its error is {error:.2g}, and the tolerance is {limit:g}"
