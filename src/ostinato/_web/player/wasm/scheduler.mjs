// Shares the parts of a launch among threads by work stealing, as the CPU's pool does.
//
// The caller is thread 0, and deals each thread a range of parts. A thread takes from the front of its own range, and
// then from the back of the others', so one that is asleep or still starting delays nobody.

import { instantiate } from "./library.mjs";

/** @import { Kernel, Library } from "./library.mjs" */

// Each row of words has cache lines of its own. Two are common, and then each thread has one.
const ROW = 32;
const [KERNEL, TABLE, PARTS, MESSAGES, FAILED, DONE] = [0, 1, 2, 3, 4, ROW];
// A range has its front in the low half, and its end in the high half.
const rangeOf = (/** @type {number} */ thread) => (2 + thread) * ROW;
const hasParts = (/** @type {number} */ range) => (range & 0xffff) < range >> 16;
const ASLEEP = 1;
// Long enough to bridge two launches, or two runs in a loop.
const SPIN_MILLISECONDS = 1;
const SPINS_AT_ONCE = 1000;
// A page's own thread may not block.
const CAN_BLOCK = !globalThis.document;
const pause = /** @type {any} */ (Atomics).pause ?? (() => {});

export class Scheduler {
  /** This thread's own, by number. @type {Map<number, Kernel>} */
  #kernels = new Map();
  #thread;
  #threads;

  /** @param {number} thread @param {number} threads @param {Int32Array} words The same for all threads. */
  constructor(thread, threads, words = new Int32Array(new SharedArrayBuffer(4 * rangeOf(threads)))) {
    this.#thread = thread;
    this.#threads = threads;
    this.words = words;
  }

  /** @param {Library} library */
  async add(library) {
    for (const kernel of await instantiate(library, this.#thread)) this.#kernels.set(kernel.number, kernel);
  }

  /** Returns when all the parts are done. @param {number} kernel @param {number} table @param {number} parts */
  launch(kernel, table, parts) {
    const { words } = this;
    words[KERNEL] = kernel;
    words[TABLE] = table;
    words[PARTS] = parts;
    words[DONE] = 0;
    for (let thread = 0, front = 0; front < parts; thread++) {
      const end = Math.ceil((parts * (thread + 1)) / this.#threads);
      Atomics.store(words, rangeOf(thread), (end << 16) | front);
      if (front < end) this.#wake(thread);
      front = end;
    }
    this.#takeAll();
    for (let spins = 1, done = 0; done < parts; spins++) {
      // The thread that is waited for may need this core.
      if (CAN_BLOCK && spins > 10 * SPINS_AT_ONCE) Atomics.wait(words, DONE, done, 0.02);
      else pause();
      done = Atomics.load(words, DONE);
    }
    if (words[FAILED] && Atomics.exchange(words, FAILED, 0)) throw new Error("one of its parts trapped");
  }

  /** Has the workers return to their event loops, for one more message, and returns its number. */
  interrupt() {
    const message = Atomics.add(this.words, MESSAGES, 1) + 1;
    for (let thread = 1; thread < this.#threads; thread++) this.#wake(thread);
    return message;
  }

  /** A worker's life, until there is a later message than the one `received`. @param {number} received */
  serve(received) {
    const { words } = this;
    const own = rangeOf(this.#thread);
    const isInterrupted = () => Atomics.load(words, MESSAGES) > received;
    const isNeeded = () => hasParts(Atomics.load(words, own)) || isInterrupted();
    while (!isInterrupted()) {
      this.#takeAll();
      if (spinUntil(isNeeded)) continue;
      Atomics.store(words, own + ASLEEP, 1);
      if (!isNeeded()) Atomics.wait(words, own + ASLEEP, 1);
      Atomics.store(words, own + ASLEEP, 0);
    }
  }

  /** @param {number} thread */
  #wake(thread) {
    const place = rangeOf(thread) + ASLEEP;
    if (Atomics.load(this.words, place) && Atomics.exchange(this.words, place, 0)) Atomics.notify(this.words, place);
  }

  #takeAll() {
    const { words } = this;
    for (let distance = 0; distance < this.#threads; distance++) {
      const place = rangeOf((this.#thread + distance) % this.#threads);
      for (let range = Atomics.load(words, place); hasParts(range); range = Atomics.load(words, place)) {
        const [part, rest] = distance ? [(range >> 16) - 1, range - 0x10000] : [range & 0xffff, range + 1];
        if (Atomics.compareExchange(words, place, range, rest) === range) this.#run(part);
      }
    }
  }

  /** The launch stays as it is while any thread holds one of its parts. @param {number} part */
  #run(part) {
    const { words } = this;
    try {
      /** @type {Kernel} */ (this.#kernels.get(words[KERNEL])).call(words[TABLE], part, words[PARTS]);
    } catch {
      words[FAILED] = 1;
    }
    Atomics.add(words, DONE, 1);
  }
}

/** Whether the condition came to hold in time. @param {() => boolean} condition */
function spinUntil(condition) {
  for (
    let deadline = 0;
    !deadline || performance.now() < deadline;
    deadline ||= performance.now() + SPIN_MILLISECONDS
  ) {
    for (let spins = 0; spins < SPINS_AT_ONCE; spins++) {
      if (condition()) return true;
      pause();
    }
  }
  return false;
}
