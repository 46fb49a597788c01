"""Fetches Pyodide and NumPy, and packs them with the compiler so that they start quickly."""

from __future__ import annotations

import gzip
import importlib.util
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ostinato._errors import Fail
from ostinato._runtime.compiled.progress import report
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.fingerprints import toolchain

PYODIDE, NUMPY = "314.0.8", "2.6.0rc1"
_WHEEL_TAGS = "--python-version", "3.14", "--platform", "pyemscripten_2026_0_wasm32"

RUNTIME = "pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm"
STANDARD_LIBRARY, PACKAGES, LOCK = "python_stdlib.zip", "packages.zip", "pyodide-lock.json"
# A host would unpack a file that is named .gz.
SNAPSHOT = "snapshot.gzip"
# The path at which Python finds each of NumPy's shared libraries, and the file that it is served as.
LIBRARIES = [
    (f"/packages/numpy/{name}.cpython-314-wasm32-emscripten.so", f"numpy-{name.rpartition('/_')[2]}.wasm")
    for name in ("_core/_multiarray_umath", "linalg/_umath_linalg")
]
# The snapshot has these imported. NumPy and zipimport would import the last four at their first use.
_MODULES = (
    *("ostinato._web.service", "ostinato._codegen.wasm.build", "ostinato._codegen.wgsl", "ostinato._onnx.reader"),
    *("numpy.ma", "numpy.rec", "numpy.strings", "encodings.cp437"),
)

_PACKAGE = Path(__file__).parents[1]
# A snapshot depends on these, besides the Python source.
_SCRIPTS = "precompile.mjs", "snapshot.mjs", "player/full/linking.mjs"
_OURS = re.compile(
    r"_[a-z]+\.py|_(compiler|ir|onnx|plan|storage|symbolic)/.*|_codegen/(?!llvm/|triton/).*"
    r"|_runtime/(__init__\.py|host/.*|compiled/progress\.py)"
    r"|_web/(__init__|format|parts|service)\.py"
)
_UNUSED_IN_NUMPY = re.compile(
    r"numpy/(f2py|fft|polynomial|random|testing|_pyinstaller|_core/include|_core/lib)/|/tests/|_tests\.|\.(pyi|pxd)$|/$"
)
_UNUSED_IN_LIBRARY = re.compile(
    r"(_pyrepl|dbm|email|html|http|multiprocessing|pydoc_data|sqlite3|unittest|wsgiref|xml|xmlrpc)/"
    r"|(_pydecimal|argparse|doctest|imaplib|mailbox|optparse|pdb|pickletools|pydoc|smtplib|tarfile)\.py"
)
_Files = dict[str, bytes]


def fingerprint() -> str:
    scripts = [(_PACKAGE / "_web" / name).read_text("utf-8") for name in _SCRIPTS]
    return key_of(PYODIDE, NUMPY, toolchain("wasm"), scripts)


def python_files(cache: Cache) -> _Files:
    """Those of `RUNTIME`, the standard library, the packages, the snapshot and a lock file that lists nothing."""
    fetched = _remembered(cache, key_of("pyodide", PYODIDE, NUMPY), _fetch)
    packed = _remembered(cache, key_of("pyodide packages", fingerprint()), lambda: _pack(fetched))
    lock = {"info": json.loads(fetched[LOCK])["info"], "packages": {}}
    # The source map stays behind.
    runtime = {name: fetched[name].removesuffix(b"//# sourceMappingURL=pyodide.mjs.map\n") for name in RUNTIME}
    return {**runtime, **packed, LOCK: json.dumps(lock).encode()}


def _remembered(cache: Cache, key: str, make: Callable[[], _Files]) -> _Files:
    blobs = cache.get(key) or cache.put(key, {name: memoryview(data) for name, data in make().items()})
    return {name: bytes(blob) for name, blob in blobs.items() if name != "key"}


