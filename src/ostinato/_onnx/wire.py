"""Protobuf's wire format, read in place."""

from __future__ import annotations

import re

import numpy as np

from ostinato._dtypes import Array
from ostinato._errors import InvalidProtobuf

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_LONGEST_VARINT = 10
# Lists in attributes, such as a forest's tables, are not packed. After this many values, the rest is read in bulk.
_LONG_RUN = 64
_NOTHING = memoryview(b"")
_CUT_SHORT = "it ends in the middle of a field, so it is truncated or damaged. Download or export it again."
_MALFORMED = "its bytes are not protobuf, so it is damaged or not an ONNX model."


class Message:
    """One level of a message. A field of the wrong wire type is unknown, and so ignored, as protobuf has it.

    With `most`, a field and a count, reading stops as soon as that field has more values than that.
    """

    __slots__ = ("_numbers", "_spans")

    def __init__(self, data: memoryview, most: tuple[int, int] = (0, 0)) -> None:
        self._numbers: dict[int, list[int]] = {}
        self._spans: dict[int, list[memoryview]] = {}
        position, end, counted = 0, len(data), most[0] << 3 | _SIZED
        while position < end:
            # Most tags and lengths are one byte.
            tag, position = (byte, position + 1) if (byte := data[position]) < 0x80 else _varint(data, position)
            kind = tag & 7
            if tag < 8 or kind not in (_VARINT, _SIZED, _FIXED32, _FIXED64):
                raise InvalidProtobuf(_MALFORMED)
            if kind == _VARINT:
                value, position = _varint(data, position)
                (numbers := self._numbers.setdefault(tag, [])).append(_signed(value))
                if len(numbers) == _LONG_RUN and tag < 0x80:
                    run = _run(data, position, tag, rb"[\x80-\xff]{0,9}[\x00-\x7f]")
                    numbers += _unpacked(run)[1::2].tolist()
                    position += len(run)
                continue
            if kind != _SIZED:
                length, start = _WIDTHS[kind], position
            elif position < end and (byte := data[position]) < 0x80:
                length, start = byte, position + 1
            else:
                length, start = _varint(data, position)
            position = start + length
            if position > end:
                raise InvalidProtobuf(_CUT_SHORT)
            (spans := self._spans.setdefault(tag, [])).append(data[start:position])
            if tag == counted and len(spans) > most[1]:
                return
            if len(spans) == _LONG_RUN and tag < 0x80 and kind != _SIZED:
                run = _run(data, position, tag, b".{%d}" % length)
                spans.append(memoryview(np.frombuffer(run, np.uint8).reshape(-1, 1 + length)[:, 1:].tobytes()))
                position += len(run)

    def has(self, field: int) -> bool:
        return field << 3 | _SIZED in self._spans or field << 3 in self._numbers

    def integer(self, field: int) -> int:
        return self._numbers.get(field << 3, (0,))[-1]

    def integers(self, field: int) -> list[int]:
        found = list(self._numbers.get(field << 3, ()))
        for packed in self.blobs(field):
            found += _unpacked(packed).tolist()
        return found

    def integer_array(self, field: int) -> Array:
        loose = np.array(self._numbers.get(field << 3, ()), np.int64)
        return np.concatenate([loose, *map(_unpacked, self.blobs(field))])

    def floats(self, field: int, dtype: type[np.float32 | np.float64] = np.float32) -> Array:
        kind = _FIXED32 if dtype is np.float32 else _FIXED64
        data = _joined(self._spans.get(field << 3 | kind, []) + self.blobs(field))
        if len(data) % _WIDTHS[kind]:
            raise InvalidProtobuf(_MALFORMED)
        return np.frombuffer(data, dtype)

    def blobs(self, field: int) -> list[memoryview]:
        return self._spans.get(field << 3 | _SIZED, [])

    def blob(self, field: int) -> memoryview:
        return (self.blobs(field) or [_NOTHING])[-1]

    def text(self, field: int) -> str:
        spans = self._spans.get(field << 3 | _SIZED)
        return _decoded(spans[-1]) if spans else ""

    def texts(self, field: int) -> tuple[str, ...]:
        return tuple(map(_decoded, self.blobs(field)))

    def message(self, field: int, most: tuple[int, int] = (0, 0)) -> Message:
        return Message(_joined(self.blobs(field)), most)

    def messages(self, field: int) -> list[Message]:
        return [Message(data) for data in self.blobs(field)]

    def entries(self, field: int) -> dict[str, str]:
        """A list of ONNX's StringStringEntryProto."""
        return {entry.text(1): entry.text(2) for entry in self.messages(field)}


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    try:
        value = data[position]
        if value < 0x80:
            return value, position + 1
        value &= 0x7F
        for index in range(1, _LONGEST_VARINT):
            byte = data[position + index]
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value & 2**64 - 1, position + index + 1
    except IndexError:
        raise InvalidProtobuf(_CUT_SHORT) from None
    raise InvalidProtobuf(_MALFORMED)


def _run(data: memoryview, position: int, tag: int, value: bytes) -> memoryview:
    """The fields from a position on that have this tag, of one byte, and a value of this pattern."""
    found = re.compile(b"(?s)(?:%b%b)*+" % (re.escape(bytes([tag])), value)).match(data, position)
    assert found
    return data[position : found.end()]


def _signed(value: int) -> int:
    return value - 2**64 if value >> 63 else value


def _unpacked(data: memoryview) -> Array:
    """A run of varints as int64, decoded a byte position at a time."""
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 0x80)
    lengths = np.diff(ends, prepend=-1)
    longest = int(lengths.max(initial=0))
    if longest > _LONGEST_VARINT or lengths.sum() != len(raw):
        raise InvalidProtobuf(_MALFORMED)
    values = raw[ends].astype(np.uint64)
    for back in range(1, longest):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | raw[ends[longer] - back] & 0x7F
    return values.view(np.int64)


def _joined(parts: list[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _decoded(data: memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")
