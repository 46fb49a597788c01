// Runs in Node, in a folder that pyodide.py has filled. Writes Python's memory as it is with the compiler imported.

import { linkingFirst } from "./player/full/linking.mjs";

const [fs, { pathToFileURL }] = await Promise.all(["fs", "url"].map((name) => import(`node:${name}`)));
const { loadPyodide } = await import(pathToFileURL("pyodide.mjs").href);
const { default: createModule } = await import(pathToFileURL("pyodide.asm.mjs").href);
const read = (/** @type {string} */ name) => new Uint8Array(fs.readFileSync(name));

/** @type {[string, string][]} */
const paths = JSON.parse(fs.readFileSync("libraries.json", "utf8"));
const createPyodideModule = linkingFirst(
  createModule,
  paths.map(([path, name]) => [path, read(name)]),
);
const pyodide = await loadPyodide({ createPyodideModule, _makeSnapshot: true });
pyodide.FS.writeFile("/packages.zip", read("packages.zip"));
pyodide.runPython(`
import gc, importlib, sys, zipfile, zipimport

# Shared libraries cannot be imported from an archive.
zipfile.ZipFile("/packages.zip").extractall("/packages")
sys.path.append("/packages")
for name in open("/packages/modules.txt").read().split():
    importlib.import_module(name)
from ostinato._web.service import answer

# What is not imported yet will come from archives that lack what is.
for name, module in sys.modules.items():
    if name.startswith(("numpy", "ostinato")) and (paths := vars(module).get("__path__")):
        paths[:] = [path.replace("/packages/", "/packages.zip/", 1) for path in paths]
sys.path.remove("/packages")
zipimport._zip_directory_cache.clear()
gc.collect()
gc.freeze()
`);
const files = `"\\n".join(getattr(module, "__file__", None) or "" for module in sys.modules.values())`;
fs.writeFileSync("imported.txt", pyodide.runPython(files));
fs.writeFileSync("memory", pyodide.makeMemorySnapshot());
