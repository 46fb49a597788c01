// Runs in Node, in a folder that pyodide.py has filled. Writes each module that the compiler imports, as bytecode.

const [fs, { pathToFileURL }] = await Promise.all(["fs", "url"].map((name) => import(`node:${name}`)));
const { loadPyodide } = await import(pathToFileURL("pyodide.mjs").href);

const pyodide = await loadPyodide();
pyodide.unpackArchive(new Uint8Array(fs.readFileSync("packages.zip")), "zip", { extractDir: "/packages" });
pyodide.runPython(`
import importlib, marshal, sys, zipfile
from importlib.util import MAGIC_NUMBER

sys.path.append("/packages")
for name in open("/packages/modules.txt").read().split():
    importlib.import_module(name)

with zipfile.ZipFile("/bytecode.zip", "w") as archive:
    for module in {getattr(module, "__file__", None): module for module in sys.modules.values()}.values():
        path = getattr(module, "__file__", None) or ""
        if path.endswith(".py") and hasattr(module.__loader__, "get_data"):
            name = path.removeprefix("/packages/").rpartition(".zip/")[2]
            # The compiler keeps its assertions.
            level = 0 if name.startswith("ostinato/") else 2
            code = compile(module.__loader__.get_data(path), name, "exec", dont_inherit=True, optimize=level)
            archive.writestr(name, MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
`);
fs.writeFileSync("bytecode.zip", pyodide.FS.readFile("/bytecode.zip"));
