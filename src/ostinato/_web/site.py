"""The folder that an export writes: a package, with a manifest of what it holds."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from ostinato._errors import Fail, InvalidArgument
from ostinato._plan.schema import FORMAT_VERSION
from ostinato._storage.atomic import write_atomically
from ostinato._web.entry import FOLDER_PREFIX, declarations, entry, modules
from ostinato._web.format import Json

MANIFEST = "manifest.json"
ENTRIES = {"reduced": "ostinato", "full": "ostinato-full"}


class Site:
    """Files gather in a draft, so an export that fails leaves the folder as it was."""

    def __init__(self, folder: Path, draft: Path, replaces: bool) -> None:
        self._folder, self._draft, self._replaces = folder, draft, replaces
        self.sizes: dict[str, int] = {}

    def write(self, name: str, data: bytes) -> None:
        try:
            (self._draft / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._draft / name, [data])
        except OSError as error:
            raise Fail(f"cannot write {self._folder / name}: {error.strerror}.") from None
        self.sizes[name] = len(data)

    def publish(self, name: str, kind: str, holds: Json, assets: Sequence[str], own: Json) -> Json:
        """Adds the player, which fetches `assets`, and moves all into place.

        `holds` goes into the manifest, and `own` has the fields of the player's BUILD that only this kind has.
        """
        stem = ENTRIES[kind]
        folder, held = modules(kind, holds["providers"])
        for module, text in held.items():
            self.write(f"{folder}/{module}", text)
        self.write(f"{stem}.mjs", entry(name, kind, holds["providers"], assets, own))
        self.write(f"{stem}.d.mts", declarations(kind))
        exports = {".": {"types": f"./{stem}.d.mts", "default": f"./{stem}.mjs"}, "./*": "./*"}
        package = {"name": name, "version": "0.0.0", "private": True, "type": "module", "exports": exports}
        if kind == "full":
            # Pyodide names this package, and never loads it. Vite's server would fail to find it.
            package["browser"] = {"ws": False}
        self.write("package.json", _indented(package))
        manifest = {"name": name, "build": kind, "format": FORMAT_VERSION, "entry": f"{stem}.mjs", **holds}
        manifest["files"] = dict(self.sizes)
        self.write(MANIFEST, _indented(manifest))
        self._move()
        return manifest

    def _move(self) -> None:
        earlier = _earlier_files(self._folder)
        for name in self.sizes:
            path = self._folder / name
            if path.is_dir() or (os.path.lexists(path) and name not in earlier and not self._replaces):
                raise Fail(f"{path} exists already, and no export wrote it. Choose another folder, or use --force.")
        for name in self.sizes:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                shutil.copymode(self._folder / name, self._draft / name)
            os.replace(self._draft / name, self._folder / name)
        for name in earlier - self.sizes.keys():
            (self._folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()


@contextmanager
def writing(folder: Path, replaces: bool) -> Iterator[Site]:
    """An earlier export in the folder is replaced. Other files stay, unless they are in the way and it `replaces`."""
    if folder.exists() and not folder.is_dir():
        raise InvalidArgument(f"{folder} is a file. Name a folder for the build.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
    try:
        yield Site(folder, draft, replaces)
    finally:
        shutil.rmtree(draft)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def operator_name(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain else operator


def _earlier_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["build"] in ENTRIES:
            players = (path for path in folder.glob(f"{FOLDER_PREFIX}*") if not path.is_symlink())
            found = chain(folder.iterdir(), *(player.rglob("*.mjs") for player in players))
            present = {path.relative_to(folder).as_posix() for path in found if not path.is_dir()}
            return {MANIFEST, *manifest["files"]} & present
    return set()


def _indented(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
