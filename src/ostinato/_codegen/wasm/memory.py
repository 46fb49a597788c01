"""Addresses, loads and stores in WebAssembly, which has no masks: a masked-off lane reads from zeros instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ostinato._codegen.vector.loops import Type
from ostinato._codegen.wasm.operators import OperatorWriter, shuffle
from ostinato._codegen.wasm.values import LANES, Value, is_simd, scalar_name, sign_suffix
from ostinato._dtypes import DType
from ostinato._plan.wasm import RESERVED_BYTES

POINTER = Type(DType.uint32)

# An access traps if adding its offset wraps around. Nothing lies below ZEROS, so a smaller offset never does.
ZEROS = RESERVED_BYTES // 2


class Address(NamedTuple):
    """`offset` goes into the load or store's immediate, which is free."""

    base: str
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.base} i32.const {self.offset} i32.add" if self.offset else self.base


def fixed(address: int) -> Address:
    return Address("i32.const 0", address)


class MemoryWriter(OperatorWriter):
    def pointer(self, code: str, offset: int = 0) -> Address:
        return Address(str(self.assign(POINTER, code)), offset)

    def advance(self, address: Address, index: Value, size: int) -> Address:
        if index.number is not None:
            return self._moved(address, int(index.number) * size)
        steps = f"{index} i32.wrap_i64" if index.type.dtype.itemsize == 8 else str(index)
        distance = f"{steps} i32.const {size} i32.mul" if size != 1 else steps
        if address.offset < ZEROS:
            return self.pointer(f"{address.base} {distance} i32.add", address.offset)
        return self.pointer(f"{address} {distance} i32.add")

    def choose(self, condition: Value, chosen: Address, otherwise: Address) -> Address:
        if condition.number is not None:
            return chosen if condition.number else otherwise
        return self.pointer(f"{chosen} {otherwise} {condition} select")

    def load(self, type: Type, address: Address, mask: Value | None = None) -> Value:
        if mask is None:
            return self.assign(type, *(_load(type, each) for each in self._pieces(type, address)))
        if mask.known is not None or mask.type.lanes != LANES:
            return self._load_lanes(type, self._lanes(type, address), mask)
        result = self.fresh(type)
        with self.inside("block"):
            with self.inside(f"{mask} i32x4.all_true if"):
                self.put(result, self.load(type, address).pieces)
                self.line("br 1")
            self.put(result, self._load_lanes(type, self._lanes(type, address), mask).pieces)
        return result

    def broadcast(self, type: Type, address: Address) -> Value:
        """Loads a 32-bit scalar into every lane."""
        return self.assign(type, f"{address.base} v128.load32_splat offset={address.offset}")

    def load_pairs(self, type: Type, address: Address) -> Value:
        return self.assign(type, f"{address.base} v128.load8x8_s offset={address.offset}")

    def gather(self, type: Type, base: Address, offsets: Value, mask: Value | None = None) -> Value:
        return self._load_lanes(type, self._spread(type, base, offsets), mask)

    def store(self, address: Address, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            for each, piece in zip(self._pieces(value.type, address), value.pieces):
                self.line(_store(value.type, each, piece))
        elif mask.type.lanes == 1:
            self._store_if(mask, address, value)
        elif mask.known is not None or mask.type.lanes != LANES:
            self._store_lanes(self._lanes(value.type, address), value, mask)
        else:
            with self.inside("block"):
                with self.inside(f"{mask} i32x4.all_true if"):
                    self.store(address, value)
                    self.line("br 1")
                self._store_lanes(self._lanes(value.type, address), value, mask)

    def scatter(self, base: Address, offsets: Value, value: Value, mask: Value | None = None) -> None:
        self._store_lanes(self._spread(value.type, base, offsets), value, mask)

    def _moved(self, address: Address, distance: int) -> Address:
        offset = address.offset + distance
        if 0 <= offset < (RESERVED_BYTES if address.base == fixed(0).base else ZEROS):
            return Address(address.base, offset)
        return self.pointer(str(Address(address.base, offset % 2**32)))

    def _lanes(self, type: Type, address: Address) -> list[Address]:
        return [self._moved(address, lane * type.dtype.itemsize) for lane in range(type.lanes)]

    def _pieces(self, type: Type, address: Address) -> list[Address]:
        lanes = range(0, type.lanes, LANES if is_simd(type) else 1)
        return [self._moved(address, lane * type.dtype.itemsize) for lane in lanes]

    def _spread(self, type: Type, base: Address, offsets: Value) -> list[Address]:
        return [self.advance(base, offset, type.dtype.itemsize) for offset in self.lanes(offsets)]

    def _load_lanes(self, type: Type, addresses: Sequence[Address], mask: Value | None) -> Value:
        if mask:
            addresses = [self.choose(live, each, fixed(ZEROS)) for live, each in zip(self.lanes(mask), addresses)]
        return self.pack(type, [self.load(Type(type.dtype), address) for address in addresses])

    def _store_lanes(self, addresses: Sequence[Address], value: Value, mask: Value | None) -> None:
        mask = mask or self.constant(Type(DType.bool, len(addresses)), True)
        for address, lane, live in zip(addresses, self.lanes(value), self.lanes(mask)):
            self._store_if(live, address, lane)

    def _store_if(self, condition: Value, address: Address, value: Value) -> None:
        if condition.number is None:
            with self.inside(f"{condition} if"):
                self.store(address, value)
        elif condition.number:
            self.store(address, value)


def _load(type: Type, address: Address) -> str:
    size, sign, offset = type.dtype.itemsize, sign_suffix(type.dtype), f"offset={address.offset}"
    if not is_simd(type):
        return f"{address.base} {scalar_name(type.dtype)}.load{f'{8 * size}{sign}' * (size < 4)} {offset}"
    if size == 1:
        widen = f"i16x8.extend_low_i8x16{sign} i32x4.extend_low_i16x8{sign}"
        return f"{address.base} v128.load32_zero {offset} {widen}"
    return f"{address.base} v128.load{f'16x4{sign}' * (size == 2)} {offset}"


def _store(type: Type, address: Address, piece: str) -> str:
    size, offset = type.dtype.itemsize, f"offset={address.offset}"
    if not is_simd(type):
        return f"{address.base} {piece} {scalar_name(type.dtype)}.store{f'{8 * size}' * (size < 4)} {offset}"
    if size == 4:
        return f"{address.base} {piece} v128.store {offset}"
    narrow = shuffle(list(range(0, 16 // size, 4 // size)) * (4 // size), size)
    return f"{address.base} {piece} {piece} {narrow} v128.store{32 * size}_lane {offset} 0"
