"""The leaves of the schema: Dims and kernels, each stored once in a Plan's tables, and the attributes of host calls."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._plan.codec import TEXT, Codec, Json, Malformed, list_of, map_of
from ostinato._plan.plan import Program
from ostinato._symbolic.dim import Atom, Dim, Extremum, Polynomial, Quotient, Symbol, Symbolic
from ostinato._symbolic.term import postorder

_DECIMAL = re.compile(r"-?[0-9]{1,1000}")
_FLOAT = re.compile(r"nan|-?(inf|[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?)")
# JavaScript holds an integer exactly up to here.
_SAFE_INTEGER = 2**53 - 1


@dataclass
class Writer:
    """The tables of a Plan that is being encoded."""

    dims: list[Json] = field(default_factory=list)
    rows: dict[Any, int] = field(default_factory=dict)
    programs: dict[str, Program] = field(default_factory=dict)

    def dim(self, dim: Dim) -> int:
        if dim not in self.rows:
            terms = postorder([dim], self._unwritten_children)
            for term in (term for term in terms if term not in self.rows):
                row = self._row(term)
                self.rows[term] = len(self.dims)
                self.dims.append(row)
        return self.rows[dim]

    def program(self, program: Program) -> str:
        self.programs[program.key] = program
        return program.key

    def _unwritten_children(self, dim: Any) -> tuple[Any, ...]:
        return dim.children if isinstance(dim, Symbolic) and dim not in self.rows else ()

    def _row(self, dim: Dim) -> Json:
        match dim:
            case Symbol(name, low, high):
                return ["symbol", name, f"{low:d}", f"{high:d}"]
            case Quotient(dividend, divisor):
                return ["quotient", self.dim(dividend), self.dim(divisor)]
            case Extremum(greatest, first, second):
                return ["max" if greatest else "min", self.dim(first), self.dim(second)]
            case Polynomial(terms):
                return ["sum", [[self.dim(coefficient), *map(self.dim, factors)] for factors, coefficient in terms]]
            case Symbolic():
                raise TypeError(f"a Plan cannot hold the index {dim}")
        return ["constant", f"{dim:d}"]


@dataclass
class Reader:
    """The tables of a Plan that is being decoded."""

    dims: list[Dim] = field(default_factory=list)
    programs: dict[str, Program] = field(default_factory=dict)
    slot_count: int = 0


def _decode_dim(data: Json, reader: Reader) -> Dim:
    if type(data) is not int or not 0 <= data < len(reader.dims):
        raise Malformed(data, "the number of an earlier row of dims")
    return reader.dims[data]


def _decode_program(data: Json, reader: Reader) -> Program:
    if type(data) is not str or data not in reader.programs:
        raise Malformed(data, "the key of one of the Plan's kernels")
    return reader.programs[data]


DIM = Codec(lambda dim, writer: writer.dim(dim), _decode_dim)
PROGRAM = Codec(lambda program, writer: writer.program(program), _decode_program)
_PRODUCTS = list_of(list_of(DIM))


def read_dims(rows: Json, reader: Reader) -> None:
    """Nothing is simplified again, so a stored size does not depend on what this release can prove."""
    if type(rows) is not list:
        raise Malformed(rows, "a table of dims")
    for row in rows:
        reader.dims.append(_read_row(row, reader))


def _read_row(row: Json, reader: Reader) -> Dim:
    match row:
        case ["constant", value]:
            return _decimal(value)
        case ["symbol", str(name), low, high]:
            return Symbol(name, _decimal(low), _decimal(high))
        case ["quotient", dividend, divisor]:
            return Quotient(_decode_dim(dividend, reader), _decode_dim(divisor, reader))
        case [("max" | "min") as kind, first, second]:
            return Extremum(kind == "max", _decode_dim(first, reader), _decode_dim(second, reader))
        case ["sum", [_, *_] as rows] if all(map(_is_product, products := _PRODUCTS.decode(rows, reader))):
            return Polynomial(tuple((product[1:], product[0]) for product in products))
    raise Malformed(row, "a row of dims")


def _is_product(dims: tuple[Dim, ...]) -> bool:
    return bool(dims) and isinstance(dims[0], int) and all(isinstance(factor, Atom) for factor in dims[1:])


def _decimal(data: Json) -> int:
    if type(data) is not str or not _DECIMAL.fullmatch(data):
        raise Malformed(data, "an integer in decimal digits")
    return int(data)


def _encode_attribute(value: object, _: object = None) -> Json:
    """The player passes attributes on to Python, so numbers that JavaScript would change are written as text."""
    match value:
        case np.generic():
            return _encode_attribute(value.item())
        case int() if abs(value) > _SAFE_INTEGER:
            return {"int": str(value)}
        case None | int() | str():
            return value
        case float():
            return {"float": repr(value)}
        case tuple() | list():
            return list(map(_encode_attribute, value))
        case Mapping():
            return {"map": ATTRIBUTES.encode(value, None)}
    raise TypeError(f"a host call's attribute cannot be a {type(value).__name__}")


def _decode_attribute(data: Json, _: object = None) -> object:
    match data:
        case None | int() | str():
            return data
        case list():
            return tuple(map(_decode_attribute, data))
        case {"int": digits}:
            return _decimal(digits)
        case {"float": str(digits)} if _FLOAT.fullmatch(digits):
            return float(digits)
        case {"map": pairs}:
            return ATTRIBUTES.decode(pairs, None)
    raise Malformed(data, "an attribute")


ATTRIBUTES = map_of(TEXT, Codec(_encode_attribute, _decode_attribute))
