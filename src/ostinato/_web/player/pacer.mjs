// Lets a run be terminated in a long loop, which would otherwise keep the event loop and queue work without bound.

/** @import { Device } from "./internal.mjs" */

const SLICE_MILLISECONDS = 20;
const MOST_GROWTH = 16;

/** Cuts a run into time slices. It waits for the device after each, and sizes the next by the time that this took. */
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

/** A timer would take up to a second in a background tab. */
export async function nextTask() {
  const { port1, port2 } = new MessageChannel();
  await new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
  port1.close();
}
