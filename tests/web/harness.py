"""Exports builds, and runs scripts against them in a page or in Node."""

import base64
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ostinato._cli.application import run_application

_SCRIPT = """async ([harness, entry, given]) => {
  const { decode, encode, failure } = await import(harness);
  const { InferenceSession, Tensor, env, modelUrl } = await import(entry);
  const open = (provider, options, model = modelUrl) =>
    InferenceSession.create(model, { executionProviders: [provider], ...options });
  const { NAMES } = decode(JSON.parse(given), Tensor);
  return JSON.stringify(await encode(await (async () => { BODY })()));
}"""
RUN_EACH = """const session = await open(provider, {}, model ?? modelUrl), results = [];
    for (const feed of feeds) results.push(Object.values(await session.run(feed)));
    await session.release();
    return results;"""


def export(root, model, *options):
    """The folder of a new reduced build."""
    folder = Path(tempfile.mkdtemp(dir=root))
    (folder / "model.onnx").write_bytes(model)
    assert run_application(["export-web", str(folder / "model.onnx"), "-o", str(folder), *options]) == 0
    return folder


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


class Tab:
    def __init__(self, page, origin):
        self.page, self.origin = page, origin
        self.warnings, self.requests, self.errors = [], [], []
        page.on("console", lambda message: message.type == "warning" and self.warnings.append(message.text))
        page.on("request", lambda request: self.requests.append(request.url.rpartition("/")[2]))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.goto(origin)

    def run(self, folder, body, **given):
        """The result of a function's body, in which arrays are Tensors."""
        entry = f"{self.origin}{folder.name}/{manifest(folder)['entry']}"
        arguments = [f"{self.origin}harness.mjs", entry, json.dumps(given, default=_encoded)]
        return json.loads(self.page.evaluate(_script(body, given), arguments), object_hook=_decoded)


def in_node(folder, body, **given):
    harness, entry = Path(__file__).with_name("harness.mjs"), folder / manifest(folder)["entry"]
    arguments = json.dumps([harness.as_uri(), entry.as_uri(), json.dumps(given, default=_encoded)])
    return json.loads(node(f"console.log(await ({_script(body, given)})({arguments}))", folder), object_hook=_decoded)


def node(source, folder=None):
    command = ["node", "--input-type=module"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, cwd=folder, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _script(body, given):
    return _SCRIPT.replace("NAMES", ", ".join(given)).replace("BODY", body)


def _encoded(array):
    if array.dtype == object:
        return {"tensor": "string", "dims": array.shape, "data": array.ravel().tolist()}
    return {"tensor": array.dtype.name, "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decoded(value):
    if "map" in value:
        return dict(value["map"])
    if "tensor" not in value:
        return value
    if value["tensor"] == "string":
        return np.array(value["data"], object).reshape(value["dims"])
    return np.frombuffer(base64.b64decode(value["data"]), value["tensor"]).reshape(value["dims"])
