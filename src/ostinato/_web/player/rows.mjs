// Bytes that lie apart in a device's memory, and together everywhere else.

/** @import { Bytes } from "./internal.mjs" */

/** `width` bytes at `offset`, and again after each `pitch`. @typedef {{offset: number, width: number, pitch: number}} Rows */

/** For each row of so many bytes: where it starts in memory, and the bytes before it. @param {number} bytes @param {Rows} rows */
export function* startsOf(bytes, { offset, width, pitch }) {
  for (let done = 0; done < bytes; done += width, offset += pitch) yield [offset, done];
}

/** @param {Uint8Array} memory @param {number} bytes @param {Rows} rows @returns {Bytes} */
export function gather(memory, bytes, rows) {
  const dense = new Uint8Array(bytes);
  for (const [start, done] of startsOf(bytes, rows)) dense.set(memory.subarray(start, start + rows.width), done);
  return dense;
}

/** @param {Bytes} dense @param {Bytes} memory @param {Rows} rows */
export function scatter(dense, memory, rows) {
  for (const [start, done] of startsOf(dense.length, rows)) memory.set(dense.subarray(done, done + rows.width), start);
  return memory;
}
