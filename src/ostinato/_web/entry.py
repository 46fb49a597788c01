"""A build's JavaScript: the player's modules as they are, and an entry that says what the build holds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ostinato._web.format import Json
from ostinato._web.parts import short_hash

PLAYER = Path(__file__).with_name("player")
FOLDER_PREFIX = "player-"
# Each provider has a folder of the player, in which this module and function open a device.
PROVIDERS = {"webgpu": ("webgpu/device.mjs", "openWebGpu"), "wasm": ("wasm/provider.mjs", "openWasm")}

# By the kind of build, the module and the function that open its models.
_OPENERS = {"reduced": ("reduced.mjs", "openReduced"), "full": ("full/source.mjs", "openFull")}
_WORKER = "worker.mjs"
_MODEL_URLS = [
    "export const modelUrls = BUILD.models.map(({ file }) => BUILD.files[file]);",
    "export const [modelUrl] = modelUrls;",
]
_MODEL_URL_TYPES = b"""
/** What each model was compiled to, in the order that they were exported, wherever a bundler has put it. */
export declare const modelUrls: readonly URL[];
/** The first of them: model.json. */
export declare const modelUrl: URL;
"""


def modules(kind: str, providers: Sequence[str]) -> tuple[str, dict[str, bytes]]:
    """Those that a build uses, and a folder for them. It is named after them, so no cache can mix two releases."""
    paths = (path for part in (".", kind, *providers) for path in sorted((PLAYER / part).glob("*.mjs")))
    found = {path.relative_to(PLAYER).as_posix(): path.read_bytes() for path in paths}
    return FOLDER_PREFIX + short_hash(b"".join(name.encode() + text for name, text in found.items())), found


def entry(name: str, kind: str, providers: Sequence[str], files: Iterable[str], own: Json) -> bytes:
    """`kind` is "reduced" or "full", `files` are those that the player fetches, and `own` are more of its fields."""
    folder, held = modules(kind, providers)
    source, opener = _OPENERS[kind]
    names = {"build.mjs": "BUILD", "env.mjs": "env", "session.mjs": "InferenceSession", "tensor.mjs": "Tensor"}
    names |= {source: opener, **dict(PROVIDERS[provider] for provider in providers)}
    urls = {json.dumps(file): f"new URL({json.dumps(f'./{file}')}, import.meta.url)" for file in files}
    build = {
        "name": json.dumps(name),
        **{field: json.dumps(value) for field, value in own.items()},
        "providers": _object({provider: PROVIDERS[provider][1] for provider in providers}, "  "),
        "openModel": opener,
        "files": _object(urls, "  "),
    }
    lines = [
        *(f'import {{ {export} }} from "./{folder}/{module}";' for module, export in names.items()),
        "// Naming the rest here lets a browser fetch them all at once.",
        *(f'import "./{folder}/{module}";' for module in held if module not in names and not module.endswith(_WORKER)),
        f"\nObject.assign(BUILD, {_object(build)});\n",
        *(f"export{form} {{ env, InferenceSession, Tensor }};" for form in ("", " default")),
        *_MODEL_URLS * (kind == "reduced"),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def declarations(kind: str) -> bytes:
    return (PLAYER / "ostinato.d.mts").read_bytes() + _MODEL_URL_TYPES * (kind == "reduced")


def _object(fields: Mapping[str, str], indent: str = "") -> str:
    return "{\n" + "".join(f"{indent}  {name}: {value},\n" for name, value in fields.items()) + indent + "}"
