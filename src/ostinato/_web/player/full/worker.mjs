// The full build's worker: Python, which compiles models and runs host nodes.

import { chunksOf } from "../download.mjs";
import { OstinatoError } from "../errors.mjs";
import { nodeModule } from "../node.mjs";
import { answerRequests } from "../workers.mjs";
import { linkingFirst } from "./linking.mjs";

/** @import { Bytes } from "../internal.mjs" */

/** Pyodide's loader and runtime, and their folder. @type {{loadPyodide: any, createModule: any, indexURL: string}} */
let scripts;
/** @type {any} */
let pyodide;
/** Python's copy of the files of the model that is compiled next. @type {any} */
let contents;

/** @param {string[]} urls The loader's, and the runtime's. */
async function importScripts(urls) {
  const imports = urls.map((url) => import(/* @vite-ignore */ /* webpackIgnore: true */ url));
  const [{ loadPyodide }, { default: createModule }] = await Promise.all(imports);
  const folder = new URL(".", urls[0]);
  const indexURL = globalThis.location ? folder.href : (await nodeModule("url")).fileURLToPath(folder);
  scripts = { loadPyodide, createModule, indexURL };
}

/** @param {{files: Record<string, Bytes>, libraries: [string, string][]}} start A library is a path and a file's name. */
async function startPython({ files, libraries }) {
  // Pyodide gets the files that were checked, wherever they came from, and can ask for no others. In Node it reads them.
  globalThis.fetch = async (url) => {
    const file = files[String(url).replace(/.*\//, "")];
    return new Response(file, { status: file ? 200 : 404, headers: { "Content-Type": "application/wasm" } });
  };
  const packed = files["snapshot.gzip"];
  // A gzip file ends with its unpacked size.
  const snapshot = new Uint8Array(new DataView(packed.buffer).getUint32(packed.length - 4, true));
  const createModule = linkingFirst(
    scripts.createModule,
    libraries.map(([path, name]) => [path, files[name]]),
  );
  // Pyodide reads the snapshot only once it has its module, so the two are made side by side.
  const createPyodideModule = async (/** @type {unknown} */ settings) => {
    const [module] = await Promise.all([createModule(settings), unpack(packed, snapshot)]);
    return module;
  };
  pyodide = await scripts.loadPyodide({ indexURL: scripts.indexURL, createPyodideModule, _loadSnapshot: snapshot });
  pyodide.FS.writeFile("/packages.zip", files["packages.zip"], { canOwn: true });
}

/** @param {Bytes} packed @param {Bytes} destination */
async function unpack(packed, destination) {
  const unpacked = new Response(packed).body?.pipeThrough(new DecompressionStream("gzip"));
  let offset = 0;
  for await (const chunk of chunksOf(new Response(unpacked), "Python's snapshot")) {
    destination.set(chunk, offset);
    offset += chunk.length;
  }
}

/** @param {string} operation @param {object} request */
function askService(operation, request) {
  const [answer, given] = [pyodide.globals.get("answer"), pyodide.toPy(request)];
  try {
    const reply = answer(operation, given);
    const { result, error, message } = reply.toJs({ create_pyproxies: false, dict_converter: Object.fromEntries });
    reply.destroy();
    if (error) throw new OstinatoError(error, message);
    return result;
  } finally {
    given.destroy();
    answer.destroy();
  }
}

/** The files go back at once. @param {Bytes[]} files @param {Transferable[]} transfer */
function load(files, transfer) {
  contents = pyodide.toPy(files);
  transfer.push(...files.map(({ buffer }) => buffer));
  return files;
}

/** @param {string} settings @param {Transferable[]} transfer */
function compile(settings, transfer) {
  try {
    const allocate = (/** @type {number} */ bytes) => new Uint8Array(bytes);
    const result = askService("compile", { contents, settings, allocate });
    for (const [, bytes] of result.files) transfer.push(bytes.buffer);
    return result;
  } finally {
    contents.destroy();
  }
}

/** @type {Record<string, (request: any, transfer: Transferable[]) => unknown>} */
const OPERATIONS = {
  import: importScripts,
  start: startPython,
  load,
  compile,
  call: (request) => askService("call", request),
};

answerRequests(({ operation, request }, transfer) => OPERATIONS[operation](request, transfer));
