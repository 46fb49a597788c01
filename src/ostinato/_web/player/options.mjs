// Reads what `create` and `run` are given.

import { invalidArgument, listed } from "./errors.mjs";
import { isTensor } from "./feeds.mjs";

/** @import { Declaration, Signature } from "./format.mjs" */
/** @import { Options } from "./internal.mjs" */
/** @import { InferenceSession } from "./ostinato.mjs" */
/** @import { Destination } from "./results.mjs" */

const LOCATIONS = ["cpu", "cpu-pinned", "gpu-buffer"];

/** onnxruntime takes these as text too. @param {string} name @param {unknown} value @param {number} least */
export function integerOption(name, value, least) {
  if (/^-?\d{1,15}$/.test(String(value)) && Number(value) >= least) return Number(value);
  throw invalidArgument(`${name} is ${value}, but it takes a whole number of at least ${least}.`);
}

/** @param {Options} options */
export function providerNames({ executionProviders = [] }) {
  if (!Array.isArray(executionProviders)) throw invalidArgument('executionProviders is an array, such as ["wasm"].');
  const names = executionProviders.map((each) => String(each?.name ?? each));
  return names.map((name) => (name === "cpu" ? "wasm" : name));
}

/** @param {Options} options @returns {Map<string, number>} */
export function dimensionOverrides({ freeDimensionOverrides = {} }) {
  const entries = Object.entries(freeDimensionOverrides);
  return new Map(entries.map(([name, size]) => [name, integerOption(`the free dimension '${name}'`, size, 0)]));
}

/** With sizes in the place of the names of free dimensions. @param {Signature} signature @param {Map<string, number>} sizes */
export function fixedSignature({ inputs, defaults, outputs }, sizes) {
  /** @param {Declaration} declaration @returns {Declaration} */
  const fix = ({ name, type }) => {
    if (type?.kind !== "tensor" || !type.shape) return { name, type };
    const shape = type.shape.map((size) => (typeof size === "string" ? (sizes.get(size) ?? size) : size));
    return { name, type: { ...type, shape } };
  };
  return { inputs: inputs.map(fix), defaults, outputs: outputs.map(fix) };
}

/** @param {Declaration} declaration @returns {InferenceSession.ValueMetadata} */
export function metadataOf({ name, type }) {
  if (type?.kind !== "tensor") return { name, isTensor: false };
  const shape = (type.shape ?? []).map((size) => size ?? "");
  return { name, isTensor: true, type: /** @type {any} */ (type.dtype), shape };
}

/** @param {Options} options @param {readonly string[]} outputs @returns {Map<string, string>} */
export function outputLocations({ preferredOutputLocation: preferred = "cpu" }, outputs) {
  const given = typeof preferred === "string" ? outputs.map((name) => [name, preferred]) : Object.entries(preferred);
  const locations = new Map(outputs.map((name) => [name, "cpu"]));
  for (const [name, location] of given) {
    if (!LOCATIONS.includes(location)) {
      throw invalidArgument(`preferredOutputLocation is '${location}', but it takes ${listed(LOCATIONS)}.`);
    }
    // As in onnxruntime, a name that is no output's is ignored.
    if (locations.has(name)) locations.set(name, location);
  }
  return locations;
}

/** As in onnxruntime, an object is the fetches if it has an output's name. @param {any} value @param {Map<string, string>} locations */
export function isFetches(value, locations) {
  if (Array.isArray(value)) return true;
  return Object.entries(value ?? {}).some(([name, x]) => isTensor(x) || (x === null && locations.has(name)));
}

/** @param {any} fetches @param {Map<string, string>} locations @returns {Map<string, Destination>} */
export function destinationsOf(fetches, locations) {
  const given = Array.isArray(fetches) ? fetches.map((name) => [name, null]) : Object.entries(fetches ?? {});
  if (!given.length) return locations;
  return new Map(
    given.map(([name, tensor]) => {
      requireOutput(name, locations);
      if (tensor && !isTensor(tensor)) throw invalidArgument(`what is fetched for '${name}' is null or a tensor.`);
      return [name, tensor || locations.get(name)];
    }),
  );
}

/** @param {string} name @param {Map<string, string>} outputs */
function requireOutput(name, outputs) {
  if (outputs.has(name)) return;
  throw invalidArgument(`the model has no output '${name}'. Its outputs are ${listed(outputs.keys())}.`);
}
