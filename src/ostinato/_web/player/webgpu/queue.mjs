// Gathers a run's commands into as few submits as can be, and its read-backs into one wait.

import { roundUp } from "../dtypes.mjs";
import { COPY_DST, MAP_READ, readStaging } from "../readback.mjs";
import { topOfClass } from "../sizes.mjs";

/** @import { Connection } from "./connection.mjs" */
/** @import { Bytes } from "../internal.mjs" */

const MOST_SPARE_STAGING = 8;

export class Queue {
  #connection;
  #device;
  /** @type {GPUCommandEncoder | null} */
  #encoder = null;
  /** WebGPU reports an error later, and only to who asked. @type {Promise<[string, GPUError | null]>[]} */
  #errorScopes = [];
  /** @type {{staging: GPUBuffer, destination: Bytes, done?(): void}[]} */
  #reads = [];
  /** Mappable buffers that earlier waits used, oldest first. @type {GPUBuffer[]} */
  #spareStaging = [];

  /** @param {Connection} connection */
  constructor(connection) {
    this.#connection = connection;
    this.#device = connection.device;
  }

  get encoder() {
    this.#encoder ??= this.#device.createCommandEncoder();
    return this.#encoder;
  }

  /** Does something whose failure `finish` reports. @template T @param {string} action @param {() => T} work */
  watch(action, work) {
    this.#device.pushErrorScope("validation");
    try {
      return work();
    } finally {
      this.#popErrorScope(action);
    }
  }

  /** @param {number} size @param {number} usage */
  createBuffer(size, usage) {
    const action = `allocate ${size} bytes`;
    this.#device.pushErrorScope("out-of-memory");
    try {
      return this.watch(action, () => this.#device.createBuffer({ size, usage }));
    } finally {
      this.#popErrorScope(action);
    }
  }

  /** @param {GPUBuffer} buffer @param {number} offset @param {Bytes} data */
  write(buffer, offset, data) {
    // A write would overtake the commands that are not yet submitted.
    this.submit();
    const whole = data.length - (data.length % 4);
    if (whole) this.#device.queue.writeBuffer(buffer, offset, data, 0, whole);
    if (whole === data.length) return;
    const last = new Uint8Array(4);
    last.set(data.subarray(whole));
    this.#device.queue.writeBuffer(buffer, offset + whole, last);
  }

  /**
   * Fills the destination from spans of whole words, one after another.
   * @param {GPUBuffer} buffer @param {Bytes} destination @param {{offset: number, size: number}[]} spans
   * @param {() => void} [done]
   */
  read(buffer, destination, spans, done) {
    const size = roundUp(topOfClass(roundUp(destination.length, 4)), 256);
    const place = this.#spareStaging.findIndex((staging) => staging.size === size);
    const staging = place < 0 ? this.createBuffer(size, MAP_READ | COPY_DST) : this.#spareStaging.splice(place, 1)[0];
    let filled = 0;
    for (const span of spans) {
      this.encoder.copyBufferToBuffer(buffer, span.offset, staging, filled, span.size);
      filled += span.size;
    }
    this.#reads.push({ staging, destination, done });
  }

  submit() {
    const encoder = this.#encoder;
    this.#encoder = null;
    if (encoder) this.watch("run", () => this.#device.queue.submit([encoder.finish()]));
  }

  /** With nothing to read, it does not wait for the GPU itself. */
  async finish() {
    this.submit();
    const [reads, errorScopes] = [this.#reads.splice(0), this.#errorScopes.splice(0)];
    const copies = await Promise.allSettled(reads.map(({ staging, destination }) => readStaging(staging, destination)));
    const [action, error] = (await Promise.all(errorScopes)).find(([, error]) => error) ?? [];
    const failed = copies.find((copy) => copy.status === "rejected");
    const surplus = reads.length ? this.#spareStaging.length - MOST_SPARE_STAGING : 0;
    for (const staging of this.#spareStaging.splice(0, surplus)) staging.destroy();
    this.#spareStaging.push(...reads.map(({ staging }) => staging));
    if (error || failed) {
      this.release();
      await this.#connection.fail(action ?? "read a result", error?.message ?? failed?.reason);
    }
    this.#connection.requireAlive();
    for (const { done } of reads) done?.();
  }

  release() {
    for (const staging of this.#spareStaging.splice(0)) staging.destroy();
  }

  /** @param {string} action */
  #popErrorScope(action) {
    const popped = this.#device.popErrorScope().catch((error) => error);
    this.#errorScopes.push(popped.then((error) => [action, error]));
  }
}