def _fetch() -> _Files:
    pip = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else ["pip"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report(stage := "Fetching Pyodide and NumPy", 0, 2)
        _run(f"fetch Pyodide {PYODIDE}", ["npm", "pack", "--ignore-scripts", f"pyodide@{PYODIDE}"], folder)
        report(stage, 1, 2)
        download = ["download", "--no-deps", "--only-binary=:all:", *_WHEEL_TAGS, f"numpy=={NUMPY}"]
        _run(f"fetch NumPy {NUMPY} for Pyodide", [*pip, *download], folder)
        report(stage, 2, 2)
        files = {"numpy.whl": next(folder.glob("*.whl")).read_bytes()}
        with tarfile.open(next(folder.glob("*.tgz"))) as archive:
            for wanted in (*RUNTIME, STANDARD_LIBRARY, LOCK):
                member = archive.extractfile(f"package/{wanted}")
                assert member
                files[wanted] = member.read()
        return files


def _pack(fetched: Mapping[str, bytes]) -> _Files:
    """Starting Python and importing the compiler would take seconds of each visit, so they are done once, in Node.

    The snapshot is taken from bytecode, since compiling source would leave it full of garbage to download.
    """
    report(stage := "Precompiling Python", 0, 2)
    library = _unzipped(fetched[STANDARD_LIBRARY])
    numpy = {name: data for name, data in _unzipped(fetched["numpy.whl"]).items() if not _UNUSED_IN_NUMPY.search(name)}
    packages = {**numpy, **dict(_compiler_source()), "modules.txt": "\n".join(_MODULES).encode()}
    libraries = {file: numpy[path.removeprefix("/packages/")] for path, file in LIBRARIES}
    (archive,) = _in_node("precompile.mjs", {**fetched, PACKAGES: _zipped(packages)}, "bytecode.zip")
    bytecode = _unzipped(archive)

    def compiled(files: _Files) -> bytes:
        pairs = ((f"{name}c", bytecode[name]) if name in bytecode else (name, data) for name, data in files.items())
        return _zipped(dict(pairs))

    report(stage, 1, 2)
    given = {**fetched, **libraries, STANDARD_LIBRARY: compiled(library), PACKAGES: compiled(packages)}
    given["libraries.json"] = json.dumps(LIBRARIES).encode()
    memory, paths = _in_node("snapshot.mjs", given, "memory", "imported.txt")
    imported = {re.sub(r"^/packages/|^.*\.zip/|(?<=\.py)c$", "", path) for path in paths.decode().split()}

    def not_imported(files: _Files) -> bytes:
        rest = {name: data for name, data in files.items() if name not in imported and not name.endswith(".so")}
        return _zipped(rest, zipfile.ZIP_DEFLATED)

    report(stage, 2, 2)
    library = {name: data for name, data in library.items() if not _UNUSED_IN_LIBRARY.match(name)}
    archives = {STANDARD_LIBRARY: not_imported(library), PACKAGES: not_imported(packages)}
    return {**archives, **libraries, SNAPSHOT: gzip.compress(memory, 6, mtime=0)}


def _in_node(script: str, files: Mapping[str, bytes], *results: str) -> list[bytes]:
    """Runs a script in a folder with these files, and returns some that it writes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, data in files.items():
            (folder / file).write_bytes(data)
        _run("precompile Python", ["node", str(Path(__file__).with_name(script))], folder)
        return [(folder / result).read_bytes() for result in results]


def _compiler_source() -> Iterator[tuple[str, bytes]]:
    # The package's own __init__ would import the runtime.
    yield "ostinato/__init__.py", b""
    for path in sorted(_PACKAGE.rglob("*.py")):
        if _OURS.fullmatch(name := path.relative_to(_PACKAGE).as_posix()):
            yield f"ostinato/{name}", path.read_bytes()


def _run(purpose: str, command: Sequence[str], folder: Path) -> None:
    if not (program := shutil.which(command[0])):
        raise Fail(f"cannot {purpose}: {command[0]} is not on PATH. The full build needs Node.js, npm and pip.")
    done = subprocess.run([program, *command[1:]], cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = " ".join(done.stderr.split())[-600:]
        raise Fail(f"cannot {purpose}: {Path(program).name} failed with status {done.returncode}: {said}")


def _unzipped(data: bytes) -> _Files:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _zipped(files: Mapping[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    """Without dates, so that equal files give equal archives."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()
