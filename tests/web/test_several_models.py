"""A reduced build of several models, which knows their .onnx files by their digests."""

import numpy as np
import onnx
import pytest

from ostinato._cli.application import run_application
from tests.support import assert_close, mlp, normal, reference, rows
from tests.web.harness import in_node, manifest
from tests.web.models import SUM

RUN = "return Object.values(await (await open('wasm', options, model)).run(feed));"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Models 0 and 1 differ only in their external data, which is also all that 2 differs in."""
    folder = tmp_path_factory.mktemp("several")
    for seed in range(3):
        (folder / str(seed)).mkdir()
        model = onnx.load_from_string(mlp(seed))
        onnx.save(model, folder / f"{seed}/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (folder / "sum.onnx").write_bytes(SUM)
    np.savez(folder / "feed.npz", x=normal(2, 3), axes=np.array([1]))
    models = [str(folder / name) for name in ("0/m.onnx", "1/m.onnx", "sum.onnx", "sum.onnx")]
    options = ["-o", str(folder), "--target", "wasm", "--inputs", str(folder / "feed.npz")]
    assert run_application(["export-web", *models, *options]) == 0
    return folder


def with_data(seed):
    return {"externalData": [{"path": "./m.data", "data": f"{seed}/m.data"}]}


def test_each_is_listed_once_and_has_a_url(folder):
    files = ["model.json", "model-2.json", "model-3.json"]
    assert [each["file"] for each in manifest(folder)["models"]] == files
    urls = in_node(folder, "return (await import(entry)).modelUrls.map(String);")
    assert urls == [(folder / file).as_uri() for file in files]


@pytest.mark.parametrize("seed", [0, 1])
def test_external_data_tells_models_apart(folder, seed):
    got = in_node(folder, RUN, options=with_data(seed), model="0/m.onnx", feed=rows(2))
    assert_close(got, reference(mlp(seed)).run(None, rows(2)))


def test_an_example_goes_to_the_model_that_it_fits(folder):
    feed = {"x": normal(4, 5), "axes": np.array([1])}
    assert_close(in_node(folder, RUN, options={}, model="sum.onnx", feed=feed), reference(SUM).run(None, feed))


def test_a_compiled_model_can_be_served_in_place_of_its_onnx_file(folder):
    script = "const options = {}, model = (await import('node:fs')).readFileSync('model-2.json');" + RUN
    assert_close(in_node(folder, script, feed=rows(1)), reference(mlp(1)).run(None, rows(1)))


def test_any_other_file_is_refused(folder):
    (folder / "changed.onnx").write_bytes(SUM.replace(b"keepdims", b"keepdimz"))
    script = "return Promise.all(cases.map(([options, model]) => failure(open('wasm', options, model))));"
    errors = in_node(folder, script, cases=[[{}, "changed.onnx"], [with_data(2), "0/m.onnx"], [{}, "0/m.onnx"]])
    for error, cause in zip(errors, ["not one of this build's", "other external data", "fits 2 of"], strict=True):
        assert error.startswith("InvalidArgument") and cause in error


@pytest.mark.parametrize("option, cause", [("--shape=z=1", "z=1 fits none"), ("--transformers-js", "npm install")])
def test_an_export_names_what_it_cannot_use(folder, tmp_path, monkeypatch, capsys, option, cause):
    monkeypatch.chdir(tmp_path)
    assert run_application(["export-web", str(folder / "0/m.onnx"), str(folder / "1/m.onnx"), option]) == 1
    assert cause in " ".join(capsys.readouterr().err.split())
