// For `env.wasm.proxy`: a device that queues its commands, as a GPU's does, for a WasmDevice in a worker.

import { Mutex } from "../mutex.mjs";
import { nodeWorker, RemoteWorker } from "../workers.mjs";

/** @import { Bytes, Device, Launch, Recording } from "../internal.mjs" */
/** @import { Rows } from "../rows.mjs" */

// The queue is sent when it holds this much, so that the worker need not wait for `finish`.
const BATCH_BYTES = 1 << 20;
const COMMAND_BYTES = 1 << 10;

/** Sessions share one worker, which ends with the last of them. @type {RemoteWorker | null} */
let shared = null;
const opening = new Mutex();
/** @type {Set<number>} */
const open = new Set();
const abandoned = new FinalizationRegistry(close);
/** Devices, their memory and their recordings are known to the worker by number. */
let handles = 0;

/** @param {string[]} features @param {number} threads */
export function openProxy(features, threads) {
  return opening.runExclusive(async () => {
    shared ??= new RemoteWorker(await spawn());
    const [worker, id] = [shared, handles++];
    open.add(id);
    try {
      return new ProxyDevice(worker, id, await worker.ask({ id, open: [features, threads] }));
    } catch (error) {
      close(id);
      throw error;
    }
  });
}

function spawn() {
  if (globalThis.Worker) return new Worker(new URL("./proxy-worker.mjs", import.meta.url), { type: "module" });
  return nodeWorker("proxy-worker.mjs", import.meta.url);
}

/** @param {number} id */
function close(id) {
  if (!open.delete(id)) return;
  shared?.ask({ id }).catch(() => {});
  if (open.size) return;
  shared?.stop();
  shared = null;
}

/** @implements {Device<number>} */
class ProxyDevice {
  provider = /** @type {const} */ ("wasm");
  #worker;
  #id;
  /** @type {unknown[][]} */
  #commands = [];
  /** @type {ArrayBuffer[]} */
  #transfer = [];
  #queuedBytes = 0;
  /** What takes each result that the next `finish` brings. @type {((result: any) => void)[]} */
  #receivers = [];

  /** @param {RemoteWorker} worker @param {number} id @param {Device["description"]} description */
  constructor(worker, id, description) {
    this.#worker = worker;
    this.#id = id;
    this.description = description;
    abandoned.register(this, id);
  }

  /** @param {Bytes} binary */
  async addKernels(binary) {
    this.#queue(["addKernels", binary], BATCH_BYTES);
  }

  async prepare() {}

  /** @param {number} bytes */
  allocate(bytes) {
    return this.#create("allocate", bytes);
  }

  /** @param {number} memory */
  free(memory) {
    this.#queue(["free", memory]);
  }

  /** @param {number} memory @param {Bytes} data */
  write(memory, data, offset = 0) {
    const copy = data.slice();
    this.#transfer.push(copy.buffer);
    this.#queue(["write", memory, copy, offset], copy.length);
  }

  /** @param {number} memory @param {number} bytes @param {Rows} [rows] */
  read(memory, bytes, rows) {
    const contents = new Uint8Array(bytes);
    this.#receivers.push((result) => contents.set(result));
    this.#queue(["read", memory, bytes, rows]);
    return contents;
  }

  /** @param {Launch<number>[]} launches @param {number} sizes @param {number} fault @returns {Recording} */
  record(launches, sizes, fault) {
    const recording = this.#create("record", launches, sizes, fault);
    return {
      replay: () => this.#queue(["replay", recording]),
      time: () => {
        const nanoseconds = launches.map(() => 0);
        this.#receivers.push((result) => Object.assign(nanoseconds, result));
        this.#queue(["time", recording]);
        return nanoseconds;
      },
      release: () => this.#queue(["release", recording]),
    };
  }

  async finish() {
    const receivers = this.#receivers.splice(0);
    for (const [place, result] of (await this.#send(true)).entries()) receivers[place](result);
  }

  async drain() {
    await this.#send(false);
  }

  release() {
    close(this.#id);
  }

  /** @param {string} command @param {unknown[]} operands */
  #create(command, ...operands) {
    this.#queue([command, handles, ...operands]);
    return handles++;
  }

  /** @param {unknown[]} command */
  #queue(command, bytes = 0) {
    this.#commands.push(command);
    this.#queuedBytes += COMMAND_BYTES + bytes;
    // Whatever fails is reported by `finish`.
    if (this.#queuedBytes >= BATCH_BYTES) this.#send(false).catch(() => {});
  }

  /** @param {boolean} finishes @returns {Promise<unknown[]>} */
  #send(finishes) {
    this.#queuedBytes = 0;
    return this.#worker.ask({ id: this.#id, commands: this.#commands.splice(0), finishes }, this.#transfer.splice(0));
  }
}
