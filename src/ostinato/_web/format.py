"""What the player is given of Plans and signatures. player/format.d.mts declares the fields that it reads."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from ostinato._ir.instructions import Origin, instructions
from ostinato._plan.plan import APPENDS, COMPACT, HostCall, Plan, Target
from ostinato._plan.schema import encode_signature
from ostinato._plan.signature import Signature

Json: TypeAlias = dict[str, Any]


def to_bytes(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def web_target(provider: str, architecture: str = "", features: Sequence[str] = ()) -> Target:
    """For compiling in a browser. On WebAssembly, an engine's features change only the binary."""
    return Target(provider, architecture, (APPENDS,) if provider == "wasm" else (APPENDS, *features))


def exported_target(provider: str) -> Target:
    return Target(provider, "", (APPENDS, COMPACT))


def host_nodes(plan: Plan) -> list[Origin]:
    return list(dict.fromkeys(each.origin for each in instructions(plan.body) if isinstance(each, HostCall)))


def signature_json(signature: Signature) -> Json:
    """Without the model's descriptions and metadata, which the player does not show and which can be large."""
    encoded = encode_signature(signature)
    return {field: encoded[field] for field in ("inputs", "defaults", "outputs")}
