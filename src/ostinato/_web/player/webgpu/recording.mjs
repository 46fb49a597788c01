// A record on WebGPU: a flat list of pipelines, bind groups and grids.

import { OstinatoError } from "../errors.mjs";
import { COPY_SRC } from "../readback.mjs";

/** @import { Recording } from "../internal.mjs" */
/** @import { Queue } from "./queue.mjs" */

/** @typedef {{pipeline: GPUComputePipeline, group: GPUBindGroup | null, grid: number[]}} Dispatch */

// A set holds at most 4,096 queries, and a dispatch takes two.
const DISPATCHES_PER_SET = 2048;
const QUERY_RESOLVE = 512;

/** @implements {Recording} */
export class GpuRecording {
  #device;
  #queue;
  #dispatches;

  /** @param {GPUDevice} device @param {Queue} queue @param {Dispatch[]} dispatches */
  constructor(device, queue, dispatches) {
    this.#device = device;
    this.#queue = queue;
    this.#dispatches = dispatches;
  }

  replay() {
    encodePass(this.#queue.encoder.beginComputePass(), this.#dispatches);
  }

  time() {
    if (!this.#device.features.has("timestamp-query")) {
      throw new OstinatoError("EPFail", "this WebGPU device has no timestamp queries, so it cannot be profiled.");
    }
    const nanoseconds = this.#dispatches.map(() => 0);
    for (let first = 0; first < nanoseconds.length; first += DISPATCHES_PER_SET) {
      this.#timeSome(this.#dispatches.slice(first, first + DISPATCHES_PER_SET), nanoseconds, first);
    }
    return nanoseconds;
  }

  release() {}

  /**
   * WebGPU stamps only passes, so each dispatch gets its own.
   * @param {Dispatch[]} dispatches @param {number[]} nanoseconds @param {number} first
   */
  #timeSome(dispatches, nanoseconds, first) {
    const stamps = new BigUint64Array(2 * dispatches.length);
    const querySet = this.#device.createQuerySet({ type: "timestamp", count: stamps.length });
    const resolved = this.#queue.createBuffer(stamps.byteLength, QUERY_RESOLVE | COPY_SRC);
    const { encoder } = this.#queue;
    for (const [place, dispatch] of dispatches.entries()) {
      const timestampWrites = { querySet, beginningOfPassWriteIndex: 2 * place, endOfPassWriteIndex: 2 * place + 1 };
      encodePass(encoder.beginComputePass({ timestampWrites }), [dispatch]);
    }
    encoder.resolveQuerySet(querySet, 0, stamps.length, resolved, 0);
    this.#queue.read(resolved, new Uint8Array(stamps.buffer), [{ offset: 0, size: resolved.size }], () => {
      for (const place of dispatches.keys()) {
        nanoseconds[first + place] = Math.max(0, Number(stamps[2 * place + 1] - stamps[2 * place]));
      }
      querySet.destroy();
      resolved.destroy();
    });
  }
}

/** @param {GPUComputePassEncoder} pass @param {Dispatch[]} dispatches */
function encodePass(pass, dispatches) {
  for (const { pipeline, group, grid } of dispatches) {
    pass.setPipeline(pipeline);
    if (group) pass.setBindGroup(0, group);
    pass.dispatchWorkgroups(grid[0] ?? 1, grid[1] ?? 1, grid[2] ?? 1);
  }
  pass.end();
}
