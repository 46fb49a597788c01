"""The file format of engines and of the cache: named blobs, aligned and checksummed. See docs/formats.md."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TypeAlias

import numpy as np

from ostinato._errors import InvalidGraph
from ostinato._onnx.foreign import foreign_kind, is_placeholder
from ostinato._parallel import parallel_map
from ostinato._plan.schema import FORMAT_VERSION
from ostinato._storage.hashing import CHUNK, address_of, hash_chunks

ALIGNMENT = 64

Blobs: TypeAlias = Mapping[str, memoryview]

_MAGIC = b"OSTINATO"
# The magic, the version, the checksum, the size of the whole, and where the index starts.
_HEADER = struct.Struct("<8sIIQQ32x")
_CHECKSUM = slice(12, 16)
_WAY_OUT = "Copy or compile it again."


def pack(blobs: Blobs) -> list[memoryview]:
    """A container, in parts that are to be joined. The blobs are not copied, and equal ones are stored once."""
    parts: list[memoryview] = []
    index: dict[str, tuple[int, int]] = {}
    stored: dict[tuple[int, int], list[tuple[int, memoryview]]] = {}
    end = _HEADER.size
    for name, blob in blobs.items():
        alike = stored.setdefault((len(blob), zlib.crc32(blob[:4096])), [])
        start = next((start for start, other in alike if _equal(blob, other)), None)
        if start is None:
            start, padding = end, -len(blob) % ALIGNMENT
            alike.append((start, blob))
            parts += [blob, memoryview(bytes(padding))]
            end += len(blob) + padding
        index[name] = start, len(blob)
    parts.append(to_json(index))
    size = end + len(parts[-1])
    header = bytearray(_HEADER.pack(_MAGIC, FORMAT_VERSION, 0, size, end))
    header[_CHECKSUM] = _checksum(memoryview(header), b"".join(_crcs_across(parts)))
    return [memoryview(header), *parts]


def unpack(data: memoryview) -> Blobs:
    """Checks every byte. The blobs are views of the data, or of a copy if the data is not aligned."""
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise InvalidGraph(
            f"it is {foreign_kind(data)}" if is_placeholder(data) else f"it is damaged, or not an engine. {_WAY_OUT}"
        )
    _, version, _, size, index_start = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise InvalidGraph(
            f"it has the newer format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade ostinato, or compile the model again with this release."
        )
    if size != len(data):
        raise InvalidGraph(f"it is truncated or damaged: it has {len(data)} bytes and should have {size}. {_WAY_OUT}")
    if checksum_of(data) != stated_checksum(data):
        raise InvalidGraph(f"it is damaged or was altered: its checksum does not match. {_WAY_OUT}")
    if address_of(data) % ALIGNMENT:
        data = joined([data])
    with malformed_as_invalid():
        index = json.loads(bytes(data[index_start:]))
        for name, (start, length) in index.items():
            if start % ALIGNMENT or not _HEADER.size <= start <= start + length <= index_start:
                raise ValueError(f"{name!r} is out of place")
        return {name: data[start : start + length] for name, (start, length) in index.items()}


def stated_version(header: memoryview) -> int:
    return _HEADER.unpack_from(header)[1]


def stated_checksum(header: memoryview) -> str:
    return header[_CHECKSUM].hex()


def checksum_of(data: memoryview) -> str:
    return _checksum(data[: _HEADER.size], crcs_of(data[_HEADER.size :])).hex()


def crcs_of(data: memoryview) -> bytes:
    return hash_chunks(data, lambda chunk: _word(zlib.crc32(chunk)))


def joined(parts: Sequence[memoryview]) -> memoryview:
    """A copy in memory, aligned as a mapped file is."""
    size = sum(map(len, parts))
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    aligned = room[start : start + size]
    np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=aligned)
    return aligned.data.toreadonly()


def to_json(value: object) -> memoryview:
    return memoryview(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


@contextmanager
def malformed_as_invalid() -> Iterator[None]:
    """For reading contents whose checksum is right, and which only a faulty writer can have got wrong."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error) as error:
        raise InvalidGraph(f"its contents are malformed ({type(error).__name__}: {error}). {_WAY_OUT}") from None


def _checksum(header: memoryview, crcs: bytes) -> bytes:
    return _word(zlib.crc32(b"".join([header[: _CHECKSUM.start], header[_CHECKSUM.stop :], crcs])))


def _crcs_across(parts: Iterable[memoryview]) -> list[bytes]:
    """The CRC of each chunk of the concatenated parts."""
    chunks: list[list[memoryview]] = []
    room = 0
    for part in parts:
        while part:
            if not room:
                chunks.append([])
                room = CHUNK
            chunks[-1].append(taken := part[:room])
            part, room = part[room:], room - len(taken)
    return parallel_map(lambda pieces: _word(reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0)), chunks)


def _word(crc: int) -> bytes:
    return crc.to_bytes(4, "little")


def _equal(a: memoryview, b: memoryview) -> bool:
    return all(bytes(a[start : start + CHUNK]) == bytes(b[start : start + CHUNK]) for start in range(0, len(a), CHUNK))
