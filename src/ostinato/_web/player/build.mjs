// What a build holds. Its entry, which `entry.py` writes, fills this in.

/** @import { StoredFile } from "./format.mjs" */
/** @import { Device, Options, Source } from "./internal.mjs" */
/** @import { ModelSource } from "./ostinato.mjs" */

/**
 * @typedef {object} Compiler
 * @property {string} fingerprint It changes whenever the compiler does.
 * @property {StoredFile[]} files The worker is handed these.
 * @property {[string, string][]} libraries The path at which Python finds each, and its file.
 */

/**
 * An .onnx file that the build was made from.
 * @typedef {object} KnownModel
 * @property {string} file What it was compiled to.
 * @property {number} bytes
 * @property {string} digest
 * @property {[string, string][]} external The path and the digest of each file of its external data.
 */

/**
 * @typedef {object} Build
 * @property {string} name
 * @property {Compiler} [compiler] The full build's.
 * @property {KnownModel[]} [models] A reduced build's.
 * @property {Record<string, (named: boolean) => Promise<Device>>} providers One that is not `named` is the default,
 *   and takes only real hardware.
 * @property {(model: ModelSource, options: Options) => Promise<Source>} openModel
 * @property {Record<string, URL>} files Each is spelled out, so that a bundler finds it, and may move it.
 */

export const BUILD = /** @type {Build} */ ({});
