"""Reads a relocatable ELF object file, of 64 bits and little-endian, as one image that is to be loaded."""

from __future__ import annotations

import struct

from ostinato._dataclasses import dataclass

_IDENTITY = b"\x7fELF\x02\x01"
# Where the sections' headers are, and how many.
_HEADER = struct.Struct("<40xQ12xH")
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_ALLOC = 2
_SHN_UNDEF = 0


@dataclass(frozen=True)
class Image:
    """`contents` are followed by zeros, up to `size`. All places are offsets in the image.

    A symbol is a name and its place, or None if it is imported. A relocation is a place, a type, the number of a symbol
    and an addend.
    """

    contents: bytes
    size: int
    symbols: list[tuple[str, int | None]]
    relocations: list[tuple[int, int, int, int]]


def read_image(file: bytes) -> Image:
    if not file.startswith(_IDENTITY):
        raise ValueError("it is not an ELF object file")
    first, count = _HEADER.unpack_from(file)
    headers = _SECTION.iter_unpack(file[first : first + count * _SECTION.size])
    kinds, flags, offsets, sizes, links, targets, alignments = zip(*headers)

    def section(number: int) -> bytes:
        return file[offsets[number] : offsets[number] + sizes[number]]

    starts: dict[int, int] = {}
    contents, size = b"", 0
    for number in sorted(range(count), key=lambda number: kinds[number] == _SHT_NOBITS):
        if flags[number] & _SHF_ALLOC:
            starts[number] = size + -size % max(alignments[number], 1)
            size = starts[number] + sizes[number]
            if kinds[number] != _SHT_NOBITS:
                contents = contents.ljust(starts[number], b"\0") + section(number)

    table = kinds.index(_SHT_SYMTAB)
    names = section(links[table])
    symbols = [
        (names[name : names.index(0, name)].decode(), None if home == _SHN_UNDEF else starts.get(home, 0) + value)
        for name, home, value in _SYMBOL.iter_unpack(section(table))
    ]
    relocations = [
        (starts[targets[number]] + offset, kind, symbol, addend)
        for number in range(count)
        if kinds[number] == _SHT_RELA and targets[number] in starts
        for offset, kind, symbol, addend in _RELOCATION.iter_unpack(section(number))
    ]
    return Image(contents, size, symbols, relocations)
