// Outputs that append to an input, as a decoder's cache does. Each stays in its slot, so feeding it back copies nothing.

import { bytesOf, volume } from "./dtypes.mjs";
import { invalidArgument } from "./errors.mjs";
import { copyToNewBuffer } from "./results.mjs";
import { gather, scatter } from "./rows.mjs";
import { powerOfTwo, symbolsIn } from "./sizes.mjs";

/** @import { Arena } from "./arena.mjs" */
/** @import { Check, Plan, SharedBuffer, Stored } from "./format.mjs" */
/** @import { Bytes, Dense, Device, Value } from "./internal.mjs" */
/** @import { Sizes } from "./sizes.mjs" */
/** @import { OnGpu } from "./tensor.mjs" */

/** The first rows of a growable tensor, which later runs leave as they are. @typedef {{whole: Growable, dims: readonly number[]}} Prefix */
/** @typedef {SharedBuffer & {input: string, slot: number, dtype: string, capacitySymbol: string}} Pair */

const KEEPS_PREFIXES = "<keeps prefixes>";
const MAX_CAPACITY = 2 ** 30;

/** A tensor that is laid out as if its `axis` had the size `capacity`. */
export class Growable {
  #device;
  /** Its slot. Once that is given up, a copy of it on the GPU, or null. @type {unknown} */
  #memory;
  #isEvicted = false;
  /** The host's copy, in the same layout, where the device cannot be read at any time. @type {Bytes | null} */
  #mirror = null;
  #mirroredRows = 0;
  /** How many prefixes may yet be asked for on the GPU. */
  #users = 0;
  #dtype;
  #axis;

