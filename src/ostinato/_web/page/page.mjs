// The page of `ostinato export-web --serve`: runs the model on each provider, and shows its timings.

/** @import * as Player from "../player/ostinato.mjs" */

const MOST_RUNS = 100;
const MILLISECONDS_OF_RUNS = 2000;
const VALUES_SHOWN = 4;
const STAGES = {
  model: "Downloading the model",
  weights: "Loading the weights",
  compiler: "Starting the compiler",
  compile: "Compiling",
};
/** By the end of a type's name. @type {Record<string, any>} */
const ELEMENTS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  uint8: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
};

const demo = await (await fetch("./demo.json")).json();
/** @type {typeof Player} */
const { InferenceSession, Tensor } = await import(`./${demo.entry}`);

/** @param {string} id @returns {any} */
function element(id) {
  return document.getElementById(id);
}

/** @param {string} table @param {unknown[]} cells */
function addRow(table, cells) {
  const row = element(table).insertRow();
  for (const cell of cells) row.insertCell().textContent = cell;
  return row;
}

/** @param {{type: Player.Tensor.Type, dims: number[], data: string | string[]}} sent */
function tensorOf({ type, dims, data }) {
  if (Array.isArray(data)) return new Tensor(type, data, dims);
  const Elements = Object.entries(ELEMENTS).find(([name]) => type.endsWith(name))?.[1] ?? Uint8Array;
  return new Tensor(type, new Elements(Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0)).buffer), dims);
}

/** @template T @param {() => Promise<T>} action @returns {Promise<[T, number]>} */
async function timed(action) {
  const start = performance.now();
  return [await action(), performance.now() - start];
}

/** @param {Player.OnnxValue} value */
function describe(value) {
  if (!(value instanceof Tensor)) return [Array.isArray(value) ? "sequence" : value ? "map" : "none", "", ""];
  const first = [...value.data.slice(0, VALUES_SHOWN)];
  const shown = first.map((each) => (typeof each === "number" ? Number(each.toPrecision(4)) : each));
  return [value.type, `[${value.dims.join(", ")}]`, shown.join(", ") + (value.size > VALUES_SHOWN ? ", …" : "")];
}

/** @param {string} provider */
async function measure(provider) {
  const onProgress = (/** @type {Player.InferenceSession.Progress} */ { stage, loaded, total }) => {
    element("status").textContent = `${STAGES[stage]} for ${provider}`;
    element("progress").value = total ? loaded / total : 0;
  };
  const options = { executionProviders: [provider], externalData: demo.externalData, onProgress };
  const [session, loading] = await timed(() => InferenceSession.create(demo.model, options));
  element("status").textContent = `Running on ${provider}`;
  const feed = Object.fromEntries(demo.feed.map((/** @type {any} */ [name, sent]) => [name, tensorOf(sent)]));
  const [outputs, first] = await timed(() => session.run(feed));
  const times = [];
  const end = performance.now() + MILLISECONDS_OF_RUNS;
  do times.push((await timed(() => session.run(feed)))[1]);
  while (times.length < MOST_RUNS && performance.now() < end);
  const median = times.sort((a, b) => a - b)[times.length >> 1];
  const name = session.provider === provider ? provider : `${session.provider}, since ${session.declined[provider]}`;
  addRow("timings", [name, ...[loading, first, median].map((time) => `${time.toFixed(1)} ms`), times.length]);
  for (const [output, value] of Object.entries(outputs)) addRow("outputs", [provider, output, ...describe(value)]);
  await session.release();
}

document.title = element("title").textContent = demo.title;
for (const provider of demo.providers) {
  await measure(provider).catch((error) => {
    addRow("timings", [provider, error.message]).cells[1].colSpan = 4;
  });
}
element("status").textContent = "Done";
element("progress").hidden = true;
