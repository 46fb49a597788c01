// Requests to a worker and its replies, in a browser and in Node.

import { messageOf, OstinatoError } from "./errors.mjs";
import { Mutex } from "./mutex.mjs";
import { nodeModule } from "./node.mjs";

/**
 * Node's worker for a module. Bundlers follow only `new Worker(new URL(...))`, which each caller spells out.
 * @param {string} name @param {string} base
 */
export async function nodeWorker(name, base) {
  return new (await nodeModule("worker_threads")).Worker(new URL(name, base), { execArgv: [] });
}

/** It answers in order, and keeps Node alive only while it owes an answer. */
export class RemoteWorker {
  #worker;
  /** @type {((reply: any) => void)[]} */
  #waiting = [];
  /** The reply to everything, once it has stopped. @type {{error: string[]} | undefined} */
  #end;

  /** @param {any} worker */
  constructor(worker) {
    this.#worker = worker;
    const receive = (/** @type {unknown} */ reply) => {
      this.#waiting.shift()?.(reply);
      if (!this.#waiting.length) worker.unref?.();
    };
    const crash = (/** @type {{message?: string}} */ { message }) => this.stop(message ?? "cannot load its modules");
    if (worker.on) worker.on("message", receive).on("error", crash);
    else Object.assign(worker, { onmessage: (/** @type {MessageEvent} */ { data }) => receive(data), onerror: crash });
  }

  /** @param {unknown} request @param {Transferable[]} transfer @returns {Promise<any>} */
  async ask(request, transfer = []) {
    const reply = await new Promise((resolve) => {
      if (this.#end) return resolve(this.#end);
      this.#worker.postMessage(request, transfer);
      this.#worker.ref?.();
      this.#waiting.push(resolve);
    });
    if (reply.error) throw new OstinatoError(reply.error[0], reply.error[1]);
    return reply.result;
  }

  stop(reason = "it was stopped") {
    this.#end ??= { error: ["EPFail", `a worker failed: ${messageOf(reason)}.`] };
    for (const resolve of this.#waiting.splice(0)) resolve(this.#end);
    this.#worker.terminate();
  }
}

/** The worker's side. @param {(request: any, transfer: Transferable[]) => unknown} answer It may add to `transfer`. */
export function answerRequests(answer) {
  const mutex = new Mutex();
  const respond = (/** @type {any} */ port, /** @type {unknown} */ request) =>
    mutex.runExclusive(async () => {
      /** @type {Transferable[]} */
      const transfer = [];
      try {
        port.postMessage({ result: await answer(request, transfer) }, transfer);
      } catch (error) {
        port.postMessage({ error: [error instanceof OstinatoError ? error.name : "EPFail", `${messageOf(error)}.`] });
      }
    });
  if (globalThis.location) globalThis.onmessage = ({ data }) => respond(globalThis, data);
  else nodeModule("worker_threads").then(({ parentPort: port }) => port.on("message", respond.bind(null, port)));
}
