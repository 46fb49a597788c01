// Takes values to and from harness.py.

const ARRAYS = { bool: Uint8Array, float16: Uint16Array, int64: BigInt64Array, uint64: BigUint64Array };

export function decode(value, Tensor) {
  if (Array.isArray(value)) return value.map((item) => decode(item, Tensor));
  if (typeof value !== "object" || !value) return value;
  const { tensor: type, dims, data } = value;
  if (!type) return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, decode(item, Tensor)]));
  if (type === "string") return new Tensor(type, data, dims);
  const Elements = ARRAYS[type] ?? globalThis[`${type[0].toUpperCase()}${type.slice(1)}Array`];
  return new Tensor(type, new Elements(Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0)).buffer), dims);
}

export async function encode(value) {
  if (Array.isArray(value)) return Promise.all(value.map(encode));
  if (typeof value !== "object" || !value) return value ?? null;
  if (value instanceof Map) return { map: [...value] };
  if (!value.getData) return Object.fromEntries(await encode(Object.entries(value)));
  const data = await value.getData();
  if (value.type === "string") return { tensor: "string", dims: value.dims, data };
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  const letters = Array.from(bytes, (byte) => String.fromCharCode(byte));
  return { tensor: value.type, dims: value.dims, data: btoa(letters.join("")) };
}

/** The error of a promise that rejects, or of a function that throws, as text. */
export async function failure(action) {
  try {
    await (typeof action === "function" ? action() : action);
    return "no error";
  } catch (error) {
    return String(error);
  }
}
