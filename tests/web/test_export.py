import numpy as np
import pytest

from ostinato._cli.application import run_application
from ostinato._web.entry import PLAYER
from tests.compiler.test_tied_weights import FEEDS, TIED
from tests.support import assert_close, build, mlp, normal, reference
from tests.web.harness import RUN_EACH, export, in_node, manifest
from tests.web.models import DOUBLES, SUM, TEXT
from tests.web.vite import built_with_vite

SCALE = build("g (float[N, 2000] x) => (float[N, 2000] y) { y = Mul(x, w) }", w=normal(2000) * 0 + 2)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_manifest_lists_what_the_build_holds(tmp_path):
    folder = export(tmp_path, mlp(), "--target", "wasm")
    found = manifest(folder)
    assert (found["name"], found["providers"]) == ("ostinato-model-wasm", ["wasm"])
    assert (found["operators"], found["types"]) == (["MatMul", "Softmax", "Tanh"], ["float32"])
    others = {"manifest.json", "model.onnx"}
    assert found["files"] == {name: (folder / name).stat().st_size for name in files_in(folder) - others}
    assert not any("createComputePipelineAsync" in path.read_text() for path in folder.rglob("*.mjs"))


@pytest.mark.parametrize(
    "model, options, cause",
    [
        (TEXT, [], "StringConcat node 'join'"),
        (SUM, [], "without an example"),
        (DOUBLES, ["--target", "webgpu"], "float64"),
        (DOUBLES, ["--full"], "holds no model"),
        (DOUBLES, ["--full", "--target", "wasm"], "leaves nothing out"),
        (b"not a model", [], "m.onnx"),
    ],
    ids=["host", "probe", "float64", "full with a model", "full with a target", "damaged"],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, capsys, model, options, cause):
    (tmp_path / "m.onnx").write_bytes(model)
    assert run_application(["export-web", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "site"), *options]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "site").exists()


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path, capsys):
    folder = export(tmp_path, SCALE)
    (folder / "model.onnx").write_bytes(DOUBLES)
    again = ["export-web", str(folder / "model.onnx"), "-o", str(folder), "--target", "wasm"]
    assert run_application(again) == 0
    assert files_in(folder) == {*manifest(folder)["files"], "manifest.json", "model.onnx"}
    assert len(list(folder.glob("player-*"))) == 1
    (folder / "manifest.json").write_text('{"name": "my application"}')
    assert run_application(again) == 1
    assert "no export wrote it" in capsys.readouterr().err
    assert manifest(folder) == {"name": "my application"}
    assert run_application([*again, "--force"]) == 0


def test_the_full_build_names_the_tool_that_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_application(["export-web", "--full", "-o", str(tmp_path / "site")]) == 1
    assert "npm is not on PATH" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["wasm", "webgpu"])
def test_the_modules_are_served_as_they_are_and_the_entry_names_each(tmp_path, target):
    folder = export(tmp_path, SCALE, "--target", target)
    (player,) = folder.glob("player-*")
    for name in files_in(player):
        assert (player / name).read_bytes() == (PLAYER / name).read_bytes()
        assert name.endswith("worker.mjs") or f'"./{player.name}/{name}"' in (folder / "ostinato.mjs").read_text()
    assert in_node(folder, "return typeof InferenceSession.create;") == "function"


def test_vite_can_bundle_a_build(browser, origin, root):
    main = """import { InferenceSession, Tensor, modelUrl } from "ostinato-model-webgpu-wasm";
        const session = await InferenceSession.create(modelUrl);
        const x = new Tensor(new Float32Array(2000).fill(21), [1, 2000]);
        document.title = (await session.run({ x })).y.data[7];"""
    assert built_with_vite(browser, origin, root, export(root, SCALE), main) == "42"


@pytest.mark.parametrize("name", ["float16", "bytes", "4 bits, rounding"])
def test_a_tied_table_is_downloaded_once(root, name):
    model, nbytes, tolerance = TIED[name]
    folder = export(root, model, "--target", "wasm")
    assert sum(file.stat().st_size for file in folder.glob("weights-*")) < 1.1 * nbytes
    got = in_node(folder, RUN_EACH, provider="wasm", feeds=FEEDS, model=None)
    assert_close(got, [reference(model).run(None, feed) for feed in FEEDS], tolerance)


@pytest.mark.parametrize(("side", "grows"), [("H, W", False), ("14, 14", False), ("28, 28", True)])
def test_wide_filters_grow_only_for_a_large_image(root, side, grows):
    filters = normal(160, 160, 3, 3)
    model = build(f"g (float[N, 160, {side}] x) => (float[N, 160, A, B] y) {{ y = Conv(x, w) }}", w=filters)
    downloaded = sum(file.stat().st_size for file in export(root, model, "--target", "wasm").glob("weights-*"))
    assert (downloaded > 1.1 * filters.nbytes) == grows


@pytest.mark.parametrize(
    ("dtype", "columns", "body"),
    [
        (np.uint8, (), "w = DequantizeLinear(codes, scale, zero)"),
        (np.int8, (300,), "w = DequantizeLinear(codes, scale, zero)"),
        (np.uint8, (300,), "t = DequantizeLinear<axis = 0>(rows, scale, zero)  w = Transpose(t)"),
        (np.int8, (), "t = Transpose(rows)  w = DequantizeLinear(t, scale)"),
    ],
)
def test_weights_that_are_dequantised_are_downloaded_as_bytes(root, tab, dtype, columns, body):
    codes = np.random.default_rng(0).integers(0, 256, (384, 300), np.uint8).view(dtype)
    weights = {"codes": codes, "rows": codes.T, "scale": normal(*columns), "zero": codes[0] if columns else codes[0, 0]}
    text = f"g (float[B, N, 384] x) => (float[B, N, 300] y) {{ {body}  y = MatMul(x, w) }}"
    model = build(text, **{name: each for name, each in weights.items() if name in body})
    folder, feeds = export(root, model), [{"x": normal(1, 1, 384)}, {"x": normal(2, 9, 384)}]
    assert sum(file.stat().st_size for file in folder.glob("weights-*")) < 2 * 1.2 * codes.nbytes
    zero, scale = (weights[name].astype(np.float32) * (name in body) for name in ("zero", "scale"))
    for provider in ("wasm", "webgpu"):
        got = tab.run(folder, RUN_EACH, provider=provider, feeds=feeds, model=None)
        assert_close(got, [[feed["x"] @ ((codes - zero) * scale)] for feed in feeds], 1e-5)


def test_weights_may_be_dequantised_by_an_input(root):
    body = "w = DequantizeLinear(codes, scale)  y = MatMul(x, w)"
    codes = np.arange(160, dtype=np.uint8).reshape(32, 5)
    model = build(f"g (float[N, 32] x, float scale) => (float[N, 5] y) {{ {body} }}", codes=codes)
    feed = {"x": normal(3, 32), "scale": normal()}
    got = in_node(export(root, model, "--target", "wasm"), RUN_EACH, provider="wasm", feeds=[feed], model=None)
    assert_close(got, [[feed["x"] @ (codes * feed["scale"])]])
