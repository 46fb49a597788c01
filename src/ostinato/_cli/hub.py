"""Finds the model that a command is given: a path, or a file on the Hugging Face Hub."""

from __future__ import annotations

import glob
import posixpath
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ostinato._errors import Fail, InvalidArgument, NoSuchFile

# As for the Hub's client, any other revision has its slashes written as %2F.
_REVISION = r"refs/pr/\d+|refs/convert/[^/]+|[^/]+"
_ADDRESS = re.compile(rf"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>{_REVISION}))?/(?P<file>.+)")


def locate(model: str) -> Path:
    """A local path. A model on the Hub is downloaded first, with the files that it refers to."""
    if not model.startswith("hf://"):
        return Path(model)
    address = _ADDRESS.fullmatch(model)
    if not address:
        raise InvalidArgument(f"{model} names no file. Write hf://owner/repository/path/model.onnx.")
    repository, file = address["repository"], posixpath.normpath(address["file"])
    path = _download(repository, file, unquote(address["revision"] or "") or None)
    # The cache names a snapshot's folder after its commit, and the other files must come from the same one.
    commit = path.parents[file.count("/")].name
    _download_companions(path, repository, posixpath.dirname(file), commit)
    return path


def locate_folder(model: str) -> Path:
    """As `locate`, for a language model: a folder, or an .onnx file in one. Of a folder's models, one is downloaded."""
    if not model.startswith("hf://"):
        return Path(model)
    from ostinato._generation.config import Config
    from ostinato._generation.folders import DEFAULT_FILES, EXPORTING, GENAI, SETTINGS_FILES

    if not (address := _ADDRESS.fullmatch(model.rstrip("/") + "/.")):
        raise InvalidArgument(f"{model} names no repository. Write hf://owner/repository, or a path in one.")
    repository, within = address["repository"], PurePosixPath(address["file"])
    folders = within.parents[:2] if within.suffix == ".onnx" else [within]
    patterns = [glob.escape(str(folder / name)) for folder in folders for name in SETTINGS_FILES]
    revision = unquote(address["revision"] or "") or None
    snapshot = _fetch("snapshot_download", repository, "the settings", allow_patterns=patterns, revision=revision)
    if within.suffix == ".onnx":
        files = [within]
    elif (snapshot / within / GENAI).exists():
        files = [within / Config(snapshot / within)._filename()]
    else:
        files = [within / name for name in DEFAULT_FILES]
    for file in files:
        try:
            return locate(f"hf://{repository}@{snapshot.name}/{file}")
        except NoSuchFile as error:
            failure = error
    raise NoSuchFile(f"{str(failure).rstrip('.')}. {EXPORTING}")


def _download_companions(path: Path, repository: str, within: str, commit: str) -> None:
    from ostinato._onnx.files import Folder, open_file
    from ostinato._onnx.reader import parse_model

    folder = Folder(path.parent, path)

    def companion(location: str) -> memoryview:
        # The folder refuses a location that leaves it before it looks for the file.
        try:
            return folder.open(location).data
        except NoSuchFile:
            _download(repository, posixpath.normpath(posixpath.join(within, location)), commit)
            return folder.open(location).data

    for node in parse_model(open_file(path, "the model").data, str(path), companion).graph.nodes:
        if node.operator == "EPContext" and node.attributes.get("embed_mode") == 0:
            companion(str(node.attributes.get("ep_cache_context", "")))


def _download(repository: str, file: str, revision: str | None) -> Path:
    return _fetch("hf_hub_download", repository, file, file, revision=revision)


def _fetch(function: str, repository: str, subject: str, *arguments: str, **keywords: object) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise Fail("an hf:// address needs the `hub` extra. Run `pip install huggingface_hub`.") from None
    try:
        return Path(getattr(huggingface_hub, function)(repository, *arguments, **keywords))
    except Exception as error:
        # The client raises its own classes, its HTTP library's and Python's, and which ones changes with its version.
        raise NoSuchFile(f"cannot download {subject} from {repository}: {' '.join(str(error).split())}") from None