  /** @param {Device} device @param {unknown} memory @param {Pair} pair @param {number} capacity @param {Dense} start */
  constructor(device, memory, { dtype, axis }, capacity, { dims, data, onGpu }) {
    this.#device = device;
    this.#memory = memory;
    this.#dtype = dtype;
    this.#axis = axis;
    this.capacity = capacity;
    this.dims = dims;
    const rows = this.rows(dims);
    if (onGpu) device.copyFromBuffer?.(onGpu.gpuBuffer, memory, bytesOf(dtype, dims), rows);
    else device.write(memory, scatter(/** @type {Bytes} */ (data), new Uint8Array(this.#span(dims)), rows));
  }

  /** A dense copy of a prefix that has been mirrored. @param {readonly number[]} dims */
  read(dims) {
    const [bytes, rows] = [bytesOf(this.#dtype, dims), this.rows(dims)];
    return this.#mirror ? gather(this.#mirror, bytes, rows) : this.#device.read(this.#memory, bytes, rows);
  }

  /** Starts to download the rows that the host lacks. Call the result once the run has succeeded. @param {readonly number[]} dims */
  mirror(dims) {
    if (this.#device.isSynchronous) return () => {};
    const [axis, first] = [this.#axis, this.#mirroredRows];
    const rows = this.rows(dims, first);
    const added = this.#device.read(this.#memory, bytesOf(this.#dtype, dims.with(axis, dims[axis] - first)), rows);
    return () => {
      this.#mirror = scatter(added, this.#mirror ?? new Uint8Array(this.#span(dims.with(axis, this.capacity))), rows);
      this.#mirroredRows = dims[axis];
    };
  }

  /** A prefix on the GPU, which gets a buffer of its own when that is first asked for. @param {readonly number[]} dims @returns {OnGpu} */
  onGpu(dims) {
    /** @type {OnGpu | undefined} */
    let own;
    let isUser = true;
    const leave = () => {
      if (isUser && !--this.#users && this.#isEvicted) this.#device.free(this.#memory);
      isUser = false;
    };
    const copied = () => {
      if (isUser) own = copyToNewBuffer(this.#device, this.#memory, this.#dtype, dims, this.rows(dims));
      leave();
      if (!own) throw invalidArgument("the tensor has been disposed.");
      this.#device.submit?.();
      return own;
    };
    this.#users++;
    return {
      get gpuBuffer() {
        return copied().gpuBuffer;
      },
      download: () => copied().download(),
      dispose: () => (own ? own.dispose?.() : leave()),
    };
  }

  /** Gives up its slot. What its prefixes still need is copied, and lives as long as they do. */
  evict() {
    const bytes = this.#span(this.dims);
    if (this.#device.isSynchronous) this.#mirror = this.#device.read(this.#memory, bytes);
    this.#memory = this.#users ? this.#device.clone?.(this.#memory, bytes) : null;
    this.#isEvicted = true;
  }

  /** Where a prefix lies, from one index of the axis on. @param {readonly number[]} dims */
  rows(dims, first = 0) {
    const step = bytesOf(this.#dtype, dims.slice(this.#axis + 1));
    return { offset: first * step, width: (dims[this.#axis] - first) * step, pitch: this.capacity * step };
  }

  /** The bytes up to a prefix's last element. @param {readonly number[]} dims */
  #span(dims) {
    const { width, pitch } = this.rows(dims);
    return volume(dims) && (volume(dims.slice(0, this.#axis)) - 1) * pitch + width;
  }
}

/** The growable tensors in an arena: one for each input that its Plan appends to. */
export class Growables {
  #plan;
  #arena;
  #device;
  /** @type {Pair[]} */
  #pairs;
  /** By input. @type {Map<string, Growable>} */
  #held = new Map();
  /** For the current run, by symbol. @type {Map<string, number>} */
  #capacities = new Map();
  /** The inputs of the current run that are in their slots already. @type {Set<string>} */
  #continued = new Set();
  /** Whether this sequence of runs has been seen to overwrite its inputs' rows, as a padded batch may. */
  #overwrites = false;

  /** @param {Plan} plan @param {Arena} arena @param {Device} device */
  constructor(plan, arena, device) {
    const inputs = new Map(plan.inputs);
    this.#plan = plan;
    this.#arena = arena;
    this.#device = device;
    this.#pairs = plan.inPlace.map(([input, shared]) => {
      const { location, dtype } = /** @type {Stored} */ (inputs.get(input));
      return { ...shared, input, slot: Number(location), dtype, capacitySymbol: `<capacity ${shared.group}>` };
    });
  }

  /** Begins a run. A tensor is continued if it is fed whole. @param {Map<string, Value>} feeds */
  admit(feeds) {
    this.#capacities.clear();
    this.#continued.clear();
    for (const { input, axis, capacitySymbol } of this.#pairs) {
      const { dims, prefix } = /** @type {Dense} */ (feeds.get(input));
      const held = this.#held.get(input);
      const isWhole = held && prefix?.whole === held && dims[axis] === held.dims[axis];
      if (isWhole) this.#continued.add(input);
      const capacity = Math.max(powerOfTwo(BigInt(dims[axis] + 1)), isWhole ? held.capacity : 0);
      this.#capacities.set(capacitySymbol, Math.max(capacity, this.#capacities.get(capacitySymbol) ?? 0));
    }
    this.#overwrites &&= this.#continued.size > 0;
  }

  /** With the symbols that the runtime binds. @param {Sizes} sizes */
  bind(sizes) {
    if (!this.#pairs.length) return sizes;
    for (const { input, capacitySymbol } of this.#pairs) {
      const fits = this.#held.get(input)?.capacity === this.#capacities.get(capacitySymbol);
      if (this.#overwrites || !fits) this.#continued.delete(input);
    }
    const values = [...this.#capacities, /** @type {const} */ ([KEEPS_PREFIXES, Number(this.#continued.size > 0)])];
    return sizes.extended(values.map(([name, value]) => [name, BigInt(value)]));
  }

  /** Copies in the inputs that are not continued. @param {(input: string) => Promise<Dense>} copyable */
  async load(copyable) {
    for (const pair of this.#pairs.filter(({ input }) => !this.#continued.has(input))) {
      const feed = await copyable(pair.input);
      this.#held.get(pair.input)?.evict();
      this.#held.delete(pair.input);
      const capacity = /** @type {number} */ (this.#capacities.get(pair.capacitySymbol));
      const memory = this.#arena.reserve(pair.slot, bytesOf(pair.dtype, feed.dims.with(pair.axis, capacity)));
      this.#held.set(pair.input, new Growable(this.#device, memory, pair, capacity, feed));
    }
  }

  /** Whether a larger capacity meets a requirement that has failed. The run then starts again. @param {Check} check @param {Sizes} sizes */
  growFor({ condition }, sizes) {
    const name = symbolsIn(this.#plan.dims, [condition]).find((each) => this.#capacities.has(each));
    if (!name) return false;
    for (let capacity = 2 * Number(sizes.symbols.get(name)); capacity <= MAX_CAPACITY; capacity *= 2) {
      if (!sizes.extended([[name, BigInt(capacity)]]).holds(condition)) continue;
      this.#capacities.set(name, capacity);
      return true;
    }
    return false;
  }

  /** Whether a fault may be due to a prefix that was kept. The run then starts again, on copies. */
  retryOnCopies() {
    this.#overwrites = this.#continued.size > 0;
    return this.#overwrites;
  }

  /** What the run's outputs are, if it succeeds. @param {(output: string) => number[]} shapeOf @returns {Map<string, Prefix>} By output. */
  extensions(shapeOf) {
    const whole = (/** @type {string} */ input) => /** @type {Growable} */ (this.#held.get(input));
    return new Map(this.#pairs.map(({ input, output }) => [output, { whole: whole(input), dims: shapeOf(output) }]));
  }

  evict() {
    for (const growable of this.#held.values()) growable.evict();
    this.#held.clear();
  }
}
