// Copies and hashes large files in slices, which leave the page its turn.

import { digestOf } from "../model-files.mjs";
import { SLICE_BYTES, slicesOf } from "../pacer.mjs";

/** @import { Bytes } from "../internal.mjs" */

/** @param {Bytes} bytes */
export async function toBlob(bytes) {
  const parts = [];
  for await (const [slice] of slicesOf(bytes)) parts.push(new Blob([slice]));
  return new Blob(parts);
}

/** @param {Blob} blob */
export async function contentsOf(blob) {
  return new Uint8Array(await blob.arrayBuffer());
}

/** One for each slice, since a browser copies what it hashes before it returns. @param {Bytes | Blob} file */
export async function digestsOf(file) {
  const digests = [];
  for (let start = 0; start < (file instanceof Blob ? file.size : file.length); start += SLICE_BYTES) {
    const slice = file.slice(start, start + SLICE_BYTES);
    digests.push(await digestOf(slice instanceof Blob ? await contentsOf(slice) : slice));
  }
  return digests;
}
