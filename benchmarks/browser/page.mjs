// What page.py does in a page, to any runtime with onnxruntime-web's interface.
// A value travels as null, as an array of values, or as a tensor's type, dims and data: strings, or bytes in base 64.

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  int4: Int8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

let runtime;
let session;

function toBytes(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

function toText({ buffer, byteOffset, byteLength }) {
  return btoa(Array.from(new Uint8Array(buffer, byteOffset, byteLength), (byte) => String.fromCharCode(byte)).join(""));
}

function received(value) {
  if (value === null || Array.isArray(value)) return value?.map(received) ?? null;
  const { type, dims, data } = value;
  const elements = type === "string" ? data : new (ARRAYS[type] ?? Uint8Array)(toBytes(data).buffer);
  return new runtime.Tensor(type, elements, dims);
}

function sent(value) {
  if (value === null || Array.isArray(value)) return value?.map(sent) ?? null;
  const { type, dims, data } = value;
  return { type, dims, data: type === "string" ? data : toText(data) };
}

function feedsOf(values) {
  return Object.fromEntries(Object.entries(values).map(([name, value]) => [name, received(value)]));
}

export async function open(bundle, { url, bytes }, provider, threads) {
  await session?.release();
  session = undefined;
  const start = performance.now();
  runtime = await import(bundle);
  runtime.env.wasm.numThreads = threads;
  session = await runtime.InferenceSession.create(url ?? toBytes(bytes), { executionProviders: [provider] });
  return { milliseconds: performance.now() - start, inputs: session.inputNames };
}

export async function run(values) {
  const feeds = feedsOf(values);
  const start = performance.now();
  const outputs = await session.run(feeds);
  return { milliseconds: performance.now() - start, outputs: session.outputNames.map((name) => sent(outputs[name])) };
}

/** The median milliseconds of runs made one after another. */
export async function burst(values, seconds) {
  const [feeds, times, stop] = [feedsOf(values), [], performance.now() + 1000 * seconds];
  while (times.length < 3 || performance.now() < stop) {
    const start = performance.now();
    await session.run(feeds);
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

export function stats() {
  return { host_nodes: session.stats().hostNodes };
}
