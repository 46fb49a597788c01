// The memory that a Plan runs in, and the records that are bound to it.

import { Fault } from "./errors.mjs";
import { Growables } from "./growable.mjs";
import { LruCache } from "./lru-cache.mjs";

/** @import { Location, Plan, Segment } from "./format.mjs" */
/** @import { Dense, Recording } from "./internal.mjs" */
/** @import { CompiledModel } from "./compiled-model.mjs" */
/** @import { Binding, Sized } from "./stage.mjs" */

/** @typedef {{table: unknown, contents: number[], fault: unknown, faults: Map<number, string>}} ControlBlock */
/** @typedef {{arena: Arena, slots: Set<Location>, recording: Recording}} BoundSegment */

/** A session's records. @extends {LruCache<string, BoundSegment>} */
export class Records extends LruCache {
  captures = 0;

  /** @param {number} limit */
  constructor(limit) {
    super(limit, (bound) => bound.recording.release());
  }
}

export class Arena {
  #compiled;
  #device;
  #records;
  /** An input's slot knows the tensor that it was last `fed`. @type {Map<number, {memory: unknown, capacity: number, fed?: WeakSet<Dense>}>} */
  #slots = new Map();
  /** Each segment's table of sizes and fault word. @type {Map<Segment, ControlBlock>} */
  #controlBlocks = new Map();
  /** Those whose fault words have not been read since their segments were launched. @type {Set<ControlBlock>} */
  #unchecked = new Set();

  /** @param {CompiledModel} compiled @param {Records} records @param {Plan} plan */
  constructor(compiled, records, plan) {
    this.#compiled = compiled;
    this.#device = compiled.device;
    this.#records = records;
    this.growables = new Growables(plan, this, compiled.device);
  }

  /** A slot's memory. If it has to grow, its contents and the records that use it are lost. @param {number} slot @param {number} capacity */
  reserve(slot, capacity) {
    const held = this.#slots.get(slot);
    if (held && held.capacity >= capacity) return held.memory;
    if (held) {
      this.#records.drop((bound) => bound.arena === this && bound.slots.has(slot));
      this.#slots.delete(slot);
      this.#device.free(held.memory);
    }
    const memory = this.#device.allocate(capacity);
    this.#slots.set(slot, { memory, capacity });
    return memory;
  }

  /**
   * Has a tensor copied into an input's slot, unless it is still there from an earlier run.
   * @param {number} slot @param {number} capacity @param {Dense} feed @param {(memory: unknown) => Promise<void>} copy
   */
  async feed(slot, capacity, feed, copy) {
    const memory = this.reserve(slot, capacity);
    const held = /** @type {{fed?: WeakSet<Dense>}} */ (this.#slots.get(slot));
    if (held.fed?.has(feed)) return;
    held.fed = undefined;
    await copy(memory);
    held.fed = new WeakSet([feed]);
  }

  /** @param {Location} location */
  memory(location) {
    return typeof location === "string" ? this.#compiled.weights.get(location) : this.reserve(location, 0);
  }

  /**
   * Replays, unless the id is negative. If `isTimed`, it gives what `Recording.time` does.
   * @param {Sized} sized @param {number} graphId @param {boolean} isTimed
   */
  async launch({ segment, binding, table }, graphId, isTimed) {
    const control = this.#controlBlock(segment);
    const key = `${binding.id} ${graphId}`;
    const stored = this.#records.get(key);
    const bound = stored ?? (await this.#bind(binding, control));
    if (!stored && graphId >= 0) {
      this.#records.add(key, bound);
      this.#records.captures++;
    }
    if (table.some((size, place) => size !== control.contents[place])) {
      this.#device.write(control.table, new Uint8Array(Int32Array.from(table).buffer));
      control.contents = table;
    }
    if (control.faults.size) this.#unchecked.add(control);
    try {
      return isTimed ? bound.recording.time() : void bound.recording.replay();
    } finally {
      if (graphId < 0) bound.recording.release();
    }
  }

  /** Waits for the device, and throws if a kernel has met a fault. */
  async synchronize() {
    const unchecked = [...this.#unchecked];
    this.#unchecked.clear();
    const words = unchecked.map((control) => this.#device.read(control.fault, 4));
    await this.#device.finish();
    const codes = words.map((word) => new Int32Array(word.buffer)[0]);
    const first = codes.findIndex(Boolean);
    if (first < 0) return;
    for (const control of unchecked) this.#device.write(control.fault, new Uint8Array(4));
    throw new Fault(`${unchecked[first].faults.get(codes[first])}`);
  }

  /** Frees everything. The next run starts as the first did. */
  clear() {
    this.growables.evict();
    this.#records.drop((bound) => bound.arena === this);
    for (const { memory } of this.#slots.values()) this.#device.free(memory);
    for (const { table, fault } of this.#controlBlocks.values())
      for (const memory of [table, fault]) this.#device.free(memory);
    for (const each of [this.#slots, this.#controlBlocks, this.#unchecked]) each.clear();
  }

  /** @param {Segment} segment */
  #controlBlock(segment) {
    const control = this.#controlBlocks.get(segment) ?? {
      table: this.#device.allocate(4 * segment.sizes.length),
      contents: [],
      fault: this.#device.allocate(4),
      faults: new Map(segment.faults),
    };
    this.#controlBlocks.set(segment, control);
    return control;
  }

  /** @param {Binding} binding @param {ControlBlock} control @returns {Promise<BoundSegment>} */
  async #bind({ choices, needs }, control) {
    await this.#device.prepare(choices.map(({ kernel }) => kernel));
    for (const [slot, bytes] of needs) this.reserve(slot, bytes);
    const launches = choices.map(({ step, kernel, grid }) => {
      return { kernel, grid, buffers: step.buffers.map((location) => this.memory(location)) };
    });
    const slots = new Set(choices.flatMap(({ step }) => step.buffers));
    return { arena: this, slots, recording: await this.#device.record(launches, control.table, control.fault) };
  }
}
