"""Declares the buffers that a source uses, and defines the functions that read and write them.

`read3(i)` gives element i of buffer 3 in its compute type, and `read3x4(i)` gives vec4 number i. A buffer has NumPy's
byte layout, whatever types the adapter supports, and is split into pieces if one binding cannot hold it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ostinato._codegen.wgsl.operators import TYPES
from ostinato._codegen.wgsl.vectorization import LANES
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer
from ostinato._plan.webgpu import PIECE_BYTES, binding_name

# The pieces of each buffer that a shader binds.
Pieces = Mapping[Buffer, range]

# From the low bits of a word to the compute type, and back.
_DECODE = {
    DType.bool: "({} & 0xffu) != 0u",
    DType.uint8: "i32({} & 0xffu)",
    DType.int8: "i32({} << 24u) >> 24u",
    DType.uint16: "i32({} & 0xffffu)",
    DType.int16: "i32({} << 16u) >> 16u",
    DType.float16: "unpack2x16float({}).x",
    DType.bfloat16: "bitcast<f32>({} << 16u)",
}
_ENCODE = {
    DType.bool: "u32({})",
    **dict.fromkeys((DType.uint8, DType.int8), "(u32({}) & 0xffu)"),
    **dict.fromkeys((DType.uint16, DType.int16), "(u32({}) & 0xffffu)"),
    DType.float16: "float16_bits({})",
    DType.bfloat16: "bfloat16_bits({})",
}


def bind(source: str, pieces: Pieces, f16: bool) -> tuple[dict[str, str], list[str]]:
    """The declaration of each variable that a source needs, by name, and the functions that it calls to reach them."""
    variables, functions = {}, list[str]()
    if rows := re.findall(r"\bsizes\[(\d+)\]", source):
        variables["sizes"] = f"var<uniform> sizes: array<vec4<i32>, {max(map(int, rows)) + 1}>;"
    if "&fault" in source:
        variables["fault"] = "var<storage, read_write> fault: atomic<i32>;"
    calls = re.findall(r"\b(read|write|maximize)(\d+)(x4)?\(", source)
    for buffer in pieces:
        uses = frozenset(verb + width for verb, position, width in calls if int(position) == buffer.position)
        if uses:
            is_native = buffer.dtype.itemsize >= 4 or (f16 and buffer.dtype is DType.float16)
            kind = _Atomics if "maximize" in uses else _Elements if is_native else _Words
            layout = kind(buffer, pieces[buffer], uses)
            variables.update(layout.declarations())
            functions += layout.functions()
    return variables, functions


@dataclass(frozen=True)
class _Layout:
    """A buffer as an array of cells."""

    buffer: Buffer
    pieces: range
    uses: frozenset[str]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype.storage

    @property
    def holds_vec4s(self) -> bool:
        """A write to part of a vector may rewrite all of it, and so race with another invocation."""
        return "write" not in self.uses

    @property
    def cell(self) -> tuple[str, int]:
        """Its type and its bytes."""
        raise NotImplementedError

    def read(self) -> str:
        raise NotImplementedError

    def write(self) -> str:
        raise NotImplementedError

    def read_vec4(self) -> str:
        raise NotImplementedError

    def write_vec4(self) -> str:
        raise NotImplementedError

    def declarations(self) -> Iterator[tuple[str, str]]:
        access = "read_write" if self.uses - {"read", "readx4"} else "read"
        for piece in self.pieces:
            name = binding_name(self.buffer.position, piece)
            yield name, f"var<storage, {access}> {name}: array<{self.cell[0]}>;"

    def functions(self) -> Iterator[str]:
        number, kind = self.buffer.position, TYPES[self.dtype.compute]
        if "read" in self.uses or ("readx4" in self.uses and not self.holds_vec4s):
            yield _function(f"read{number}(i: i32) -> {kind}", self.read())
        if "write" in self.uses:
            yield _function(f"write{number}(i: i32, value: {kind})", self.write())
        if "readx4" in self.uses:
            singly = f"return vec4({', '.join(f'read{number}(4 * i + {lane})' for lane in range(4))});"
            yield _function(f"read{number}x4(i: i32) -> vec4<{kind}>", self.read_vec4() if self.holds_vec4s else singly)
        if "writex4" in self.uses:
            singly = "\n".join(f"write{number}(4 * i + {lane}, value[{lane}]);" for lane in range(4))
            yield _function(
                f"write{number}x4(i: i32, value: vec4<{kind}>)", self.write_vec4() if self.holds_vec4s else singly
            )

    def at(self, index: str, statement: str) -> str:
        """A statement in which each `CELL` is replaced by the cell at an index."""
        names = [binding_name(self.buffer.position, piece) for piece in self.pieces]
        if self.pieces == range(1):
            return statement.replace("CELL", f"{names[0]}[{index}]")
        cells = PIECE_BYTES // self.cell[1]
        labels = [*(f"case {piece}" for piece in self.pieces[:-1]), "default"]
        cases = (
            f"  {label}: {{ {statement.replace('CELL', name + '[place]')} }}" for label, name in zip(labels, names)
        )
        return "\n".join([f"let place = ({index}) & {cells - 1};", f"switch (({index}) / {cells}) {{", *cases, "}"])


class _Elements(_Layout):
    """For a type that WGSL can address."""

    @property
    def holds_vec4s(self) -> bool:
        return super().holds_vec4s and bool(self.uses & {"readx4", "writex4"})

    @property
    def is_half(self) -> bool:
        return self.dtype is DType.float16

    @property
    def cell(self) -> tuple[str, int]:
        kind = "f16" if self.is_half else TYPES[self.dtype]
        return (f"vec4<{kind}>", 4 * self.dtype.itemsize) if self.holds_vec4s else (kind, self.dtype.itemsize)

    def read(self) -> str:
        index, element = ("i >> 2u", "CELL[i & 3]") if self.holds_vec4s else ("i", "CELL")
        return self.at(index, f"return f32({element});" if self.is_half else f"return {element};")

    def write(self) -> str:
        return self.at("i", f"CELL = {self._narrowed('value')};")

    def read_vec4(self) -> str:
        return self.at("i", "return vec4<f32>(CELL);" if self.is_half else "return CELL;")

    def write_vec4(self) -> str:
        lanes = ", ".join(self._narrowed(f"value.{lane}") for lane in LANES)
        return self.at("i", f"CELL = vec4({lanes});" if self.is_half else "CELL = value;")

    def _narrowed(self, value: str) -> str:
        # WGSL leaves it to the adapter which way a conversion rounds.
        return f"f16(exact_round_float16({value}))" if self.is_half else value


class _Atomics(_Layout):
    """For int32 that a shader only takes maxima into."""

    @property
    def cell(self) -> tuple[str, int]:
        return "atomic<i32>", 4

    def functions(self) -> Iterator[str]:
        yield _function(f"maximize{self.buffer.position}(i: i32, value: i32)", self.at("i", "atomicMax(&CELL, value);"))


class _Words(_Layout):
    """For a type that packs two or four into a 32-bit word. Neighbours share a word, so a scalar write uses atomics."""

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def cell(self) -> tuple[str, int]:
        if not self.holds_vec4s:
            return "atomic<u32>", 4
        return ("u32", 4) if self.per_word == 4 else ("vec2<u32>", 8)

    @property
    def shift(self) -> str:
        return f"let shift = u32(i & {self.per_word - 1}) * {32 // self.per_word}u;\n"

    @property
    def word_index(self) -> str:
        return f"i >> {self.per_word // 2}u"

    def read(self) -> str:
        if not self.holds_vec4s:
            index, word = self.word_index, "atomicLoad(&CELL)"
        else:
            index, word = "i >> 2u", "CELL" if self.per_word == 4 else "CELL[(i >> 1u) & 1]"
        return self.shift + self.at(index, f"return {_DECODE[self.dtype].format(f'({word} >> shift)')};")

    def write(self) -> str:
        clear = f"atomicAnd(&CELL, ~({256**self.dtype.itemsize - 1:#x}u << shift));"
        fill = f"atomicOr(&CELL, {_ENCODE[self.dtype].format('value')} << shift);"
        return self.shift + self.at(self.word_index, f"{clear}\n{fill}")

    def read_vec4(self) -> str:
        words = ["cell"] if self.per_word == 4 else ["cell.x", "cell.y"]
        lanes = (f"({word} >> {shift}u)" for word in words for shift in range(0, 32, 32 // self.per_word))
        return self.at("i", f"let cell = CELL;\nreturn vec4({', '.join(map(_DECODE[self.dtype].format, lanes))});")

    def write_vec4(self) -> str:
        parts = [
            f"({_ENCODE[self.dtype].format(f'value[{lane}]')} << {lane % self.per_word * 32 // self.per_word}u)"
            for lane in range(4)
        ]
        words = ", ".join(" | ".join(parts[first : first + self.per_word]) for first in range(0, 4, self.per_word))
        return self.at("i", f"CELL = {self.cell[0]}({words});")


def _function(signature: str, body: str) -> str:
    if "\n" not in body:
        return f"fn {signature} {{ {body} }}"
    return f"fn {signature} {{\n  " + body.replace("\n", "\n  ") + "\n}"
