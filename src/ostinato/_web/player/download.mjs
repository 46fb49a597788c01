// Gets files, and names the one that fails.

import { messageOf, OstinatoError } from "./errors.mjs";
import { nodeModule } from "./node.mjs";
import { nextTask, SLICE_BYTES, slicesOf } from "./pacer.mjs";

/** @import { StoredFile } from "./format.mjs" */
/** @import { Bytes } from "./internal.mjs" */

// Small enough to stay in the processor's cache while it is checked and copied.
const BLOCK_BYTES = 256 << 10;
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
    let unbroken = 0;
    for (let next = await reader.read(); !next.done; next = await reader.read()) {
      yield next.value;
      unbroken += next.value.length;
      if (unbroken < SLICE_BYTES) continue;
      // Chunks that have arrived already would follow each other without a turn for the page.
      unbroken = 0;
      await nextTask();
    }
  } catch (error) {
    throw new OstinatoError("NoSuchFile", `the download of ${name} broke off: ${messageOf(error)}.`);
  } finally {
    reader.cancel().catch(() => {});
  }
}

/**
 * Passes a file on a block at a time, as it arrives, and throws at the end if it is not as described.
 * Bytes in place of a response have not travelled, and are not checked.
 * @param {Response | Bytes} response @param {StoredFile} file @param {(block: Bytes, offset: number) => void} take
 */
export async function stream(response, file, take) {
  if (response instanceof Uint8Array) {
    for await (const [slice, offset] of slicesOf(response)) take(slice, offset);
    return;
  }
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
    }
  }
  if (offset < file.bytes) throw damaged(`it has ${offset + filled} bytes of ${file.bytes}`);
  if (sum >>> 0 !== file.checksum) throw damaged("its checksum differs");
}

/** The whole of a file, checked. @param {Response | Bytes} response @param {StoredFile} file @param {(bytes: number) => void} advance */
export async function download(response, file, advance) {
  const contents = new Uint8Array(file.bytes);
  await stream(response, file, (block, offset) => {
    contents.set(block, offset);
    advance(block.length);
  });
  return contents;
}

/** Of a file of whole words. @param {Bytes} bytes */
export async function checksumOf(bytes) {
  let sum = 0;
  for await (const [{ buffer, byteOffset, length }, offset] of slicesOf(bytes)) {
    sum += checksum(new Int32Array(buffer, byteOffset, length / 4), offset / 4);
  }
  return sum >>> 0;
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
