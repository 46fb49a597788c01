"""Plans and declarations as JSON's kind of data. The names of their classes and fields are part of the format."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ostinato._dtypes import DType
from ostinato._ir.dim import Extremum, Polynomial, Quotient, Symbol, Symbolic
from ostinato._ir.term import Term, postorder
from ostinato._model.model import ContainerType, Declaration, TensorType
from ostinato._plan import plan
from ostinato._plan.plan import Program

_CLASSES: dict[str, Any] = {
    each.__name__: each
    for each in (*vars(plan).values(), Declaration, TensorType, ContainerType)
    if isinstance(each, type) and dataclasses.is_dataclass(each)
}


def encode(value: object) -> dict[str, Any]:
    """Sizes and programs stand once, in tables. A program's source text is left out."""
    encoder = _Encoder()
    root = encoder.value(value)
    return {"dims": encoder.dims, "programs": encoder.programs, "root": root}


def decode(document: Mapping[str, Any], source_of: Callable[[str], str] = lambda key: "") -> Any:
    """`source_of` gives a program's text by its key."""
    decoder = _Decoder([_program(row, source_of) for row in document["programs"]])
    for row in document["dims"]:
        decoder.add_dim(row)
    return decoder.value(document["root"])


class _Encoder:
    def __init__(self) -> None:
        self.dims: list[list[object]] = []
        self.programs: list[dict[str, object]] = []
        self._rows: dict[Term, int] = {}
        self._program_rows: dict[str, int] = {}

    def value(self, value: object) -> object:
        match value:
            case None | int() | str():
                return value
            case np.generic():
                return self.value(value.item())
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case tuple() | list():
                return [self.value(item) for item in value]
            case Symbolic():
                return {"dim": self._row(value)}
            case DType():
                return {"dtype": value.name}
            case Mapping():
                return {"map": [[self.value(key), self.value(item)] for key, item in value.items()]}
            case Program():
                return {"program": self._program(value)}
        if _CLASSES.get(name := type(value).__name__) is not type(value):
            raise TypeError(f"a Plan cannot hold a {name}")
        fields = dataclasses.fields(_CLASSES[name])
        return {"class": name} | {field.name: self.value(getattr(value, field.name)) for field in fields}

    def _program(self, program: Program) -> int:
        if program.key not in self._program_rows:
            self._program_rows[program.key] = len(self.programs)
            self.programs.append({"key": program.key, "name": program.name, "options": self.value(program.options)})
        return self._program_rows[program.key]

    def _row(self, dim: Term) -> int:
        for term in postorder([dim], lambda term: () if term in self._rows else term.children):
            if term not in self._rows:
                self.dims.append(self._dim(term))
                self._rows[term] = len(self._rows)
        return self._rows[dim]

    def _dim(self, dim: Term) -> list[object]:
        match dim:
            case Symbol(name, low, high):
                return ["symbol", name, int(low), int(high)]
            case Quotient(dividend, divisor):
                return ["quotient", self.value(dividend), self.value(divisor)]
            case Extremum(greatest, first, second):
                return ["max" if greatest else "min", self.value(first), self.value(second)]
            case Polynomial(terms):
                return ["sum", *(self.value((coefficient, *factors)) for factors, coefficient in terms)]
        raise TypeError(f"a Plan cannot hold the index {dim}")


class _Decoder:
    def __init__(self, programs: list[Program]) -> None:
        self._programs = programs
        self._dims: list[Symbolic] = []

    def add_dim(self, row: list[Any]) -> None:
        """Nothing is simplified again, so a stored size does not depend on what this release can prove."""
        match self.value(row):
            case "symbol", str(name), int(low), int(high):
                self._dims.append(Symbol(name, low, high))
            case "quotient", dividend, divisor:
                self._dims.append(Quotient(dividend, divisor))
            case ("max" | "min") as kind, first, second:
                self._dims.append(Extremum(kind == "max", first, second))
            case "sum", *products:
                self._dims.append(Polynomial(tuple((product[1:], product[0]) for product in products)))
            case _:
                raise ValueError(f"{row} is not a size")

    def value(self, data: Any) -> Any:
        if type(data) is list:
            return tuple([self.value(item) for item in data])
        if type(data) is not dict:
            return data
        if "class" in data:
            return _CLASSES[data["class"]](**{name: self.value(item) for name, item in data.items() if name != "class"})
        ((kind, content),) = data.items()
        match kind:
            case "dim":
                return self._dims[content]
            case "program":
                return self._programs[content]
            case "map":
                return dict(self.value(content))
            case "dtype":
                return DType[content]
            case "float":
                return float(content)
        raise ValueError(f"{kind!r} is not a kind of value")


def _program(row: Mapping[str, Any], source_of: Callable[[str], str]) -> Program:
    program = Program(row["name"], source_of(row["key"]), _Decoder([]).value(row["options"]))
    # The stored key names the stored binary, however this release would derive it.
    vars(program)["key"] = row["key"]
    return program
