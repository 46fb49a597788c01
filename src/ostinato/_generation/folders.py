"""Reads a model's folder. Optimum's settings are translated into onnxruntime-genai's, so the rest knows one form."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ostinato._generation.errors import InvalidArgument, NoSuchFile, Unsupported, as_runtime_errors
from ostinato._onnx.files import Folder

GENAI, TRANSFORMERS = "genai_config.json", "config.json"
TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
DEFAULT_FILES = ("model.onnx", "onnx/model.onnx")
EXPORTING = "Name the .onnx file, or export one with onnxruntime-genai's builder or with Optimum."
SETTINGS_FILES = (
    *(GENAI, TRANSFORMERS, TOKENIZER, TEMPLATE),
    *("chat_template.json", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json"),
)

_SEARCH = "do_sample", "no_repeat_ngram_size", "repetition_penalty", "temperature", "top_k", "top_p"
# For a model whose positions have no table, and so no limit of their own.
_USUAL_CONTEXT = 2048
_MODEL = "bos_token_id", "eos_token_id", "pad_token_id", "vocab_size"


def read_folder(path: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """The folder and its settings. The path may also name an .onnx file that lies in the folder, or one level down."""
    path = Path(path).absolute()
    if not path.exists():
        raise NoSuchFile(f"there is no folder {path}.")
    folders = [path] if path.is_dir() else path.parents[:2]
    folder = next((each for each in folders if (each / GENAI).is_file() or (each / TRANSFORMERS).is_file()), None)
    if folder is None:
        raise NoSuchFile(
            f"{folders[0]} has neither {GENAI} nor {TRANSFORMERS}. Give a folder that onnxruntime-genai's builder or "
            "Optimum has written."
        )
    settings = read_json(folder / GENAI) if (folder / GENAI).is_file() else _translated(folder)
    if path != folder:
        settings = merged(settings, {"model": {"decoder": {"filename": path.relative_to(folder).as_posix()}}})
    return folder, settings


@as_runtime_errors()
def read_template(folder: Path) -> str:
    """Any text is a template, so a link could put any file in a prompt. It must lead where the tokenizer's does."""
    if not (file := folder / TEMPLATE).is_file():
        return ""
    try:
        return str(Folder(folder, folder / TOKENIZER).open(TEMPLATE, "the chat template").data, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{file} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that is missing is empty."""
    return parse_object(path.read_bytes(), str(path)) if path.is_file() else {}


def parse_object(text: str | bytes, subject: str) -> dict[str, Any]:
    if not isinstance(parsed := parse_json(text, subject, _number), dict):
        raise InvalidArgument(f"{subject} must hold a JSON object.")
    return parsed


def parse_json(text: str | bytes, subject: str, parse_float: Callable[[str], float] = float) -> Any:
    try:
        return json.loads(text, parse_float=parse_float)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{subject} is not JSON: {error}.") from None


def merged(settings: Any, changes: Any) -> Any:
    if not (isinstance(settings, dict) and isinstance(changes, dict)):
        return changes
    return settings | {key: merged(settings.get(key), value) for key, value in changes.items()}


def _number(text: str) -> float:
    """JSON has one kind of number, so a setting of 128.0 is 128."""
    return int(number) if (number := float(text)).is_integer() else number


def _translated(folder: Path) -> dict[str, Any]:
    config = read_json(folder / TRANSFORMERS)
    if config.get("is_encoder_decoder"):
        raise Unsupported(f"{folder} holds an encoder and a decoder. ostinato.genai runs decoders of text alone.")
    # Each of these overrides those after it.
    sources = [read_json(folder / "generation_config.json"), config.get("text_config"), config]

    def first(*names: str) -> Any:
        values = (source.get(name) for name in names for source in sources if isinstance(source, dict))
        return next((value for value in values if value is not None), None)

    heads, width = first("num_attention_heads", "n_head"), first("hidden_size", "n_embd")
    decoder = {
        "filename": next((name for name in DEFAULT_FILES if (folder / name).is_file()), DEFAULT_FILES[0]),
        "num_key_value_heads": first("num_key_value_heads") or heads,
        "head_size": first("head_dim") or (width // heads if type(width) is type(heads) is int and heads else None),
        "inputs": {"past_conv_names": "past_conv.%d"},
        "outputs": {"present_conv_names": "present_conv.%d"},
    }
    context = first("max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or _USUAL_CONTEXT
    model = {"type": first("model_type"), "context_length": context, "decoder": decoder}
    return {"model": model | {name: first(name) for name in _MODEL}, "search": {name: first(name) for name in _SEARCH}}
