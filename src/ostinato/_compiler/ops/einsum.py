"""Einsum, as matrix products of two operands at a time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ostinato._compiler.ops.common import common_type
from ostinato._compiler.ops.einsum_path import Label, contraction_path
from ostinato._compiler.ops.registry import lowers
from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph
from ostinato._ir.primitives import matmul
from ostinato._ir.tensor import Tensor, tabulate
from ostinato._symbolic.constraints import broadcast_size
from ostinato._symbolic.dim import Dim, product

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


@dataclass(frozen=True)
class _Operand:
    tensor: Tensor
    labels: Sequence[Label]

    @property
    def sizes(self) -> Mapping[Label, Dim]:
        return dict(zip(self.labels, self.tensor.shape))

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """A view with these axes. A label that stood twice takes the diagonal, and a new one has size 1."""
        shape = [self.sizes.get(label, 1) for label in labels]
        return tabulate(
            self.tensor.dtype,
            shape,
            lambda *index: self.tensor[[dict(zip(labels, index)).get(label, 0) for label in self.labels]],
        )

    def summed(self, kept: Collection[Label]) -> _Operand:
        distinct = list(dict.fromkeys(self.labels))
        sums = self.arranged(distinct).sum(axis for axis, label in enumerate(distinct) if label not in kept)
        labels = [label for label in distinct if label in kept]
        return _Operand(_Operand(sums, distinct).arranged(labels), labels)

    def as_matrices(self, batch: list[Label], rows: list[Label], columns: list[Label]) -> Tensor:
        sides = (product(self.sizes[label] for label in side) for side in (rows, columns))
        return self.arranged(batch + rows + columns).reshape((*(self.sizes[label] for label in batch), *sides))


@lowers("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    common_type(*inputs)
    terms, output = _parse(equation, [x.rank for x in inputs])
    sizes: dict[Label, Dim] = {}
    for x, term in zip(inputs, terms):
        for label, size in zip(term, x.shape):
            sizes[label] = broadcast_size(sizes.get(label, 1), size)
    operands = [_Operand(x.broadcast_to(sizes[label] for label in term), term) for x, term in zip(inputs, terms)]
    for first, second in contraction_path(terms, output, sizes):
        right, left = operands.pop(second), operands.pop(first)
        operands.insert(first, _contracted(left, right, set(output).union(*(each.labels for each in operands))))
    return operands[0].summed(output).arranged(output)


def _contracted(left: _Operand, right: _Operand, kept: set[Label]) -> _Operand:
    left, right = left.summed({*kept, *right.labels}), right.summed({*kept, *left.labels})
    batch = [label for label in left.labels if label in right.labels and label in kept]
    depth = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels, sizes = batch + rows + columns, {**left.sizes, **right.sizes}
    if not depth:
        return _Operand(left.arranged(labels) * right.arranged(labels), labels)
    result = matmul(left.as_matrices(batch, rows, depth), right.as_matrices(batch, depth, columns))
    return _Operand(result.reshape(sizes[label] for label in labels), labels)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each input, and of the output."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    if match is None or match[1].count(",") + 1 != len(ranks):
        raise InvalidGraph(f"{equation!r} is not an equation for {len(ranks)} inputs")
    texts = match[1].split(",")
    unnamed = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks)]
    terms = list(map(_labels, texts, unnamed))
    once = sorted(letter for letter, count in Counter(match[1]).items() if letter.isalpha() and count == 1)
    output = _labels("..." + "".join(once) if match[2] is None else match[2], max(unnamed))
    known = {label for term in terms for label in term}
    if list(map(len, terms)) != list(ranks) or len(known.intersection(output)) < len(output):
        raise InvalidGraph(f"the equation {equation!r} does not fit inputs of ranks {list(ranks)}")
    return terms, output


def _labels(text: str, unnamed: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]
