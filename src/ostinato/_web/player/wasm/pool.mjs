// The workers of all the sessions that use one number of threads.

import { warn } from "../env.mjs";
import { messageOf } from "../errors.mjs";
import { Mutex } from "../mutex.mjs";
import { nodeWorker, RemoteWorker } from "../workers.mjs";
import { Scheduler } from "./scheduler.mjs";

/** @import { Library } from "./library.mjs" */

// More parts than threads let the others make up for one that is late.
const PARTS_PER_THREAD = 4;

export class Pool {
  /** @type {Map<number, Pool>} */
  static #pools = new Map();
  #threads;
  #mutex = new Mutex();
  /** @type {Set<Library>} */
  #libraries = new Set();
  /** @type {RemoteWorker[]} */
  #workers = [];
  #scheduler;
  /** Resolves once the workers have every library. A browser starts a worker only while its parent waits. */
  ready = Promise.resolve();

  /** @param {number} threads */
  static of(threads) {
    const pool = Pool.#pools.get(threads) ?? new Pool(threads);
    Pool.#pools.set(threads, pool);
    return pool;
  }

  /** @param {number} threads */
  constructor(threads) {
    this.#threads = threads;
    this.#scheduler = new Scheduler(0, threads);
  }

  /** @param {number} kernel @param {number} table @param {number} most The parts that its work is worth. */
  launch(kernel, table, most) {
    const each = Math.min(Math.floor(most / this.#threads), PARTS_PER_THREAD);
    this.#scheduler.launch(kernel, table, each * this.#threads || most);
  }

  /** Their kernels may be launched once this resolves. @param {Library[]} libraries */
  add(libraries) {
    return this.#change(async () => {
      const added = libraries.filter((library) => !this.#libraries.has(library));
      for (const library of added) {
        await this.#scheduler.add(library);
        this.#libraries.add(library);
      }
      if (added.length) await this.#send(this.#workers.length ? added : [...this.#libraries]);
    });
  }

  /** A sleeping worker collects no garbage, so workers are replaced to free the memory. @param {Library[]} libraries */
  remove(libraries) {
    return this.#change(async () => {
      if (!libraries.filter((library) => this.#libraries.delete(library)).length) return;
      await this.#dismissWorkers();
      if (this.#libraries.size) await this.#send([...this.#libraries]);
    });
  }

  /** @param {() => Promise<void>} action */
  #change(action) {
    this.ready = this.#mutex.runExclusive(action);
    return this.ready;
  }

  /** If workers cannot be had, the calling thread steals all their parts. @param {Library[]} libraries */
  async #send(libraries) {
    const [threads, { words }] = [this.#threads, this.#scheduler];
    try {
      while (this.#workers.length < threads - 1) this.#workers.push(new RemoteWorker(await spawn()));
      const message = this.#scheduler.interrupt();
      await Promise.all(
        this.#workers.map((worker, place) => worker.ask({ thread: place + 1, threads, words, message, libraries })),
      );
    } catch (error) {
      await this.#dismissWorkers();
      warn(`runs on one thread, not ${threads}: ${messageOf(error)}.`);
    }
  }

  /** A worker may be stopped in the middle of a part, so those that are dismissed never see another launch. */
  async #dismissWorkers() {
    const scheduler = new Scheduler(0, this.#threads);
    for (const library of this.#libraries) await scheduler.add(library);
    this.#scheduler.interrupt();
    this.#scheduler = scheduler;
    for (const worker of this.#workers.splice(0)) worker.stop();
  }
}

function spawn() {
  if (globalThis.Worker) return new Worker(new URL("./pool-worker.mjs", import.meta.url), { type: "module" });
  return nodeWorker("pool-worker.mjs", import.meta.url);
}
