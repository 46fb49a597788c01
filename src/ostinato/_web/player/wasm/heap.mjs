// Hands out the memory that WebAssembly kernels address.

import { roundUp } from "../dtypes.mjs";
import { OstinatoError } from "../errors.mjs";

/** @typedef {{address: number, size: number}} Region */

const PAGE_BYTES = 1 << 16;
// The start of memory is the kernels' own.
const RESERVED_BYTES = 2 << 20;
const ALIGNMENT = 64;
// Shared memory reserves its greatest size at once, and a phone may refuse 4 GiB.
const MOST_SHARED_PAGES = [1 << 16, 1 << 15, 1 << 14];

/** @param {boolean} isShared It is not, all the same, if the engine refuses. */
function newMemory(isShared) {
  const initial = RESERVED_BYTES / PAGE_BYTES;
  for (const maximum of isShared ? MOST_SHARED_PAGES : []) {
    try {
      return new WebAssembly.Memory({ initial, maximum, shared: true });
    } catch {}
  }
  return new WebAssembly.Memory({ initial });
}

export class Heap {
  /** Below `#top`, by address, with no two touching. @type {Region[]} */
  #holes = [];
  #top = RESERVED_BYTES;
  /** From here on memory has never been used, and so holds zeros. */
  #untouched = RESERVED_BYTES;

  constructor(isShared = false) {
    this.memory = newMemory(isShared);
    this.isShared = !(this.memory.buffer instanceof ArrayBuffer);
  }

  /** Growing detaches every view, so none is kept. @param {number} address @param {number} length */
  view(address, length) {
    return new Uint8Array(this.memory.buffer, address, length);
  }

  /** @param {number} bytes @returns {Region} */
  allocate(bytes) {
    const size = roundUp(Math.max(bytes, 1), ALIGNMENT);
    const place = this.#holes.findIndex((hole) => hole.size >= size);
    const address = place < 0 ? this.#top : this.#holes[place].address;
    if (place < 0) {
      this.#grow(address + size, bytes);
      this.#top += size;
    } else {
      const rest = { address: address + size, size: this.#holes[place].size - size };
      this.#holes.splice(place, 1, ...(rest.size ? [rest] : []));
    }
    this.view(address, Math.min(size, this.#untouched - address)).fill(0);
    this.#untouched = Math.max(this.#untouched, this.#top);
    return { address, size };
  }

  /** @param {Region} region */
  free({ address, size }) {
    const before = this.#holes.filter((hole) => hole.address < address);
    const after = this.#holes.slice(before.length);
    let [start, end] = [address, address + size];
    const last = before.at(-1);
    if (last && last.address + last.size === start) start -= before.splice(-1)[0].size;
    if (after[0]?.address === end) end += after.splice(0, 1)[0].size;
    if (end === this.#top) this.#top = start;
    else before.push({ address: start, size: end - start });
    this.#holes = [...before, ...after];
  }

  /** By half at least, where that can be had. @param {number} end @param {number} wanted */
  #grow(end, wanted) {
    const { byteLength } = this.memory.buffer;
    if (end <= byteLength) return;
    for (const bytes of [Math.max(end - byteLength, byteLength / 2), end - byteLength]) {
      try {
        return void this.memory.grow(Math.ceil(bytes / PAGE_BYTES));
      } catch {}
    }
    const sizes = `${wanted} bytes do not fit beside the ${this.#top} in use`;
    throw new OstinatoError("EPFail", `WebAssembly is out of memory: ${sizes}. Run less at once.`);
  }
}
