// Outputs that append to an input, as a decoder's cache does. Each stays in its slot, so feeding it back copies nothing.

import { bytesOf, volume } from "./dtypes.mjs";
import { powerOfTwo, symbolsIn } from "./sizes.mjs";

/** @import { Arena } from "./arena.mjs" */
/** @import { Check, Plan, SharedBuffer, Stored } from "./format.mjs" */
/** @import { Bytes, Dense, Device, Value } from "./internal.mjs" */
/** @import { Sizes } from "./sizes.mjs" */

/** The first rows of a growable tensor, which later runs leave as they are. @typedef {{whole: Growable, dims: readonly number[]}} Prefix */
/** @typedef {SharedBuffer & {input: string, slot: number, dtype: string, capacitySymbol: string}} Pair */

const KEEPS_PREFIXES = "<keeps prefixes>";
const MAX_CAPACITY = 2 ** 30;

/** A tensor that is laid out as if its `axis` had the size `capacity`. */
export class Growable {
  /** @type {{device: Device, memory: unknown} | null} */
  #resident;
  /** The host's copy, once the slot is given up or if the device cannot be read at any time. @type {Bytes | null} */
  #saved = null;
  #dtype;
  #axis;

  /** @param {Device} device @param {unknown} memory @param {Pair} pair @param {number} capacity @param {Dense} start */
  constructor(device, memory, { dtype, axis }, capacity, { dims, data }) {
    this.#resident = { device, memory };
    this.#dtype = dtype;
    this.#axis = axis;
    this.capacity = capacity;
    this.dims = dims;
    device.write(memory, this.#restrided(/** @type {Bytes} */ (data), dims, dims[axis], capacity));
  }

  /** A dense copy of a prefix. @param {readonly number[]} dims */
  read(dims) {
    return this.#restrided(this.#saved ?? this.#download(), dims, this.capacity, dims[this.#axis]);
  }

  /** A run has appended to it. @param {readonly number[]} dims */
  async extend(dims) {
    this.dims = dims;
    const { device } = /** @type {{device: Device}} */ (this.#resident);
    if (device.isSynchronous) return;
    const copy = this.#download();
    await device.finish();
    this.#saved = copy;
  }

  /** Gives up its slot. The copy lives as long as any prefix does. */
  evict() {
    if (this.#resident?.device.isSynchronous) this.#saved = this.#download();
    this.#resident = null;
  }

  #download() {
    const { device, memory } = /** @type {{device: Device, memory: unknown}} */ (this.#resident);
    return device.read(memory, this.#span(this.dims, this.capacity));
  }

  /** The bytes up to the last element. @param {readonly number[]} dims @param {number} capacity */
  #span(dims, capacity) {
    const [blocks, row] = this.#blocks(dims);
    return blocks && ((blocks - 1) * capacity + dims[this.#axis]) * row;
  }

  /** How many blocks of rows there are, and the bytes of a row. @param {readonly number[]} dims */
  #blocks(dims) {
    return [volume(dims.slice(0, this.#axis)), bytesOf(this.#dtype, dims.slice(this.#axis + 1))];
  }

  /** A copy with another capacity. @param {Bytes} source @param {readonly number[]} dims @param {number} from @param {number} to */
  #restrided(source, dims, from, to) {
    const [blocks, row] = this.#blocks(dims);
    const [copy, length] = [new Uint8Array(this.#span(dims, to)), dims[this.#axis] * row];
    for (let block = 0; length && block < blocks; block++) {
      copy.set(source.subarray(block * from * row, block * from * row + length), block * to * row);
    }
    return copy;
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

  /** Copies in the inputs that are not continued. @param {(input: string) => Promise<Dense>} onHost */
  async load(onHost) {
    for (const pair of this.#pairs.filter(({ input }) => !this.#continued.has(input))) {
      this.#held.get(pair.input)?.evict();
      this.#held.delete(pair.input);
      const feed = await onHost(pair.input);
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

  /** Ends a run that has succeeded. @param {(output: string) => number[]} shapeOf @returns {Promise<Map<string, Prefix>>} By output. */
  async commit(shapeOf) {
    const prefixes = new Map(
      this.#pairs.map(({ input, output }) => {
        return [output, { whole: /** @type {Growable} */ (this.#held.get(input)), dims: shapeOf(output) }];
      }),
    );
    await Promise.all([...prefixes.values()].map(({ whole, dims }) => whole.extend(dims)));
    return prefixes;
  }

  evict() {
    for (const growable of this.#held.values()) growable.evict();
    this.#held.clear();
  }
}
