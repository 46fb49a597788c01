// Hands a run's outputs to the caller.

import { bytesOf, fromKernelBytes, isPacked, viewBytes } from "./dtypes.mjs";
import { invalidArgument } from "./errors.mjs";
import { checkBuffer } from "./feeds.mjs";
import { COPY_DST } from "./readback.mjs";
import { sealedTensor, Tensor } from "./tensor.mjs";

/** @import { Dense, Device, Value } from "./internal.mjs" */
/** @import { Rows } from "./rows.mjs" */
/** @import { OnGpu } from "./tensor.mjs" */

/** Where an output goes: into this tensor, or into a new one in that place. @typedef {Tensor | string} Destination */

/** @param {Value} value @returns {unknown} */
export function toOnnxValue(value) {
  if (!value) return null;
  if (Array.isArray(value)) return value.map(toOnnxValue);
  if ("keys" in value) return new Map(value.keys.map((key, place) => [key, value.values[place]]));
  const { dtype, dims, data } = value;
  return new Tensor(dtype, Array.isArray(data) ? [...data] : fromKernelBytes(dtype, data.slice()), dims);
}

/** @param {Device} device @param {string} name @param {Omit<Dense, "data"> | null} output @param {Tensor} tensor */
export function requireFit(device, name, output, tensor) {
  const subject = `output '${name}'`;
  if (!output) throw invalidArgument(`${subject} is no numeric tensor, so it cannot fill one. Fetch it by name.`);
  const { dtype, dims } = output;
  if (dtype !== tensor.type || dims.join() !== tensor.dims.join()) {
    throw invalidArgument(
      `${subject} is ${dtype} of shape [${dims}], but the tensor for it is ${tensor.type} of shape [${tensor.dims}].`,
    );
  }
  if (tensor.location === "none") throw invalidArgument(`the tensor for ${subject} has been disposed.`);
  if (tensor.location !== "gpu-buffer") return;
  if (!device.copyToBuffer) throw invalidArgument(`the tensor for ${subject} is on the GPU, but the session is not.`);
  checkBuffer(subject, tensor.gpuBuffer, bytesOf(dtype, dims), COPY_DST);
}

/**
 * Starts a copy out of the arena. What it returns gives the tensor, once the device has finished.
 * @param {Device} device @param {unknown} memory @param {Omit<Dense, "data">} output @param {Destination} destination
 * @returns {() => Tensor}
 */
export function send(device, memory, { dtype, dims, prefix }, destination) {
  const [bytes, rows] = [bytesOf(dtype, dims), prefix?.whole.rows(dims)];
  if (destination === "gpu-buffer" && device.createBuffer && !isPacked(dtype)) {
    const sealed = (/** @type {OnGpu} */ onGpu) => sealedTensor({ dtype, dims, data: [], onGpu, prefix });
    if (prefix) return () => sealed(prefix.whole.onGpu(dims));
    const tensor = sealed(copyToNewBuffer(device, memory, dtype, dims));
    return () => tensor;
  }
  if (typeof destination === "string") {
    const [data, keepRows] = prefix ? [[], prefix.whole.mirror(dims)] : [device.read(memory, bytes)];
    return () => {
      keepRows?.();
      return sealedTensor({ dtype, dims, data, prefix });
    };
  }
  if (destination.location === "gpu-buffer") {
    device.copyToBuffer?.(memory, destination.gpuBuffer, bytes, rows);
    return () => destination;
  }
  const contents = device.read(memory, bytes, rows);
  return () => {
    viewBytes(destination.data).set(viewBytes(fromKernelBytes(dtype, contents)));
    return destination;
  };
}

/** @param {Device} device @param {unknown} memory @param {string} dtype @param {readonly number[]} dims @param {Rows} [rows] @returns {OnGpu} */
export function copyToNewBuffer(device, memory, dtype, dims, rows) {
  const bytes = bytesOf(dtype, dims);
  const { gpuBuffer, download } = /** @type {Required<Device>} */ (device).createBuffer(bytes);
  device.copyToBuffer?.(memory, gpuBuffer, bytes, rows);
  return {
    gpuBuffer,
    download: async () => fromKernelBytes(dtype, await download()),
    dispose: () => gpuBuffer.destroy(),
  };
}
