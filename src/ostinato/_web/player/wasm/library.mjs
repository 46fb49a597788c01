// A module of kernels, and what each thread needs to call them.

/** @import { Bytes } from "../internal.mjs" */

/**
 * @typedef {object} Library
 * @property {WebAssembly.Module} module
 * @property {WebAssembly.Memory} memory
 * @property {number[]} locals The address of each thread's local memory.
 * @property {number} first The number of its first kernel.
 */
/**
 * @typedef {object} Kernel
 * @property {string} key
 * @property {number} number
 * @property {(table: number, part: number, parts: number) => void} call
 * @property {boolean} isDivisible
 */

// The first import is the memory. Its limits are a byte of flags and a byte for its least size.
const MEMORY_IMPORT = "\x03env\x06memory\x02";
const SHARED = 3;
const PAGES_IN_4_GIB = [0x80, 0x80, 4];

/** A module must declare whether its memory is shared, so this rewrites that import. @param {Bytes} binary */
export function withSharedMemory(binary) {
  let place = 8;
  /** LEB128. @returns {number} */
  const readNumber = (byte = binary[place++]) => (byte < 0x80 ? byte : byte - 0x80 + 0x80 * readNumber());
  // The imports follow the types, and each section starts with its id and its size.
  place++;
  const typeBytes = readNumber();
  const start = place + typeBytes + 1;
  place = start;
  const size = readNumber() + PAGES_IN_4_GIB.length;
  const limits = place + 1 + MEMORY_IMPORT.length;
  const head = [...binary.subarray(0, start), 0x80 | (size & 0x7f), size >> 7, ...binary.subarray(place, limits)];
  head.push(SHARED, binary[limits + 1], ...PAGES_IN_4_GIB);
  const rewritten = new Uint8Array(head.length + binary.length - limits - 2);
  rewritten.set(head);
  rewritten.set(binary.subarray(limits + 2), head.length);
  return rewritten;
}

/** @param {Library} library @param {number} thread @returns {Promise<Kernel[]>} */
export async function instantiate({ module, memory, locals, first }, thread) {
  const { exports } = await WebAssembly.instantiate(module, { env: { memory }, Math: /** @type {any} */ (Math) });
  const local = locals[thread];
  return Object.entries(/** @type {Record<string, Function>} */ (exports)).map(([key, exported], place) => ({
    key,
    number: first + place,
    call: (table, part, parts) => exported(table, part, parts, local),
    // A kernel of format 1 takes only its table, and does all the work.
    isDivisible: exported.length > 1,
  }));
}
