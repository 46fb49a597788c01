"""The page of `export-web --serve`, in Chromium."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack

import numpy as np
import pytest

from ostinato._plan.schema import FORMAT_VERSION
from ostinato._web.serving import Preview
from tests.support import build
from tests.web.harness import export, manifest
from tests.web.models import CONTROL, control_feed

LONG = "<img src=x onerror=alert(1)>" + "a_long_name" * 8
ADD = build(f'g (float[N, A] x, float[M, B] "{LONG}") => (float[N, A] y) {{ y = Add(x, "{LONG}") }}')


@pytest.fixture(scope="module")
def add(root):
    return export(root, ADD, "--target", "wasm")


@pytest.fixture
def visit(browser):
    """Serves an export with some examples, and opens its page on a phone."""
    errors = []
    with ExitStack() as stack:

        def opened(folder, *feeds):
            server = stack.enter_context(Preview(folder, manifest(folder), folder / "model.onnx", feeds, 0))
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            page = stack.enter_context(browser.new_page(viewport={"width": 375, "height": 700}, has_touch=True))
            page.on("pageerror", errors.append)
            page.goto(server.url)
            return page

        yield opened
    assert not errors


def status_at_rest(page):
    page.wait_for_selector("progress.idle", state="attached")
    return page.inner_text("#status")


def test_the_command_serves_a_page_that_times_every_shape_on_every_provider(browser, tmp_path):
    (tmp_path / "<b>.onnx").write_bytes(build("g (float[N, 20] x) => (float[N, 20] y) { y = Neg(x) }"))
    command = [sys.executable, "-m", "ostinato", "export-web", "<b>.onnx", "-o.", "--serve"]
    command += ["--shape=x=3,20", "--shape=x=5,20"]
    options = {"cwd": tmp_path, "env": os.environ | {"BROWSER": "true"}, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server, browser.new_page() as page:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[1]
            page.goto(url)
            assert (status_at_rest(page), page.inner_text("h1")) == ("Done", "<b>.onnx")
            assert page.evaluate("crossOriginIsolated")
            assert page.locator("h3").all_inner_texts() == ["x [3, 20]", "x [5, 20]"]
            assert page.locator(".provider").all_inner_texts() == ["wasm", "webgpu"] * 2
            assert all(re.fullmatch(r"[\d.,]+ ms", each) for each in page.locator(".headline").all_inner_texts())
            assert page.locator("dt").all_inner_texts() == [f"y: float32 [{rows}, 20]" for rows in (3, 3, 5, 5)]
            page.select_option("#examples", index=1)
            assert page.get_by_label("Shape").input_value() == "5, 20"
            assert json.load(urllib.request.urlopen(f"{url}model.json"))["format"] == FORMAT_VERSION
            for path, host, status in [("%3Cb%3E.onnx", "localhost", 404), ("model.json", "other.invalid", 403)]:
                with pytest.raises(urllib.error.HTTPError, match=str(status)):
                    urllib.request.urlopen(urllib.request.Request(url + path, headers={"Host": host}))
        finally:
            server.terminate()


def test_a_failure_is_shown_as_one_and_other_shapes_mend_it(visit, add):
    page = visit(add)
    assert status_at_rest(page) == "Done"
    first, second = page.get_by_label("Shape").all()
    assert first.input_value() == second.input_value() == "1, 128"
    first.fill("1x5")
    first.press("Enter")
    assert status_at_rest(page).startswith("Failed")
    failure = page.inner_text(".card.failed")
    assert f"5 is axis 1 of 'x', and 128 is axis 1 of '{LONG}'" in failure and "Change the shapes" in failure
    second.fill("[1, 5]")
    for field, value in zip(page.get_by_label("Values").all(), ["1.5", "2"]):
        field.fill(value)
    page.tap("#run")
    assert status_at_rest(page) == "Done"
    assert page.locator("dd").first.inner_text() == "3.5, 3.5, 3.5, 3.5, …"
    assert page.evaluate("[document.documentElement.scrollWidth, document.images.length]") == [375, 0]


def test_a_decoder_runs_as_it_opens_and_its_caches_change_together(visit, root):
    text = """g (float[B, S] x, float[1] speed, float[B, "P + S"] mask, float[B, P] a, float[B, P] b, float[B, P] c)
        => (float[B, T] y) {
        past = Sum(a, b, c)  all = Concat<axis = 1>(past, x)  length = Shape<start = 1>(all)  last = Sub(length, one)
        rate = Reciprocal(speed)  step = Cast<to = 7>(rate)  place = Mul(last, step)
        seen = Gather<axis = 1>(mask, place)  y = Mul(all, seen) }"""
    page = visit(export(root, build(text, one=np.array([1])), "--target", "wasm"))
    assert status_at_rest(page) == "Done"
    shapes = page.get_by_label("Shape").all()
    shapes[4].fill("1, 7")
    page.get_by_text("Use this shape for 2 more").tap()
    assert [each.input_value() for each in shapes] == ["1, 128", "1", "1, 256", "1, 7", "1, 7", "1, 7"]
    page.keyboard.press("Enter")
    assert (status_at_rest(page), page.locator("dt").first.inner_text()) == ("Done", "y: float32 [1, 135]")


def test_shapes_and_values_that_cannot_be_fed_are_refused_in_the_form(visit, add):
    page = visit(add)
    status_at_rest(page)
    for label, text, words in [
        ("Values", "many", "one number"),
        ("Shape", "1, -3", "whole numbers"),
        ("Shape", "7", "[N, A]"),
        ("Shape", "99999, 99999", "at most"),
    ]:
        field = page.get_by_label(label).first
        field.fill(text)
        field.press("Enter")
        assert words in field.evaluate("field => field.validationMessage")
    assert page.locator("article").count() == 1


def test_it_asks_for_shapes_that_it_cannot_find(visit, root):
    text = "g (float[N] x) => (float[M, 7001] y) { y = Reshape(x, shape) }"
    page = visit(export(root, build(text, shape=np.array([-1, 7001])), "--target", "wasm"))
    assert re.match("Give the inputs' shapes.*Reshape.*128", status_at_rest(page))
    page.keyboard.press("Control+a")
    page.keyboard.type("7001\n")
    assert status_at_rest(page) == "Done"


def test_an_endless_run_leaves_the_page_free_and_can_be_stopped(visit, root):
    page = visit(export(root, CONTROL, "--target", "wasm"), control_feed([1], turns=2**40))
    page.get_by_text("wasm: first run").wait_for()
    page.get_by_role("button", name="Stop").tap()
    assert status_at_rest(page) == "Stopped"
    page.get_by_label("Values").last.fill("1")
    page.get_by_role("button", name="Run").tap()
    assert status_at_rest(page) == "Done"
    assert page.locator("dd").first.inner_text() == "0, 0, 0, 0"
