// Element types, and their data as users hold it and as kernels do.

/** @import { Bytes } from "./internal.mjs" */

const BYTE_SIZED = "bool uint4 int2 uint2 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e8m0fnu";
const FLOAT8 = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz";

/** Where types share an array, the first is the one that the array stands for. @type {Map<string, any>} */
export const ARRAYS = new Map([
  ...Object.entries({
    float32: Float32Array,
    float64: Float64Array,
    int8: Int8Array,
    int16: Int16Array,
    int32: Int32Array,
    int64: BigInt64Array,
    uint8: Uint8Array,
    uint16: Uint16Array,
    uint32: Uint32Array,
    uint64: BigUint64Array,
    float16: globalThis.Float16Array ?? Uint16Array,
    bfloat16: Uint16Array,
    int4: Int8Array,
    complex64: Float32Array,
    complex128: Float64Array,
  }),
  ...`${BYTE_SIZED} ${FLOAT8}`.split(" ").map((type) => /** @type {const} */ ([type, Uint8Array])),
]);

/** Whether a Tensor holds two to a byte. Kernels hold one. @param {string} type */
export function isPacked(type) {
  return type === "int4" || type === "uint4";
}

/** Of a Tensor's data. @param {string} type @param {number} size */
export function dataLength(type, size) {
  return isPacked(type) ? Math.ceil(size / 2) : type.startsWith("complex") ? 2 * size : size;
}

/** @param {readonly number[]} dims */
export function volume(dims) {
  return dims.reduce((product, size) => product * size, 1);
}

/** In a kernel's memory. @param {string} type @param {readonly number[]} dims @returns {number} */
export function bytesOf(type, dims) {
  return volume(dims) * ARRAYS.get(type).BYTES_PER_ELEMENT;
}

/** @param {number} size @param {number} unit */
export function roundUp(size, unit) {
  return Math.ceil(size / unit) * unit;
}

/** @param {ArrayBufferView} array */
export function viewBytes(array) {
  return new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
}

/** A copy. @param {string} type @param {ArrayBufferView} array @param {number} count @returns {Bytes} */
export function toKernelBytes(type, array, count) {
  const bytes = viewBytes(array);
  if (type === "bool") return bytes.map((byte) => (byte ? 1 : 0));
  if (!isPacked(type)) return bytes.slice();
  return new Uint8Array(count).map((_, place) => (bytes[place >> 1] >> (4 * (place & 1))) & 15);
}

/** It may be a view. @param {string} type @param {Bytes} bytes */
export function fromKernelBytes(type, bytes) {
  const Elements = ARRAYS.get(type);
  if (!isPacked(type)) return new Elements(bytes.buffer, bytes.byteOffset, bytes.length / Elements.BYTES_PER_ELEMENT);
  const length = Math.ceil(bytes.length / 2);
  return Elements.from({ length }, (/** @type {unknown} */ _, /** @type {number} */ place) => {
    return (bytes[2 * place] & 15) | (bytes[2 * place + 1] << 4);
  });
}
