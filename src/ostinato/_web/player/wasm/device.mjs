// WebAssembly's device: kernels run at once, on the calling thread and on a pool's workers.

import { messageOf, OstinatoError } from "../errors.mjs";
import { gather } from "../rows.mjs";
import { Heap } from "./heap.mjs";
import { instantiate, withSharedMemory } from "./library.mjs";
import { Pool } from "./pool.mjs";

/** @import { Region } from "./heap.mjs" */
/** @import { Bytes, Device, Launch, Recording } from "../internal.mjs" */
/** @import { Kernel, Library } from "./library.mjs" */
/** @import { Rows } from "../rows.mjs" */

const LOCAL_BYTES = 1 << 20;
const LARGE_BYTES = 8 << 20;
/** A pool keeps its libraries, and so the memory of a session that nobody released. */
const abandoned = new FinalizationRegistry((/** @type {() => void} */ leave) => leave());
let kernelsLoaded = 0;

/** @implements {Device<Region>} */
export class WasmDevice {
  provider = /** @type {const} */ ("wasm");
  isSynchronous = true;
  #heap;
  #pool;
  #locals;
  /** @type {Library[]} */
  #libraries = [];
  /** @type {Map<string, Kernel>} */
  #kernels = new Map();

  /** @param {string[]} features @param {number} threads */
  constructor(features, threads) {
    this.description = { type: "CPU", name: "WebAssembly", architecture: "", features };
    this.#heap = new Heap(threads > 1);
    this.#pool = this.#heap.isShared ? Pool.of(threads) : null;
    this.#locals = Array.from({ length: threads }, () => this.allocate(LOCAL_BYTES).address);
    if (this.#pool) abandoned.register(this, this.#pool.remove.bind(this.#pool, this.#libraries));
  }

  /** @param {Bytes} binary */
  async addKernels(binary) {
    try {
      const module = await WebAssembly.compile(this.#pool ? withSharedMemory(binary) : binary);
      const library = { module, memory: this.#heap.memory, locals: this.#locals, first: kernelsLoaded };
      kernelsLoaded += WebAssembly.Module.exports(module).length;
      for (const kernel of await instantiate(library, 0)) {
        if (this.#kernels.has(kernel.key)) continue;
        this.#kernels.set(kernel.key, kernel);
        // With no table a kernel only spins for a moment, which has the engine optimise it while the weights download.
        kernel.call(0, 0, 1);
      }
      this.#libraries.push(library);
      // A large model will need the workers, which can start while its weights download.
      if (library.memory.buffer.byteLength > this.#locals.length * LOCAL_BYTES + LARGE_BYTES)
        this.#pool?.add(this.#libraries);
    } catch (error) {
      throw new OstinatoError("EPFail", `cannot load the WebAssembly kernels: ${messageOf(error)}.`);
    }
  }

  async prepare() {}

  /** @param {number} bytes */
  allocate(bytes) {
    return this.#heap.allocate(bytes);
  }

  /** @param {Region} region */
  free(region) {
    this.#heap.free(region);
  }

  /** @param {Region} region @param {Bytes} data */
  write({ address, size }, data, offset = 0) {
    this.#heap.view(address, size).set(data, offset);
  }

  /** @param {Region} region @param {number} bytes @param {Rows} [rows] */
  read({ address, size }, bytes, rows) {
    return rows ? gather(this.#heap.view(address, size), bytes, rows) : this.#heap.view(address, bytes).slice();
  }

  /** @param {Launch<Region>[]} launches @param {Region} sizes @param {Region} fault @returns {Promise<Recording>} */
  async record(launches, sizes, fault) {
    const tables = launches.map(({ buffers }) => [sizes, fault, ...buffers].map(({ address }) => address));
    const words = Uint32Array.from(tables.flat());
    const region = this.allocate(words.byteLength);
    this.write(region, new Uint8Array(words.buffer));
    const pool = this.#pool;
    let [address, needsPool] = [region.address, false];
    const calls = launches.map(({ kernel, grid: [most] }, place) => {
      const [table, { call, number, isDivisible }] = [address, /** @type {Kernel} */ (this.#kernels.get(kernel))];
      address += 4 * tables[place].length;
      if (!pool || !isDivisible || most === 1) return () => call(table, 0, 1);
      needsPool = true;
      return () => pool.launch(number, table, most);
    });
    // A small model starts no workers.
    if (needsPool) await pool?.add(this.#libraries);
    return {
      replay: () => trapping(() => calls.forEach((call) => void call())),
      time: () => trapping(() => calls.map(nanosecondsOf)),
      release: () => this.free(region),
    };
  }

  async finish() {
    await this.#pool?.ready;
  }

  release() {
    this.#kernels.clear();
    this.#pool?.remove(this.#libraries.splice(0));
  }
}

/** @template T @param {() => T} action */
function trapping(action) {
  try {
    return action();
  } catch (error) {
    throw new OstinatoError("EPFail", `a WebAssembly kernel failed: ${messageOf(error)}.`);
  }
}

/** @param {() => void} call */
function nanosecondsOf(call) {
  const start = performance.now();
  call();
  return 1e6 * (performance.now() - start);
}
