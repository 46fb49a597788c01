"""One HTML page that needs no other file. Names reach it only as JSON, which its script shows as text."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import asdict
from importlib import resources
from string import Template

from ostinato._profiler.viewer.peaks import Roof
from ostinato._profiler.viewer.profile import Profile
from ostinato._profiler.viewer.summary import Frame

_SCRIPTS = ("shared.js", "details.js", "keys.js", "flame.js", "roofline.js", "table.js", "main.js")


def render_page(title: str, profile: Profile, root: Frame, roof: Roof | None) -> str:
    devices = [
        str(properties.get("name") or f"{kind} {number}")
        for kind, group in profile.devices.items()
        for number, properties in group.items()
    ]
    data = {"title": title, "devices": list(dict.fromkeys(devices)), "root": asdict(root)}
    script = "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Inside a script element, only `<` can begin something that is not text.
        data=json.dumps(data | {"roof": roof and asdict(roof)}).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
