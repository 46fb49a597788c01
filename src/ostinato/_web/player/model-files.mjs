// Reads what `create` is given: a model, and its external data.

import { chunksOf, request, resolveAddress } from "./download.mjs";
import { viewBytes } from "./dtypes.mjs";
import { invalidArgument } from "./errors.mjs";

/** @import { Bytes, Options } from "./internal.mjs" */
/** @import { ModelSource } from "./ostinato.mjs" */

/** Its bytes are its own. `path` is how the model names its external data. @typedef {{bytes: Bytes, name: string, url?: URL, path: string}} ModelFile */

const OPENING_BRACE = 0x7b;
const MOST_RESERVED_BYTES = 1 << 30;

/** No ONNX model starts as JSON does. @param {Uint8Array} start */
export function isExported(start) {
  return start[0] === OPENING_BRACE;
}

/**
 * The model, and then its external data. `watch` sees each chunk of the model as it arrives, and may throw.
 * @param {ModelSource} model @param {Options} options @param {(chunk: Bytes, offset: number, name: string) => void} watch
 * @returns {Promise<ModelFile[]>}
 */
export async function readModelFiles(model, { externalData = [], onProgress }, watch) {
  const external = externalData.map((each) => (typeof each === "string" ? { path: each, data: each } : each));
  const given = [{ path: "", data: model }, ...external];
  const opened = await Promise.all(given.map(({ data }) => open(data)));
  const total = opened.every(({ size }) => size) ? opened.reduce((sum, { size }) => sum + size, 0) : 0;
  let loaded = 0;
  return Promise.all(
    opened.map(async ({ chunks, size, name, url }, place) => {
      let [bytes, length] = [new Uint8Array(Math.min(size, MOST_RESERVED_BYTES)), 0];
      for await (const chunk of chunks) {
        if (!place) watch(chunk, length, name);
        if (length + chunk.length > bytes.length) bytes = resized(bytes, Math.max(2 * length, length + chunk.length));
        bytes.set(chunk, length);
        [length, loaded] = [length + chunk.length, loaded + chunk.length];
        onProgress?.({ stage: "model", loaded, total });
      }
      return { bytes: resized(bytes, length), name, url, path: given[place].path.replace(/^\.\//, "") };
    }),
  );
}

/** The first half of the SHA-256, as `parts.digest` gives it. Only a secure page can compute it. @param {Bytes} bytes */
export async function digestOf(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes), 0, 16);
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * The size is 0 if it is not known.
 * @param {ModelSource} source @returns {Promise<{chunks: AsyncIterable<Bytes> | Bytes[], size: number, name: string, url?: URL}>}
 */
async function open(source) {
  if (typeof source === "string" || source instanceof URL) {
    const url = await resolveAddress(source);
    const [response, name] = [await request(url), url.protocol === "data:" ? "the model" : String(url)];
    // A compressed response states its length before it is unpacked.
    const size = response.headers.has("Content-Encoding") ? 0 : Number(response.headers.get("Content-Length"));
    return { chunks: chunksOf(response, name), size, name, url };
  }
  const name = "the model given as bytes";
  if (source instanceof Blob) return { chunks: chunksOf(new Response(source), name), size: source.size, name };
  const isBuffer = /ArrayBuffer$/.test(Object(source)[Symbol.toStringTag]);
  const view = isBuffer ? new Uint8Array(/** @type {ArrayBuffer} */ (source)) : source;
  if (!ArrayBuffer.isView(view)) {
    throw invalidArgument("a model, or its external data, is given as a URL, as bytes or as a Blob.");
  }
  return { chunks: [/** @type {Bytes} */ (viewBytes(view))], size: view.byteLength, name };
}

/** @param {Bytes} bytes @param {number} length */
function resized(bytes, length) {
  if (length === bytes.length) return bytes;
  const copy = new Uint8Array(length);
  copy.set(bytes.subarray(0, length));
  return copy;
}
