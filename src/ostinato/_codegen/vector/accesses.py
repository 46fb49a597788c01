"""Lowers reads and stores: as whole vectors, shuffled ones, masked ones or single elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ostinato._codegen.vector.indices import Indexer, Lane, has_lane, lane_of
from ostinato._codegen.vector.loops import ADDRESS, FIRST_BUFFER, Code, Instruction, Machine, Type
from ostinato._codegen.vector.shuffles import interleaved, is_short, shuffled, windows
from ostinato._dtypes import DType
from ostinato._ir import elementary
from ostinato._ir.kernel import Buffer, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, Mask, undecided
from ostinato._symbolic.dim import Dim, product, terms, total
from ostinato._symbolic.index import along, stride
from ostinato._symbolic.term import substitute

_WIDEST_VECTOR = 1024
_NEIGHBOURS = 32
_PIECE_LANES = (32, 16, 8, 4, 2, 1)


class Emitted(Expr):
    """An instruction that has already been emitted, as an expression."""

    value: Instruction
    lane: Lane | None


def as_expr(value: Instruction, lane: Lane | None = None) -> Expr:
    return Emitted(value.type.dtype, value, lane if value.type.lanes > 1 else None)


class Accessor(Indexer):
    def __init__(self, machine: Machine, written: Iterable[Buffer]) -> None:
        super().__init__(machine)
        self._written = set(written)
        self._addresses: dict[Buffer, Instruction] = {}

    def view(self, address: Instruction, dtype: DType, is_written: bool = False) -> Buffer:
        """Treats the memory at an address as a buffer."""
        buffer = Buffer(-1 - len(self._addresses), dtype, 0, False)
        self._addresses[buffer] = address
        if is_written:
            self._written.add(buffer)
        return buffer

    def local(self, count: int, dtype: DType) -> Buffer:
        address = self.pure(Code.LOCAL, ADDRESS, detail=(count * dtype.itemsize, len(self._addresses)))
        return self.view(address, dtype, is_written=True)

    def zeros(self, nbytes: int) -> Instruction:
        return self.pure(Code.ZEROS, ADDRESS, detail=nbytes)

    def element(self, buffer: Buffer, offset: Dim) -> Instruction:
        base = self._addresses.get(buffer) or self.pure(Code.ARGUMENT, ADDRESS, detail=FIRST_BUFFER + buffer.position)
        return self.address(base, offset, buffer.dtype.itemsize)

    def store(self, *stores: Store) -> None:
        """Reads all that the stores need before it makes the first."""
        stores = tuple(store for store in stores if undecided(store.mask) is not None)
        self.evaluate(*(store.value for store in stores))
        writes = [self._prepare(store) for store in self._interleaved(stores)]
        for write in itertools.chain.from_iterable(writes):
            write()
        self.forget()

    def load(self, term: Read) -> Instruction:
        return self._widened(self._load(term), term.buffer.dtype)

    def _load(self, term: Read) -> Instruction:
        buffer, offset, lane = term.buffer, term.offset, lane_of(term.offset)
        dtype, mask = self._raw(buffer.dtype), self.holds(uniform(term.mask))
        if lane is None:
            value = self._contiguous(buffer, offset, 1, mask and self._any(mask, lane_of(term.mask)))
            is_uniform = mask is None or mask.type.lanes == 1
            return value if is_uniform or not mask else self.apply(Op.SELECT, mask, value, self.constant(0, dtype))
        (start, step), type = along(offset, lane), Type(dtype, lane.width)
        is_uniform = mask is None or mask.type.lanes == 1
        if step == 1 and is_uniform and lane.extent == lane.width:
            return self._contiguous(buffer, start, lane.width, mask)
        if isinstance(step, int) and step != 1 and is_short(step) and (picked := self._strided(term, lane, step, mask)):
            return picked
        if step not in (1, None) and mask is None and isinstance(lane.extent, int):
            assert step is not None
            scalars = [self._contiguous(buffer, start + step * i, 1, None) for i in range(lane.extent)]
            return self.pure(Code.PACK, type, *scalars, *[self.constant(0, dtype)] * (lane.width - lane.extent))
        if step == 1:
            conditions = uniform(term.mask)
            address = self._element_if(buffer, start, self.holds([each for each in conditions if not has_lane(each)]))
            masks = self._lane_mask(self.holds([each for each in conditions if has_lane(each)]), lane)
            return self._access(buffer, Code.LOAD, type, address, *masks)
        masks, (base, offsets) = self._lane_mask(mask, lane), self._spread(buffer, offset)
        if masks or self.machine.has_gather:
            return self._access(buffer, Code.GATHER, type, base, offsets, *masks)
        # Spelled out, the lanes' offsets can be hoisted, and LLVM does not first widen them to a vector of addresses.
        distances = (shuffled(self, [offsets], [i]) for i in range(lane.width))
        places = (self.pure(Code.ADVANCE, ADDRESS, base, each, detail=buffer.dtype.itemsize) for each in distances)
        return self.pure(Code.PACK, type, *(self._access(buffer, Code.LOAD, Type(dtype), each) for each in places))

    def _strided(self, term: Read, lane: Lane, step: int, mask: Instruction | None) -> Instruction | None:
        """Loads the vectors that hold the elements, and picks these out. None if that would need a slow masked load."""
        buffer, start, width = term.buffer, substitute(term.offset, {lane: 0}), lane.width
        starts, picks = windows(step, width, width)
        if lane.extent == width and (mask is None or mask.type.lanes == 1):
            return shuffled(self, [self._contiguous(buffer, start + each, width, mask) for each in starts], picks)
        if not self.machine.has_masked_loads or buffer.dtype.itemsize < 4:
            return None
        live = self.convert(self._lane_mask(mask, lane)[0], DType.int32)
        nothing, loaded = self.constant([0] * width, DType.int32), []
        for number, each in enumerate(starts):
            places = range(number * width, (number + 1) * width)
            wanted = shuffled(self, [live, nothing], [picks.index(at) if at in picks else width for at in places])
            operands = self.element(buffer, start + each), self.convert(wanted, DType.bool)
            loaded.append(self._access(buffer, Code.LOAD, Type(self._raw(buffer.dtype), width), *operands))
        return shuffled(self, loaded, picks)

    def _contiguous(self, buffer: Buffer, offset: Dim, lanes: int, condition: Instruction | None) -> Instruction:
        address = self._element_if(buffer, offset, condition)
        return self._access(buffer, Code.LOAD, Type(self._raw(buffer.dtype), lanes), address)

    def _element_if(self, buffer: Buffer, offset: Dim, condition: Instruction | None) -> Instruction:
        """An element's address, or else that of zeros. Neighbours, such as a window's taps, share the choice."""
        if not condition:
            return self.element(buffer, offset)
        near = (dict(terms(offset)).get((), 0) + _NEIGHBOURS // 2) % _NEIGHBOURS
        chosen = self.apply(Op.SELECT, condition, self.element(buffer, offset - near), self.zeros(_WIDEST_VECTOR))
        return self.address(chosen, near, buffer.dtype.itemsize)

    def _access(self, buffer: Buffer, code: Code, type: Type, *operands: Instruction) -> Instruction:
        return self.ordered(code, *operands, type=type) if buffer in self._written else self.pure(code, type, *operands)

    def _interleaved(self, stores: Sequence[Store]) -> Iterator[Store]:
        """Turns each run of strided stores that leave no gaps between them into contiguous ones."""
        while stores:
            first, lane = stores[0], lane_of(stores[0].offset)
            step = None if lane is None or lane.extent != lane.width or first.mask else stride(first.offset, lane)
            count = step if isinstance(step, int) and step > 1 and is_short(step) else 0
            places = [(store.buffer, store.offset - first.offset, store.mask) for store in stores[:count]]
            if lane is None or not count or places != [(first.buffer, i, ()) for i in range(count)]:
                yield first
                stores = stores[1:]
                continue
            values = [self.splat(self.known[store.value], lane.width) for store in stores[:count]]
            start, stores = substitute(first.offset, {lane: 0}), stores[count:]
            for number, value in enumerate(interleaved(self, values)):
                yield Store(first.buffer, start + number * lane.width + lane, as_expr(value, lane))

    def _prepare(self, store: Store) -> list[partial[Any]]:
        buffer, offset, lane = store.buffer, store.offset, lane_of((store.offset, store.mask))
        (value,) = self.evaluate(store.value)
        mask, value = self.holds(uniform(store.mask)), self._narrowed(value, buffer.dtype)
        if lane is None and value.type.lanes > 1:
            lane = lane_of(store.value)
        if lane is None:
            return [partial(self.ordered, Code.STORE, self.element(buffer, offset), value, *filter(None, [mask]))]
        (start, step), value = along(offset, lane), self.splat(value, lane.width)
        if step not in (1, None) and mask is None and isinstance(lane.extent, int):
            assert step is not None
            scalars = (self.pure(Code.LANE, Type(value.type.dtype), value, detail=i) for i in range(lane.extent))
            places = (self.element(buffer, start + step * i) for i in range(lane.extent))
            return [partial(self.ordered, Code.STORE, place, each) for place, each in zip(places, scalars)]
        if step == 1 and mask is None and isinstance(lane.extent, int) and lane.extent < lane.width:
            # AMD's masked stores take a dozen cycles.
            pieces = [(lane.extent & -2 * size, size) for size in _PIECE_LANES if lane.extent & size]
            parts = [(start + at, shuffled(self, [value], range(at, at + size))) for at, size in pieces]
            return [partial(self.ordered, Code.STORE, self.element(buffer, at), part) for at, part in parts]
        is_whole = step == 1 and lane.extent == lane.width
        masks = [mask] if is_whole and mask else self._lane_mask(mask, lane)
        if step == 1:
            return [partial(self.ordered, Code.STORE, self.element(buffer, start), value, *masks)]
        base, offsets = self._spread(buffer, offset)
        return [partial(self.ordered, Code.SCATTER, base, self.splat(offsets, lane.width), value, *masks)]

    def _spread(self, buffer: Buffer, offset: Dim) -> tuple[Instruction, Instruction]:
        """An address that all lanes share, and each lane's distance from it."""
        varying = total(product(factors) * c for factors, c in terms(offset) if has_lane(factors))
        return self.element(buffer, offset - varying), self.index(varying)

    def _lane_mask(self, mask: Instruction | None, lane: Lane) -> list[Instruction]:
        combined = self.all_of([mask, self.live(lane)])
        return [self.splat(combined, lane.width)] if combined else []

    def _any(self, mask: Instruction, lane: Lane | None) -> Instruction:
        return self.reduce(Op.OR, self._lane_mask(mask, lane)[0]) if lane is not None and mask.type.lanes > 1 else mask

    def _raw(self, dtype: DType) -> DType:
        """The type that stands for a buffer's in the loop form."""
        if dtype is DType.bfloat16 or (dtype is DType.float16 and not self.machine.has_float16):
            return DType.uint16
        return DType.uint8 if dtype is DType.bool else dtype

    def _widened(self, raw: Instruction, dtype: DType) -> Instruction:
        if not dtype.is_float or raw.type.dtype is dtype:
            return self.convert(raw, dtype.compute)
        bits = as_expr(self.convert(raw, DType.uint32))
        is_bfloat = dtype is DType.bfloat16
        return self.evaluate((bits << 16).bitcast(DType.float32) if is_bfloat else elementary.from_float16_bits(bits))[
            0
        ]

    def _narrowed(self, value: Instruction, dtype: DType) -> Instruction:
        value = self.convert(value, dtype.compute)
        if dtype.is_float and self._raw(dtype) is not dtype:
            encode = elementary.bfloat16_bits if dtype is DType.bfloat16 else elementary.float16_bits
            (value,) = self.evaluate(encode(as_expr(value)))
        return self.convert(value, self._raw(dtype))


def uniform(mask: Mask) -> list[Dim]:
    """Takes the lane out of each condition that changes only between whole vectors."""
    conditions = []
    for condition in mask:
        lane = lane_of(condition)
        coarse = condition // lane.width if lane is not None and stride(condition, lane) in (1, -1) else condition
        conditions.append(condition if has_lane(coarse) else coarse)
    return conditions
