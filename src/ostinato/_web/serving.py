"""Serves a build on loopback, with a page that runs a model and shows its timings."""

from __future__ import annotations

import base64
import shutil
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from ostinato._dtypes import DType
from ostinato._errors import Fail, InvalidArgument
from ostinato._onnx.model import Model
from ostinato._storage.cache import Cache
from ostinato._storage.signature import signature_of
from ostinato._storage.source import ModelFiles
from ostinato._types import TensorType
from ostinato._web.entry import PLAYER
from ostinato._web.format import Json, to_bytes
from ostinato._web.sample_shapes import sample_shapes

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html; charset=utf-8", ".json": "application/json", ".mjs": "text/javascript"}
_TYPES |= {".css": "text/css", ".wasm": "application/wasm"}


class Preview(ThreadingHTTPServer):
    """It has the build's own files and the model's, and no others of their folders."""

    def __init__(
        self, folder: Path, manifest: Json, model: Path, feeds: Sequence[Mapping[str, Any]], port: int
    ) -> None:
        self.files: dict[str, Path | bytes] = {f"/{name}": folder / name for name in manifest["files"]}
        self.files |= {f"/{path.name}": path for path in _PAGE.iterdir()}
        self.files["/player/dtypes.mjs"] = PLAYER / "dtypes.mjs"
        source = ModelFiles(model, {}, Cache(None), None)
        demo: Json = {"title": model.name, "model": "./model.json", "externalData": [], **_inputs(source.read(), feeds)}
        if manifest["build"] == "full":
            demo |= self._add_source(model, source)
        self.files["/demo.json"] = to_bytes({**demo, "entry": manifest["entry"], "providers": manifest["providers"]})
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise Fail(f"cannot serve on port {port}: {error.strerror}. Choose another with --port.") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"

    def _add_source(self, model: Path, source: ModelFiles) -> Json:
        external = {f"external-{number}": pair for number, pair in enumerate(source.folder.files.items())}
        self.files |= {"/model.onnx": model, **{f"/{name}": file.path for name, (_, file) in external.items()}}
        listed = [{"path": location, "data": f"./{name}"} for name, (location, _) in external.items()]
        return {"model": "./model.onnx", "externalData": listed}


class _Handler(BaseHTTPRequestHandler):
    server: Preview

    def do_GET(self) -> None:
        # Another site could point a name of its own at this address, and then read the model.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        path = unquote(urlsplit(self.path).path)
        path = "/index.html" if path == "/" else path
        found = self.server.files.get(path)
        if found is None or (isinstance(found, Path) and not found.is_file()):
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _TYPES.get(Path(path).suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(found) if isinstance(found, bytes) else found.stat().st_size))
        # Threads need a page that is cross-origin isolated.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.end_headers()
        try:
            if isinstance(found, bytes):
                self.wfile.write(found)
            else:
                with found.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)
        except ConnectionError:
            self.close_connection = True

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def _inputs(model: Model, feeds: Sequence[Mapping[str, Any]]) -> Json:
    """The fields of `Demo` in page/demo.d.mts that say what to feed."""
    inputs = []
    for each in signature_of(model).inputs:
        if isinstance(each.type, TensorType):
            inputs.append({"name": each.name, "type": each.type.dtype.name, "shape": each.type.shape})
        elif each.type and each.type.kind != "optional":
            raise InvalidArgument(f"input {each.name!r} is not a tensor, so the page of --serve cannot feed it.")
    if feeds:
        examples = [[_tensor_json(name, x) for name, x in feed.items() if x is not None] for feed in feeds]
        return {"inputs": inputs, "examples": examples, "problem": None}
    sample = sample_shapes(model)
    made_up = [{**each, "dims": sample.shapes[each["name"]]} for each in inputs if each["name"] in sample.shapes]
    unranked = (f"the model declares no shape for {each['name']!r}" for each in inputs if each["shape"] is None)
    return {"inputs": inputs, "examples": [made_up], "problem": next(unranked, sample.problem)}


def _tensor_json(name: str, value: object) -> Json:
    if not isinstance(value, np.ndarray):
        raise InvalidArgument(f"input {name!r} is not a tensor, so the page of --serve cannot feed it.")
    dtype = DType.of(value)
    data = value.ravel().tolist() if dtype is DType.string else base64.b64encode(_packed(value, dtype)).decode()
    return {"name": name, "type": dtype.name, "dims": value.shape, "data": data}


def _packed(array: np.ndarray[Any, Any], dtype: DType) -> bytes:
    if dtype not in (DType.int4, DType.uint4):
        return array.tobytes()
    nibbles = np.pad(array.ravel().view(np.uint8) & 15, (0, array.size % 2))
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
