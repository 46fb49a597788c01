"""The ELF relocations that LLVM's code has, as each processor's ABI defines them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Site(NamedTuple):
    """The addresses that a relocation is computed from.

    An imported symbol may be any distance away. It has an `entry` in the global offset table, and calls reach it
    through a stub, which is then the `callee`.
    """

    place: int
    symbol: int
    addend: int
    table: int
    entry: int
    callee: int


class Field(NamedTuple):
    """A value for some bits of the little-endian number at the place."""

    value: int
    bits: int
    first_bit: int = 0


Relocation = Callable[[Site], list[Field]]


class Abi(NamedTuple):
    """`stub` is code that jumps to the address in the eight bytes after it."""

    stub: bytes
    relocations: dict[int, Relocation]


def _page(target: int, place: int) -> list[Field]:
    pages = (target >> 12) - (place >> 12)
    return [Field(pages, 2, 29), Field(pages >> 2, 19, 5)]


def _within_page(scale: int) -> Relocation:
    return lambda at: [Field(((at.symbol + at.addend) & 0xFFF) >> scale, 12, 10)]


_X86_64 = Abi(
    bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    {
        1: lambda at: [Field(at.symbol + at.addend, 64)],  # 64
        2: lambda at: [Field(at.symbol + at.addend - at.place, 32)],  # PC32
        4: lambda at: [Field(at.callee + at.addend - at.place, 32)],  # PLT32
        25: lambda at: [Field(at.symbol + at.addend - at.table, 64)],  # GOTOFF64
        29: lambda at: [Field(at.table + at.addend - at.place, 64)],  # GOTPC64
        # GOTPCREL, GOTPCRELX and REX_GOTPCRELX
        **dict.fromkeys((9, 41, 42), lambda at: [Field(at.entry + at.addend - at.place, 32)]),
    },
)
_AARCH64 = Abi(
    bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
    {
        257: lambda at: [Field(at.symbol + at.addend, 64)],  # ABS64
        261: lambda at: [Field(at.symbol + at.addend - at.place, 32)],  # PREL32
        275: lambda at: _page(at.symbol + at.addend, at.place),  # ADR_PREL_PG_HI21
        277: _within_page(0),  # ADD_ABS_LO12_NC
        311: lambda at: _page(at.entry, at.place),  # ADR_GOT_PAGE
        312: lambda at: [Field((at.entry & 0xFFF) >> 3, 12, 10)],  # LD64_GOT_LO12_NC
        # JUMP26 and CALL26
        **dict.fromkeys((282, 283), lambda at: [Field((at.callee + at.addend - at.place) >> 2, 26)]),
        # LDST8_ABS_LO12_NC to LDST128_ABS_LO12_NC
        **{kind: _within_page(scale) for scale, kind in enumerate((278, 284, 285, 286, 299))},
    },
)
ABIS = {"x86_64": _X86_64, "aarch64": _AARCH64}
