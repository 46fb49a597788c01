import json
import sys

import pytest

import ostinato.genai as og
from ostinato._generation import templates
from tests.generation.models import END, PAD, WORDS, write

HELLO = json.dumps([{"role": "user", "content": "hé"}])


@pytest.fixture
def tokenizer(tmp_path):
    return og.Tokenizer(write(tmp_path))


def test_special_tokens_are_neither_added_nor_shown_unless_asked(tokenizer):
    tokens = tokenizer.encode("a</s>")
    assert (tokens.dtype, tokens.tolist(), tokenizer.decode(tokens)) == ("int32", [WORDS.index("a"), END], "a")
    tokenizer.update_options(add_special_tokens="true", skip_special_tokens="false")
    assert tokenizer.decode(tokenizer.encode("a</s>")) == "<s>a</s>"
    assert (tokenizer.bos_token_id, tokenizer.to_token_id("</s>"), tokenizer.to_token_id("ab")) == (4, END, -1)


def test_bytes_that_were_no_text_are_refused(tokenizer):
    with pytest.raises(RuntimeError, match="not valid Unicode after 'a'"):
        tokenizer.encode(b"a\xff".decode(errors="surrogateescape"))


def test_a_batch_is_padded_at_the_end(tokenizer):
    batch = tokenizer.encode_batch(["a", "a b"])
    assert batch.shape() == [2, 3] and batch.as_numpy()[0, 1:].tolist() == [PAD, PAD]
    assert tokenizer.decode_batch(batch) == ["a", "a b"]


def test_a_stream_holds_back_half_a_character(tokenizer):
    stream = tokenizer.create_stream()
    assert [stream.decode(token) for token in tokenizer.encode("hé</s> a")] == ["h", "", "é", "", " ", "a"]
    assert [stream.decode(token) for token in (-1, len(WORDS), *tokenizer.encode(b"b"))] == ["", "", "b"]


def test_a_stream_goes_on_after_a_stray_byte(tmp_path):
    from tokenizers import Tokenizer, decoders, models

    pieces = Tokenizer(models.BPE({"<0x0A>": 0, "<0xA9>": 1, "_a": 2}, [], byte_fallback=True))
    steps = decoders.Replace("_", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    pieces.decoder = decoders.Sequence(list(steps))
    pieces.save(str(write(tmp_path) / "tokenizer.json"))
    stream = og.Tokenizer(tmp_path).create_stream()
    assert [stream.decode(token) for token in (2, 0, 1, 2, 2)] == ["a", "\n", "", "\ufffd a", " a"]


def test_templates_come_from_the_folder_or_the_caller(tokenizer, tmp_path):
    assert tokenizer.apply_chat_template(HELLO) == "<u>hé</s><a>"
    assert tokenizer.apply_chat_template(HELLO, add_generation_prompt=False) == "<u>hé</s>"
    (tmp_path / "chat_template.jinja").write_text("  {% generation %}\n{{ eos_token }}{% endgeneration %}")
    assert tokenizer.apply_chat_template(HELLO) == "</s>"
    tools = '[{"z": "<é>", "a": 1}]'
    assert tokenizer.apply_chat_template(HELLO, template_str="{{ tools | tojson }}", tools=tools) == tools


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ lipsum.__globals__.os }}", "unsafe"),
        ("{{ 'a' * 10**7 }}", "far more than it was given"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message, tokenizer):
    with pytest.raises(RuntimeError, match=f"the chat template failed: .*{message}"):
        tokenizer.apply_chat_template(HELLO, template_str=template)


@pytest.mark.parametrize(
    "template",
    ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "{{ 9 ** (9**9) > 1 }}"],
)
def test_a_template_that_would_hang_is_ended(template, tokenizer, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"no text within 0\.2 seconds"):
        patch.setattr(templates, "_MOST_SECONDS", 0.2)
        patch.setattr(templates, "_idle", [])
        tokenizer.apply_chat_template(HELLO, template_str=template)
    assert tokenizer.apply_chat_template(HELLO) == "<u>hé</s><a>"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_template_cannot_take_all_the_memory(tokenizer):
    with pytest.raises(RuntimeError, match="MemoryError"):
        tokenizer.apply_chat_template(HELLO, template_str="{{ messages[0].role.center(2 * 10**9) | length }}")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_template_may_change_its_own_lists(is_frozen, tokenizer, monkeypatch):
    if is_frozen:
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    template = "{% set roles = [] %}{% set _ = roles.append(messages[0].role) %}{{ roles }}"
    assert tokenizer.apply_chat_template(HELLO, template_str=template) == "['user']"


def test_a_template_may_be_a_link_only_to_where_the_tokenizer_lies(tmp_path):
    folder, blobs = write(tmp_path / "snapshot"), tmp_path / "blobs"
    blobs.mkdir()
    (blobs / "template").write_text("linked")
    (folder / "chat_template.jinja").symlink_to(blobs / "template")
    with pytest.raises(RuntimeError, match="leaves the model's folder"):
        og.Tokenizer(folder).apply_chat_template(HELLO)
    (folder / "tokenizer.json").symlink_to((folder / "tokenizer.json").rename(blobs / "tokenizer"))
    assert og.Tokenizer(folder).apply_chat_template(HELLO) == "linked"


def test_files_may_be_saved_as_windows_saves_them(tmp_path):
    (write(tmp_path) / "chat_template.jinja").write_text("{{ eos_token }}\n{{ messages[0].content }}\n", "utf-8")
    for file in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert og.Tokenizer(tmp_path).apply_chat_template(HELLO) == "</s>\nhé"
    (tmp_path / "chat_template.jinja").write_text("text", "utf-16")
    with pytest.raises(RuntimeError, match=r"chat_template\.jinja is not UTF-8"):
        og.Tokenizer(tmp_path).apply_chat_template(HELLO)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    (write(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(RuntimeError, match="no chat template"):
        og.Tokenizer(tmp_path).apply_chat_template(HELLO)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(RuntimeError, match=r"tokenizer\.json cannot be read"):
        og.Tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(RuntimeError, match="`genai` extra"):
        og.Tokenizer(tmp_path)
