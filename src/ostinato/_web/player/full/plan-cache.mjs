// Keeps a model's Plans in the browser's cache. Nothing that goes wrong there is an error: the entry is just missing.

import { BUILD } from "../build.mjs";
import { checksumOf } from "../download.mjs";
import { OstinatoError } from "../errors.mjs";
import { digestOf } from "../model-files.mjs";
import { toBlob } from "./blobs.mjs";

/** @import { Part, Signature } from "../format.mjs" */
/** @import { Bytes } from "../internal.mjs" */

/** @typedef {{signature: Signature, parts: Part[]} | {declined: string}} Index */

const CACHE_PREFIX = "ostinato-plans-";
const MOST_CACHES = 16;
// A cache's keys are URLs. None of these is ever fetched.
const KEY_PREFIX = "https://ostinato.invalid/";

/** Only a secure page has a cache. */
export function hasCache() {
  try {
    return Boolean(globalThis.caches && globalThis.crypto?.subtle);
  } catch {
    return false;
  }
}

/** Whether this compiler has stored nothing, as on a first visit. */
export async function isCacheEmpty() {
  return !(await caches.keys().catch(() => [])).some((name) => name.startsWith(ownPrefix()));
}

function ownPrefix() {
  return `${CACHE_PREFIX}${BUILD.compiler?.fingerprint}-`;
}

/** The compiler leaves out those of its weights. @param {Index} index @param {Map<string, Bytes>} files */
async function addChecksums(index, files) {
  for (const file of "parts" in index ? index.parts.flatMap(({ weightFiles }) => weightFiles) : []) {
    file.checksum ??= await checksumOf(/** @type {Bytes} */ (files.get(file.name)));
  }
}

export class PlanCache {
  #name;

  /** @param {unknown} identity All that the Plans depend on, besides the compiler. */
  static async of(identity) {
    return new PlanCache(ownPrefix() + (await digestOf(new TextEncoder().encode(JSON.stringify(identity)))));
  }

  /** @param {string} name */
  constructor(name) {
    this.#name = name;
  }

  /** @returns {Promise<Index | null>} */
  index() {
    return this.file("index.json")
      .then((response) => response.json())
      .catch(() => null);
  }

  /** @param {string} name */
  async file(name) {
    const response = await caches.match(KEY_PREFIX + name, { cacheName: this.#name }).catch(() => null);
    if (!response) throw new OstinatoError("NoSuchFile", `${name} has left the browser's cache.`);
    return response;
  }

  /** The index comes last, so it never lists what is not there. @param {Index} index @param {Map<string, Bytes>} files */
  async store(index, files) {
    try {
      const others = (await caches.keys()).filter((name) => name.startsWith(CACHE_PREFIX) && name !== this.#name);
      await Promise.all(others.slice(0, 1 - MOST_CACHES).map((name) => caches.delete(name)));
      const cache = await caches.open(this.#name);
      const put = async (/** @type {[string, Bytes]} */ [name, bytes]) =>
        cache.put(KEY_PREFIX + name, new Response(await toBlob(bytes)));
      await Promise.all([...[...files].map(put), addChecksums(index, files)]);
      await cache.put(`${KEY_PREFIX}index.json`, Response.json(index));
    } catch {
      await caches.delete(this.#name).catch(() => {});
    }
  }
}
