import io
import shutil
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest

import ostinato.genai as og
from ostinato._cli.hub import locate_folder
from tests.cli.commands import invoke, printed, refusal
from tests.generation.models import CONTEXT, greedy, write

BRIEFLY = "--device", "cpu", "--temperature", 0, "--max-tokens", 6


def answer(folder, style, text):
    tokenizer = og.Tokenizer(folder)
    prompt, stream = tokenizer.encode(text), tokenizer.create_stream()
    return "".join(map(stream.decode, greedy(style, prompt, len(prompt) + 6)[len(prompt) :]))


@pytest.mark.parametrize("style", ["grouped", "masked"])
def test_an_answer_ends_with_its_speed(style, tmp_path):
    status, output, errors = invoke("chat", write(tmp_path, style), "--prompt", "hello", *BRIEFLY)
    assert (status, output) == (0, answer(tmp_path, style, "<u>hello</s><a>") + "\n")
    assert errors.endswith(" tokens a second\n")


def test_only_control_characters_are_spelled_out(tmp_path, monkeypatch):
    text = "a\u00a0b\u3000\U0001f469\u200d\U0001f467\t\n"
    monkeypatch.setattr(og.TokenizerStream, "decode", lambda *_: text + "\x1b[2J\x9b\r\u202e")
    output = printed("chat", write(tmp_path), "--prompt", "hello", *BRIEFLY)
    assert output == (text + r"\x1b[2J\x9b\r\u202e") * 6 + "\n"


def test_a_temperature_has_its_effect_where_the_folder_keeps_one_token(tmp_path):
    (write(tmp_path, "masked") / "generation_config.json").write_text('{"top_k": 1}')
    arguments = "chat", tmp_path, "--prompt", "hello", *BRIEFLY, "--temperature", 5, "--seed"
    assert printed(*arguments, 1) == printed(*arguments, 1) != printed(*arguments, 2)


def test_the_help_lists_the_options():
    assert "max-tokens" in printed("chat", "--help")


def test_a_turn_runs_only_what_is_new(tmp_path, monkeypatch):
    fed, append = [], og.Generator.append_tokens
    monkeypatch.setattr(og.Generator, "append_tokens", lambda self, tokens: append(self, fed.append(tokens) or tokens))
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * 40 + "\n\nwhy\n"))
    first, second = printed("chat", write(tmp_path), "--system", "be", *BRIEFLY).splitlines()
    assert second == answer(tmp_path, "grouped", f"<s>be</s><u>{'a' * 40}</s><a>{first}</s><u>why</s><a>")
    assert len(fed[0]) == 47 and len(fed[1]) <= 13


def test_the_end_of_the_context_is_explained(tmp_path):
    line = refusal("chat", write(tmp_path), "--prompt", "a" * CONTEXT, *BRIEFLY)
    assert f"would have {CONTEXT + 3} tokens, and the model's context holds {CONTEXT}" in line
    status, _, errors = invoke("chat", tmp_path, "--prompt", "a" * (CONTEXT - 5), *BRIEFLY)
    assert status == 0 and f"the answer stops here, since the model's context holds {CONTEXT}" in errors


@pytest.mark.parametrize(
    ("style", "within", "model", "address"),
    [
        ("grouped", "cpu/int4", "model.onnx", "/cpu/int4/"),
        ("masked", "", "onnx/model.onnx", ""),
        ("masked", "", "onnx/small.onnx", "@v1/onnx/small.onnx"),
    ],
)
def test_the_hub_gives_the_settings_and_one_model(style, within, model, address, tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "snapshots/c0ffee"
    (write(remote / within, style) / "onnx").mkdir()
    (remote / within / "model.onnx").rename(remote / within / model)
    (remote / within / "onnx/other.onnx").write_text("large")

    def download(repository, file, revision):
        (local / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / file, local / file)

    def snapshot(repository, allow_patterns, revision):
        for file in (str(path.relative_to(remote)) for path in remote.rglob("*")):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                download(repository, file, revision)
        return local

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download, snapshot_download=snapshot)
    )
    config = og.Config(locate_folder(f"hf://owner/name{address}"))
    assert list(local.rglob("*.onnx")) == [config._architecture().file] == [local / within / model]
    assert og.Tokenizer(config).apply_chat_template("[]") == "<a>"
