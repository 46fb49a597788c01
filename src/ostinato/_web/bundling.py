"""Joins the player's modules into one file, so that a page asks for one and gets only what its build uses.

The modules keep to what makes that simple: they import by plain name, export where they declare, and no two declare
the same name at the top level.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from ostinato._ir.term import postorder

PLAYER = Path(__file__).with_name("player")
PROVIDERS = {"webgpu": "openWebGpu", "wasm": "openWasm"}

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+)\.mjs";\n', re.MULTILINE)
_DOCUMENTATION = re.compile(r"^ */\*\*(?:(?!\*/).)*\*/\n|/\*\*(?:(?!\*/).)*\*/ ?", re.MULTILINE | re.DOTALL)


def player(name: str, kind: str, providers: Sequence[str], files: Iterable[str], compiler: object) -> bytes:
    """A build's entry. `kind` is "reduced" or "full", and names the module that opens its models."""
    urls = {json.dumps(file): f"new URL({json.dumps(f'./{file}')}, import.meta.url)" for file in files}
    build = {
        "name": json.dumps(name),
        "compiler": json.dumps(compiler),
        "providers": _object({provider: PROVIDERS[provider] for provider in providers}, "  "),
        "openModel": f"open{kind.title()}",
        "files": _object(urls, "  "),
    }
    ending = [f"export{form} {{ env, InferenceSession, Tensor }};" for form in ("", " default")]
    ending += ['export const modelUrl = BUILD.files["model.json"];'] * (kind == "reduced")
    return "\n".join([joined(["session", kind, *providers]), f"const BUILD = {_object(build)};", *ending, ""]).encode()


def declarations(kind: str) -> bytes:
    own = "\n/** This build's model.json, wherever a bundler has put it. */\nexport declare const modelUrl: URL;\n"
    return (_text("ostinato.d") + own * (kind == "reduced")).encode()


def joined(roots: Sequence[str]) -> str:
    """These modules and all that they import, less their types."""
    order = postorder(roots, lambda module: [each for each in _IMPORT.findall(_text(module)) if each != "build"])
    bodies = (_DOCUMENTATION.sub("", _IMPORT.sub("", _text(module))) for module in order)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^export ", "", "\n".join(bodies)))


@cache
def _text(module: str) -> str:
    return (PLAYER / f"{module}.{'mts' if module.endswith('.d') else 'mjs'}").read_text("utf-8")


def _object(fields: Mapping[str, str], indent: str = "") -> str:
    return "{\n" + "".join(f"{indent}  {name}: {value},\n" for name, value in fields.items()) + indent + "}"
