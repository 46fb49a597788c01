// Talks to the worker that runs Python. Sessions share one, which starts when it is first needed.

import { BUILD } from "../build.mjs";
import { download, request } from "../download.mjs";
import { isNamed, messageOf, OstinatoError } from "../errors.mjs";
import { Mutex } from "../mutex.mjs";
import { nodeWorker, RemoteWorker } from "../workers.mjs";

/** @import { Compiler } from "../build.mjs" */
/** @import { Bytes, Options } from "../internal.mjs" */

// Python's memory never shrinks, so a worker that only compiles is stopped when it has been idle for this long.
export const IDLE_MILLISECONDS = 30_000;

const compilerMutex = new Mutex();
/** @type {RemoteWorker | null} */
let python = null;
/** One that has run a host node will be asked again at every run. */
let isKept = false;
/** @type {any} */
let idleTimer;

/**
 * A model's files are lent to the worker. `takeBack` gets them as soon as Python has its copy.
 * @param {Bytes[]} files @param {object} settings @param {Options["onProgress"]} onProgress
 * @param {(files: Bytes[]) => void} takeBack
 */
export function compileInPython(files, settings, onProgress, takeBack) {
  return withPython(onProgress, async (worker) => {
    onProgress?.({ stage: "compile", loaded: 0, total: 1 });
    const buffers = files.map(({ buffer }) => buffer);
    takeBack(await worker.ask({ operation: "load", request: files }, buffers));
    const result = await worker.ask({ operation: "compile", request: JSON.stringify(settings) });
    onProgress?.({ stage: "compile", loaded: 1, total: 1 });
    return result;
  });
}

/** @param {object} request @param {Options["onProgress"]} onProgress */
export function callInPython(request, onProgress) {
  return withPython(onProgress, (worker) => {
    isKept = true;
    return worker.ask({ operation: "call", request });
  });
}

/** Starts it ahead of need. If that fails, the request that needs it tries again. @param {Options["onProgress"]} onProgress */
export function prestartPython(onProgress) {
  withPython(onProgress, async () => {}).catch(() => {});
}

/** @template T @param {Options["onProgress"]} onProgress @param {(worker: RemoteWorker) => Promise<T>} action */
function withPython(onProgress, action) {
  return compilerMutex.runExclusive(async () => {
    clearTimeout(idleTimer);
    try {
      return await action(python ?? (await start(onProgress)));
    } catch (error) {
      // Python's own refusals have other names.
      if (!isNamed(error, "EPFail")) throw error;
      stop();
      throw new OstinatoError("Fail", `the compiler failed: ${messageOf(error)}.`);
    } finally {
      if (!isKept) idleTimer = setTimeout(stop, IDLE_MILLISECONDS);
      // An idle worker does not keep Node alive.
      idleTimer?.unref?.();
    }
  });
}

/** @param {Options["onProgress"]} onProgress */
async function start(onProgress) {
  const worker = new RemoteWorker(await spawn());
  try {
    const scripts = ["pyodide.mjs", "pyodide.asm.mjs"].map((name) => BUILD.files[name].href);
    const imported = worker.ask({ operation: "import", request: scripts });
    const [files] = await Promise.all([downloadFiles(onProgress), imported]);
    const { libraries } = /** @type {Compiler} */ (BUILD.compiler);
    const transfer = Object.values(files).map(({ buffer }) => buffer);
    await worker.ask({ operation: "start", request: { files, libraries } }, transfer);
  } catch (error) {
    worker.stop();
    throw error;
  }
  python = worker;
  return worker;
}

function stop() {
  python?.stop();
  [python, isKept] = [null, false];
}

function spawn() {
  if (globalThis.Worker) return new Worker(new URL("./worker.mjs", import.meta.url), { type: "module" });
  return nodeWorker("worker.mjs", import.meta.url);
}

/** @param {Options["onProgress"]} onProgress */
async function downloadFiles(onProgress) {
  const { files } = /** @type {Compiler} */ (BUILD.compiler);
  const total = files.reduce((sum, { bytes }) => sum + bytes, 0);
  let loaded = 0;
  const advance = (/** @type {number} */ bytes) => {
    loaded += bytes;
    onProgress?.({ stage: "compiler", loaded, total });
  };
  advance(0);
  const contents = await Promise.all(
    files.map(async (file) => download(await request(BUILD.files[file.name]), file, advance)),
  );
  return Object.fromEntries(files.map(({ name }, place) => [name, contents[place]]));
}
