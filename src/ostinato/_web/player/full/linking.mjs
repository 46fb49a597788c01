// What a snapshot of Python's memory refers to but does not hold. This leans on the internals of one Pyodide version.

/** @import { Bytes } from "../internal.mjs" */

// Past the functions that Pyodide adds to its table, whose number depends on the engine.
const LIBRARY_TABLE_BASE = 1 << 14;

/**
 * Wraps Pyodide's module factory to link NumPy's shared libraries before Python starts. They then get the same
 * addresses, in memory and in the function table, in the process that takes a snapshot and in each that restores it.
 * @param {(settings: any) => unknown} createModule @param {[string, Bytes][]} libraries Each with its path.
 */
export function linkingFirst(createModule, libraries) {
  const link = (/** @type {any} */ module) => {
    if (module.INITIAL_MEMORY) prepareToRestore(module);
    module.wasmTable.grow(LIBRARY_TABLE_BASE - module.wasmTable.length);
    for (const [path, binary] of libraries) {
      const exports = module.loadWebAssemblyModule(binary, {}, path, {});
      Object.assign(module.newDSO(path, undefined, exports), { global: false });
    }
  };
  return (/** @type {any} */ settings) => createModule({ ...settings, preRun: [...settings.preRun, link] });
}

/** @param {any} module */
function prepareToRestore(module) {
  // Pyodide states the snapshot's size, but its module takes no notice.
  module.growMemory(module.INITIAL_MEMORY);
  const { restoreSnapshot } = module.API;
  // CPython calls C functions through a trampoline that only some engines have, so this engine's pointer must stay.
  module.API.restoreSnapshot = (/** @type {Bytes} */ snapshot) => {
    const place = (module.__PyRuntime + module.HEAP32[module.__PyEM_EMSCRIPTEN_TRAMPOLINE_OFFSET / 4]) / 4;
    const trampoline = module.HEAP32[place];
    const state = restoreSnapshot(snapshot);
    module.HEAP32[place] = trampoline;
    return state;
  };
}
