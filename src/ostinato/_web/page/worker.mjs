// Makes the inputs and times the model, off the page's thread.

import { ARRAYS, dataLength, isPacked, volume } from "../player/dtypes.mjs";
import { shapeText } from "./dom.mjs";

/** @import * as Player from "../player/ostinato.mjs" */
/** @import { Demo, Outcome, Recipe, Report } from "./demo.mjs" */
/** @typedef {Pick<Demo, "entry" | "model" | "externalData"> & {provider: string, feed: Recipe[]}} Request */

const MOST_RUNS = 100;
const MILLISECONDS_OF_RUNS = 2000;
const VALUES_SHOWN = 4;
const STAGES = {
  model: "downloading the model",
  weights: "loading the weights",
  compiler: "starting the compiler",
  compile: "compiling",
};

/** By provider. @type {Map<string, Player.InferenceSession>} */
const sessions = new Map();

/** @param {Report} message */
function report(message) {
  postMessage(message);
}

/** @param {Player.InferenceSession.Progress} progress */
function onProgress({ stage, loaded, total }) {
  const isOver = stage === "weights" && loaded === total;
  if (isOver) report({ status: "preparing the kernels" });
  else report({ status: STAGES[stage], fraction: total > 1 && loaded < total ? loaded / total : undefined });
}

/** Integers are 1, which is valid as a token, a mask and a length. @param {Recipe} recipe */
function dataOf({ name, type, dims, data, fill }) {
  if (type === "string") return data ?? Array(volume(dims)).fill(fill ?? "text");
  const Elements = ARRAYS.get(type);
  if (typeof data === "string") return new Elements(Uint8Array.from(atob(data), (x) => x.charCodeAt(0)).buffer);
  const elements = new Elements(dataLength(type, volume(dims)));
  if (Elements.name.startsWith("Float")) {
    // The same numbers each time, so that the providers' outputs can be compared. The first is 1, which suits a scale.
    return fill ? elements.fill(fill) : elements.map((/** @type {0} */ _, /** @type {number} */ i) => Math.cos(i * i));
  }
  if (!type.includes("float")) return elements.fill(isPacked(type) ? 0x11 * (Number(fill ?? 1) & 15) : (fill ?? "1"));
  if (!fill || Number(fill) === 0) return elements;
  throw new RangeError(`input '${name}' is ${type}, of which this page makes only zeros.`);
}

/** @template T @param {() => Promise<T>} action @returns {Promise<[T, number]>} */
async function timed(action) {
  const start = performance.now();
  return [await action(), performance.now() - start];
}

/** @param {[string, any]} output */
function described([name, value]) {
  if (!value?.dims) return { name, type: Array.isArray(value) ? "sequence" : value ? "map" : "none", values: "" };
  const first = [...value.data.slice(0, VALUES_SHOWN)];
  const shown = first.map((each) => (typeof each === "number" ? Number(each.toPrecision(4)) : each));
  const values = shown.join(", ") + (value.size > VALUES_SHOWN ? ", …" : "");
  return { name, type: `${value.type} ${shapeText(value.dims)}`, values };
}

/** @param {Player.InferenceSession} session @param {string} provider @param {typeof Player.env} env */
function deviceText(session, provider, { wasm: { numThreads }, webgpu }) {
  if (session.provider !== provider) return `ran on ${session.provider}: ${session.declined[provider]}`;
  if (provider === "wasm") return `${numThreads} thread${numThreads === 1 ? "" : "s"}`;
  const { vendor, architecture, isFallbackAdapter } = webgpu.device?.adapterInfo ?? {};
  return isFallbackAdapter ? "in software, far slower than a GPU" : [vendor, architecture].join(" ");
}

/** @param {Request} request @returns {Promise<Outcome>} */
async function measure({ entry, model, externalData, provider, feed: recipes }) {
  if (provider === "webgpu" && !(await navigator.gpu?.requestAdapter())) {
    return { unavailable: "This browser offers no WebGPU adapter." };
  }
  /** @type {typeof Player} */
  const { InferenceSession, Tensor, env } = await import(`./${entry}`);
  const [kept, options] = [sessions.get(provider), { executionProviders: [provider], externalData, onProgress }];
  const [session, loading] = kept ? [kept] : await timed(() => InferenceSession.create(model, options));
  sessions.set(provider, session);
  const device = () => deviceText(session, provider, env);
  report({ status: `first run${session.provider === "webgpu" ? `, which builds its shaders (${device()})` : ""}` });
  const feed = Object.fromEntries(recipes.map((each) => [each.name, new Tensor(each.type, dataOf(each), each.dims)]));
  const [outputs, first] = await timed(() => session.run(feed));
  const shown = Object.entries(outputs).map(described);
  report({ status: "timing further runs" });
  const [times, end] = [/** @type {number[]} */ ([]), performance.now() + MILLISECONDS_OF_RUNS];
  do times.push((await timed(() => session.run(feed)))[1]);
  while (times.length < MOST_RUNS && performance.now() < end);
  const median = times.sort((a, b) => a - b)[times.length >> 1];
  return { measured: { device: device(), loading, first, median, runs: times.length, outputs: shown } };
}

globalThis.onmessage = async (/** @type {MessageEvent<Request>} */ { data }) => {
  try {
    report(await measure(data));
  } catch (error) {
    const { name, message } = /** @type {Error} */ (error);
    // A lost device needs a new session.
    if (name === "EPFail") {
      await sessions.get(data.provider)?.release();
      sessions.delete(data.provider);
    }
    report({ failure: message, isInput: ["InvalidArgument", "RangeError"].includes(name) || /memory/.test(message) });
  }
};
