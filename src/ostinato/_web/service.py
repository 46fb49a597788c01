"""What the full build's worker asks of Python. It keeps nothing between requests, so it can be stopped at any time.

A request is Pyodide's copy of a message from player/full/compiler.mjs, and a reply is copied back.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ostinato._compiler.pipeline import analyse, compile_model
from ostinato._dtypes import Array, DType
from ostinato._errors import NoSuchFile, OstinatoError
from ostinato._plan.plan import Example
from ostinato._plan.values import ATTRIBUTES
from ostinato._runtime import host
from ostinato._storage.bundle import weight_keys
from ostinato._storage.signature import signature_of
from ostinato._storage.source import parse
from ostinato._web.format import Json, signature_json, to_bytes, web_target
from ostinato._web.parts import part_json, weight_files, write_kernels


def answer(operation: str, request: Json) -> Json:
    try:
        return {"result": _compile(**request) if operation == "compile" else _call(**request)}
    except OstinatoError as error:
        return {"error": type(error).__name__, "message": str(error)}
    except MemoryError:
        return {"error": "Fail", "message": "the compiler ran out of memory. Export a reduced build of this model."}


def _compile(contents: list[memoryview], settings: str, allocate: Callable[[int], Any]) -> Json:
    """A part, with the weights that the player does not have yet. The player computes their checksums, off the path
    to the first result.

    `contents` are the model and its external data. `allocate` makes a Uint8Array.
    """
    given, (model, *external) = json.loads(settings), contents

    def external_data(location: str) -> memoryview:
        for path, data in zip(given["paths"], external):
            if path == location.removeprefix("./"):
                return data
        raise NoSuchFile(f"the external data file {location!r} was not given. List it in the option externalData.")

    parsed = parse(model, given["name"], external_data, dict(given["dimensions"]))
    provider, architecture, features = given["target"]
    target = web_target(provider, architecture, features)
    weights: dict[str, Array] = {}
    signature = signature_of(parsed)
    if given["example"]:
        plan = compile_model(parsed, target, weights, _example(given["example"]))
    else:
        draft, outputs, _ = analyse(parsed)
        plan, signature = compile_model(parsed, target, weights, draft=draft), replace(signature, outputs=outputs)
    known = set(given["weights"])
    files: dict[str, Any] = {}
    kernels = write_kernels([plan], features, files.__setitem__)
    new = list(weight_files({key: weights[key] for key in weight_keys(plan) if key not in known}))
    files |= {file["name"]: _joined(pieces, allocate(file["bytes"])) for file, pieces in new}
    document = {"signature": signature_json(signature), "part": part_json([plan], [kernels], [file for file, _ in new])}
    return {"document": to_bytes(document).decode(), "files": list(files.items())}


def _joined(pieces: list[memoryview], array: Any) -> Any:
    """Straight into JavaScript's memory, so that Python's need not hold the weights once more."""
    start = 0
    for piece in pieces:
        array.subarray(start, start := start + len(piece)).assign(piece)
    return array


def _example(given: Json) -> Example:
    shapes = {name: None if shape is None else tuple(shape) for name, shape in given["shapes"]}
    return Example(shapes, {name: int(value) for name, value in given["values"]}, refusals=given["refusals"])


def _call(instruction: str, values: list[Any]) -> list[Any]:
    """The shapes in the instruction are rows of a table that stays with the player, which checks them itself."""
    call = json.loads(instruction)
    subject = f"{call['origin']['operator']} node {call['origin']['name']!r}"
    attributes = ATTRIBUTES.decode(call["attributes"], None)
    results = host.call(call["function"], list(map(_received, values)), attributes, subject)
    return [
        _sent(np.asarray(result, DType[operand["dtype"]].numpy) if operand["kind"] == "stored" else result)
        for operand, result in zip(call["results"], results)
    ]


def _received(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_received, value))
    # JavaScript's null is not None here.
    if not isinstance(value, Mapping):
        return None
    if "keys" in value:
        return dict(zip(value["keys"], value["values"]))
    dtype, data = DType[value["dtype"]], value["data"]
    flat = np.array(data, object) if dtype is DType.string else np.frombuffer(data, dtype.numpy)
    return flat.reshape(value["dims"])


def _sent(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return list(map(_sent, value))
    if isinstance(value, Mapping):
        return {"keys": list(value), "values": list(value.values())}
    dtype = DType.of(array := np.asarray(value))
    data = array.ravel().tolist() if dtype is DType.string else array.tobytes()
    return {"dtype": dtype.name, "dims": array.shape, "data": data}
