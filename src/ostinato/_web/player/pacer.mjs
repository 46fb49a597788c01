// Cuts long work into slices, so that it does not keep the event loop.

/** @import { Bytes, Device } from "./internal.mjs" */

const SLICE_MILLISECONDS = 20;
const MOST_GROWTH = 16;
export const SLICE_BYTES = 4 << 20;

/** Lets a run be terminated in a long loop. It waits for the device after each slice, and sizes the next by its time. */
export class Pacer {
  #device;
  #iterations = 0;
  #iterationsPerSlice = 1;
  #sliceBegan = performance.now();
  #lastYield = this.#sliceBegan;

  /** @param {Device} device */
  constructor(device) {
    this.#device = device;
  }

  /** For the start of each iteration of a loop. */
  async tick() {
    if (this.#iterations++ < this.#iterationsPerSlice) return;
    await this.#device.drain?.();
    const now = performance.now();
    const growth = Math.min(SLICE_MILLISECONDS / (now - this.#sliceBegan), MOST_GROWTH);
    this.#iterationsPerSlice = Math.max(1, Math.floor(this.#iterationsPerSlice * growth));
    if (now - this.#lastYield > SLICE_MILLISECONDS / 2) {
      await nextTask();
      this.#lastYield = performance.now();
    }
    [this.#iterations, this.#sliceBegan] = [1, performance.now()];
  }
}

/** Each with its offset. The page has its turn between them. @param {Bytes} bytes @returns {AsyncGenerator<[Bytes, number]>} */
export async function* slicesOf(bytes) {
  for (let offset = 0; offset < bytes.length; offset += SLICE_BYTES) {
    if (offset) await nextTask();
    yield [bytes.subarray(offset, offset + SLICE_BYTES), offset];
  }
}

/** A timer would take up to a second in a background tab. */
export async function nextTask() {
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
  port1.close();
}
