// Checks a run's inputs against what the model declares, and takes a copy of them.

import { bytesOf, roundUp, toKernelBytes, volume } from "./dtypes.mjs";
import { invalidArgument, listed } from "./errors.mjs";
import { COPY_SRC } from "./readback.mjs";
import { arrayName, sealedContents, Tensor } from "./tensor.mjs";

/** @import { Signature, TensorType, ValueType } from "./format.mjs" */
/** @import { Dense, Value } from "./internal.mjs" */

const MAX_RANK = 32;
const MAX_AXIS = 2 ** 31 - 1;

/** @param {Signature} signature @param {any} feeds @returns {Map<string, Value>} */
export function acceptFeeds({ inputs, defaults }, feeds) {
  if (typeof feeds !== "object" || !feeds || Array.isArray(feeds) || isTensor(feeds)) {
    throw invalidArgument("the feeds are an object that has each input's tensor under its name.");
  }
  const types = new Map([...inputs, ...defaults].map(({ name, type }) => [name, type]));
  /** @type {Map<string, Value>} */
  const accepted = new Map(inputs.filter(({ type }) => type?.kind === "optional").map(({ name }) => [name, null]));
  for (const [name, value] of Object.entries(feeds)) {
    const type = types.get(name);
    if (type === undefined) {
      throw invalidArgument(`the model has no input '${name}'. Its inputs are ${listed(types.keys())}.`);
    }
    if (value !== null && value !== undefined) accepted.set(name, acceptValue(`input '${name}'`, value, type));
  }
  const missing = inputs.map(({ name }) => name).filter((name) => !accepted.has(name));
  if (missing.length) throw invalidArgument(`the feeds lack the input ${listed(missing)}.`);
  return accepted;
}

/** The shape of each input that is declared a tensor. @param {Signature} signature @param {Map<string, Value>} feeds */
export function shapesOf({ inputs }, feeds) {
  const containers = new Set(inputs.filter(({ type }) => type && type.kind !== "tensor").map(({ name }) => name));
  return new Map([...feeds].map(([name, x]) => [name, containers.has(name) ? null : /** @type {Dense} */ (x).dims]));
}

/**
 * With a scalar for each tensor of one element that is fed as one, or null if there are none.
 * @param {Signature} signature @param {Map<string, Value>} feeds @returns {Map<string, Value> | null}
 */
export function withScalars({ inputs }, feeds) {
  const scalars = inputs.flatMap(({ name, type }) => {
    const feed = /** @type {Dense} */ (feeds.get(name));
    const isWrapped =
      type?.kind === "tensor" && type.shape?.length === 0 && feed.dims.length && volume(feed.dims) === 1;
    return isWrapped ? [/** @type {const} */ ([name, { ...feed, dims: [] }])] : [];
  });
  return scalars.length ? new Map([...feeds, ...scalars]) : null;
}

/** Those of another build, or of onnxruntime, count too. @param {any} value */
export function isTensor(value) {
  return typeof value?.type === "string" && Array.isArray(value.dims);
}

/** @param {string} subject @param {GPUBuffer} buffer @param {number} bytes @param {number} usage */
export function checkBuffer(subject, buffer, bytes, usage) {
  if (!(buffer.size >= roundUp(bytes, 4))) {
    throw invalidArgument(`${subject} needs ${roundUp(bytes, 4)} bytes, but its GPU buffer has ${buffer.size}.`);
  }
  if (!(buffer.usage & usage)) {
    const name = usage === COPY_SRC ? "COPY_SRC" : "COPY_DST";
    throw invalidArgument(`the GPU buffer of ${subject} lacks GPUBufferUsage.${name}. Create it with that.`);
  }
}

/** @param {string} subject @param {any} value @param {ValueType | null} declared @returns {Value} */
function acceptValue(subject, value, declared) {
  if (!declared || declared.kind === "tensor") return acceptTensor(subject, value, declared);
  const { kind, element } = declared;
  if (kind === "optional") return acceptValue(subject, value, element);
  if (kind === "map" && value instanceof Map) return { keys: [...value.keys()], values: [...value.values()] };
  if (kind === "sequence" && Array.isArray(value)) {
    // As in onnxruntime, the shape that is declared for an element binds nobody.
    const anyShape = element.kind === "tensor" ? { ...element, shape: null } : element;
    return value.map((item, place) => acceptValue(`${subject}[${place}]`, item, anyShape));
  }
  throw invalidArgument(`the model takes a ${kind} as ${subject}. Pass ${kind === "map" ? "a Map" : "an array"}.`);
}

/** @param {string} subject @param {any} tensor @param {TensorType | null} declared @returns {Dense} */
function acceptTensor(subject, tensor, declared) {
  if (!isTensor(tensor)) {
    throw invalidArgument(`${subject} is ${arrayName(tensor)}, not a tensor. Pass new Tensor(type, data, dims).`);
  }
  const [dtype, dims] = [tensor.type, [...tensor.dims]];
  if (declared && dtype !== declared.dtype) {
    throw invalidArgument(`${subject} is ${dtype}, but the model takes ${declared.dtype}.`);
  }
  checkShape(subject, dims, declared?.shape ?? []);
  if (tensor.location === "none") throw invalidArgument(`${subject} has been disposed.`);
  const contents = sealedContents(tensor);
  if (contents) return contents;
  if (tensor.location === "gpu-buffer") {
    checkBuffer(subject, tensor.gpuBuffer, bytesOf(dtype, dims), COPY_SRC);
    return { dtype, dims, data: [], onGpu: { gpuBuffer: tensor.gpuBuffer, download: () => tensor.getData() } };
  }
  // Its fields may have changed since it was made, or its buffer may have gone to a worker.
  const { data } = new Tensor(dtype, tensor.data, dims);
  return { dtype, dims, data: dtype === "string" ? [...data] : toKernelBytes(dtype, data, volume(dims)) };
}

/** @param {string} subject @param {number[]} dims @param {(number | string | null)[]} declared */
function checkShape(subject, dims, declared) {
  if (dims.length > MAX_RANK || dims.some((size) => size > MAX_AXIS)) {
    const limits = `the limit is ${MAX_RANK} on rank and ${MAX_AXIS} on an axis`;
    throw invalidArgument(`${subject} has the shape [${dims.join(", ")}], and ${limits}. Run it in parts.`);
  }
  // As in onnxruntime, an input that is declared a scalar takes any shape.
  if (!declared.length) return;
  const axis = declared.findIndex((size, axis) => typeof size === "number" && size >= 0 && size !== dims[axis]);
  if (dims.length === declared.length && axis < 0) return;
  const problem = dims.length === declared.length ? `size ${dims[axis]} on axis ${axis}` : `rank ${dims.length}`;
  const wanted = declared.map((size) => size ?? "?").join(", ");
  throw invalidArgument(
    `${subject} has ${problem}: its shape is [${dims.join(", ")}], but the model takes [${wanted}].`,
  );
}
