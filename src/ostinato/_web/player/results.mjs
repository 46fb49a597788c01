// Hands a run's outputs to the caller.

import { bytesOf, fromKernelBytes, isPacked, viewBytes } from "./dtypes.mjs";
import { invalidArgument } from "./errors.mjs";
import { checkBuffer } from "./feeds.mjs";
import { COPY_DST } from "./readback.mjs";
import { lazyTensor, Tensor } from "./tensor.mjs";

/** @import { Prefix } from "./growable.mjs" */
/** @import { Dense, Device, Value } from "./internal.mjs" */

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

/** @param {string} dtype @param {Prefix} prefix @param {Destination} destination */
export function sendPrefix(dtype, prefix, destination) {
  const tensor = lazyTensor(dtype, prefix);
  if (typeof destination === "string") return tensor;
  viewBytes(destination.data).set(viewBytes(tensor.data));
  return destination;
}

/**
 * Starts a copy out of the arena. What it returns gives the tensor, once the device has finished.
 * @param {Device} device @param {unknown} memory @param {Omit<Dense, "data">} output @param {Destination} destination
 * @returns {() => Tensor}
 */
export function send(device, memory, { dtype, dims }, destination) {
  const bytes = bytesOf(dtype, dims);
  if (destination === "gpu-buffer" && device.createBuffer && !isPacked(dtype)) {
    const { gpuBuffer, download } = device.createBuffer(bytes);
    destination = Tensor.fromGpuBuffer(gpuBuffer, {
      dataType: /** @type {any} */ (dtype),
      dims,
      download: async () => fromKernelBytes(dtype, await download()),
      dispose: () => gpuBuffer.destroy(),
    });
  }
  const tensor = typeof destination === "string" ? null : destination;
  if (tensor?.location === "gpu-buffer") {
    device.copyToBuffer?.(memory, tensor.gpuBuffer, bytes);
    return () => tensor;
  }
  const contents = device.read(memory, bytes);
  return () => {
    const data = fromKernelBytes(dtype, contents);
    if (tensor) viewBytes(tensor.data).set(viewBytes(data));
    return tensor ?? new Tensor(dtype, data, dims);
  };
}
