"""The files that go with Plans. Each is named after its contents, so no cache can mix two exports."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ostinato._dtypes import Array
from ostinato._plan.plan import Plan, Program
from ostinato._plan.schema import encode_plan
from ostinato._plan.webgpu import bound_piece
from ostinato._storage.bundle import programs
from ostinato._web.format import Json, to_bytes

Write: TypeAlias = Callable[[str, bytes], object]
# A weight's key, an offset into it, and a length in whole words.
Stretch: TypeAlias = tuple[str, int, int]

# Static hosts refuse files of more than 25 MiB.
MOST_FILE_BYTES = 24 << 20
_GOLDEN = 0x9E3779B1
_WORDS_AT_ONCE = 1 << 16


def part_json(plans: Sequence[Plan], kernels: Sequence[Json], files: Sequence[Json]) -> Json:
    """The player takes the first of `kernels` whose features it has."""
    sizes = {key: offset + length for file in files for key, offset, length in file["stretches"]}
    return {"plans": list(map(encode_plan, plans)), "kernels": kernels, "weights": sizes, "weightFiles": files}


def write_kernels(plans: Sequence[Plan], features: Sequence[str], write: Write) -> Json:
    if plans[0].target.device == "wasm":
        from ostinato._codegen.wasm.build import assemble

        suffix, data = "wasm", assemble(programs(plans), "relaxed" in features)
    else:
        suffix, data = "wgsl.json", to_bytes({each.key: _shader_json(each) for each in programs(plans)})
    return {**write_file(f"kernels-{short_hash(data)}.{suffix}", data, write), "features": features}


def write_weights(weights: Mapping[str, Array], write: Write) -> list[Json]:
    return [file | write_file(file["name"], b"".join(pieces), write) for file, pieces in weight_files(weights)]


def weight_files(weights: Mapping[str, Array]) -> Iterator[tuple[Json, list[memoryview]]]:
    """Each one's description, which lacks the checksum, and its contents in pieces."""
    flat = {key: np.ravel(weight).view(np.uint8) for key, weight in weights.items()}
    for stretches in _cut(flat):
        pieces = ((flat[key][start : start + size], size) for key, start, size in stretches)
        padded = [part for piece, size in pieces for part in (piece.data, memoryview(bytes(size - len(piece)))) if part]
        # A key is a hash of its weight.
        name = f"weights-{short_hash(to_bytes(stretches))}.bin"
        yield {"name": name, "bytes": sum(map(len, padded)), "stretches": stretches}, padded


def checksum(data: bytes) -> int:
    """Finds any change to one word, and nearly any other, at one multiplication a word.

    Each word is mixed, and multiplied by an odd number that follows from its place. The sum is modulo 2**32.
    """
    words, total = np.frombuffer(data + bytes(-len(data) % 4), "<u4"), 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        some = words[start : start + _WORDS_AT_ONCE]
        odd = 2 * np.arange(start, start + len(some), dtype=np.uint32) + 1
        total += int(((some ^ some >> 15) * odd).sum(dtype=np.uint32))
    return total * _GOLDEN % 2**32


def _cut(weights: Mapping[str, Array]) -> Iterator[list[Stretch]]:
    file: list[Stretch] = []
    room = MOST_FILE_BYTES
    for key, weight in weights.items():
        # An empty weight takes a word, so that it has a stretch.
        done, size = 0, max(len(weight) + -len(weight) % 4, 4)
        while done < size:
            if not room:
                yield file
                file, room = [], MOST_FILE_BYTES
            file.append((key, done, length := min(size - done, room)))
            done, room = done + length, room - length
    if file:
        yield file


def _shader_json(program: Program) -> Json:
    def bound(name: str) -> Iterable[object]:
        return (name, 0) if name in ("sizes", "fault") else bound_piece(name)

    bindings = [[number, *bound(name)] for name, number in program.options.items()]
    return {"name": program.name, "source": program.source, "bindings": bindings}


def write_file(name: str, data: bytes, write: Write) -> Json:
    write(name, data)
    return {"name": name, "bytes": len(data), "checksum": checksum(data)}


def digest(data: bytes | memoryview) -> str:
    """What a reduced build knows an .onnx file by."""
    return hashlib.sha256(data).hexdigest()[:32]


def short_hash(data: bytes) -> str:
    return digest(data)[:16]
