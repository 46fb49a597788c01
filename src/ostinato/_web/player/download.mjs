// Gets files, and names the one that fails.

import { messageOf, OstinatoError } from "./errors.mjs";
import { nodeModule } from "./node.mjs";
import { nextTask } from "./pacer.mjs";

/** @import { StoredFile } from "./format.mjs" */
/** @import { Bytes } from "./internal.mjs" */

// Small enough to stay in the processor's cache while it is checked and copied.
const BLOCK_BYTES = 256 << 10;
// A file that has arrived already is passed on in slices, between which the page has its turn.
const SLICE_BYTES = 4 << 20;
const GOLDEN = 0x9e3779b1;

/** In Node, text that is not a URL is a path. @param {string | URL} address @returns {Promise<URL>} */
export async function resolveAddress(address) {
  const base = globalThis.document?.baseURI ?? globalThis.location?.href;
  if (base || address instanceof URL || /^[a-z]{2,}:/.test(address)) return new URL(address, base);
  return (await nodeModule("url")).pathToFileURL(address);
}

/** @param {URL} url @param {AbortSignal} [signal] @returns {Promise<Response>} */
export async function request(url, signal) {
  try {
    if (url.protocol === "file:" && !globalThis.location) {
      return new Response(await (await nodeModule("fs/promises")).readFile(url));
    }
    const response = await fetch(url, { signal });
    if (!response.ok) throw new Error(`the server answered ${response.status} ${response.statusText}`.trim());
    return response;
  } catch (error) {
    throw new OstinatoError("NoSuchFile", `cannot download ${url}: ${messageOf(error)}.`);
  }
}

/** @param {Response} response @param {string} name @returns {AsyncGenerator<Bytes>} */
export async function* chunksOf(response, name) {
  const reader = response.body?.getReader();
  if (!reader) return;
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } catch (error) {
    throw new OstinatoError("NoSuchFile", `the download of ${name} broke off: ${messageOf(error)}.`);
  } finally {
    reader.cancel().catch(() => {});
  }
}

/**
 * Passes a file on a block at a time, as it arrives, and throws at the end if it is not as described.
 * @param {Response} response @param {StoredFile} file @param {(block: Bytes, offset: number) => void} take
 */
export async function stream(response, file, take) {
  const block = new Uint8Array(BLOCK_BYTES);
  let [offset, filled, sum] = [0, 0, 0];
  const damaged = (/** @type {string} */ sign) => {
    return new OstinatoError(
      "InvalidGraph",
      `${file.name} is damaged, or is not this model's: ${sign}. Copy it again.`,
    );
  };
  for await (let chunk of chunksOf(response, file.name)) {
    if (offset + filled + chunk.length > file.bytes) throw damaged(`it has more than ${file.bytes} bytes`);
    while (chunk.length) {
      const length = Math.min(chunk.length, BLOCK_BYTES - filled);
      block.set(chunk.subarray(0, length), filled);
      [chunk, filled] = [chunk.subarray(length), filled + length];
      if (filled < BLOCK_BYTES && offset + filled < file.bytes) continue;
      sum += checksum(new Int32Array(block.fill(0, filled).buffer), offset / 4);
      take(block.subarray(0, filled), offset);
      [offset, filled] = [offset + filled, 0];
      if (offset % SLICE_BYTES === 0) await nextTask();
    }
  }
  if (offset < file.bytes) throw damaged(`it has ${offset + filled} bytes of ${file.bytes}`);
  if (sum >>> 0 !== file.checksum) throw damaged("its checksum differs");
}

/** The whole of a file, checked. @param {Response} response @param {StoredFile} file @param {(bytes: number) => void} advance */
export async function download(response, file, advance) {
  const contents = new Uint8Array(file.bytes);
  await stream(response, file, (block, offset) => {
    contents.set(block, offset);
    advance(block.length);
  });
  return contents;
}

/** The part of `parts.checksum` that is due to the words from number `first` on. @param {Int32Array} words @param {number} first */
function checksum(words, first) {
  let sum = 0;
  let factor = Math.imul(2 * first + 1, GOLDEN);
  const stride = Math.imul(2, GOLDEN);
  for (let place = 0; place < words.length; place++) {
    const word = words[place];
    sum = (sum + Math.imul(word ^ (word >>> 15), factor)) | 0;
    factor = (factor + stride) | 0;
  }
  return sum;
}
