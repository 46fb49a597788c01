// Opens the "wasm" provider, as `env.wasm` asks and as far as the engine allows.

import { env, warn } from "../env.mjs";
import { invalidArgument, messageOf, OstinatoError } from "../errors.mjs";
import { nodeModule } from "../node.mjs";
import { integerOption } from "../options.mjs";
import { WasmDevice } from "./device.mjs";
import { openProxy } from "./proxy.mjs";

// Modules of one function: with `i8x16.popcnt`, and with `f32x4.relaxed_madd`.
const PROBE_HEAD = [0, 97, 115, 109, 1, 0, 0, 0, 1, 6, 1, 96, 1, 123, 1, 123, 3, 2, 1, 0];
const SIMD_PROBE = [...PROBE_HEAD, 10, 8, 1, 6, 0, 32, 0, 253, 98, 11];
const RELAXED_PROBE = [...PROBE_HEAD, 10, 13, 1, 11, 0, 32, 0, 32, 0, 32, 0, 253, 133, 2, 11];
const DEFAULT_THREADS = 4;
const MOST_THREADS = 64;

export async function openWasm() {
  if (!globalThis.WebAssembly?.validate(Uint8Array.from(SIMD_PROBE))) {
    throw new OstinatoError("Unavailable", "this engine has no WebAssembly with SIMD.");
  }
  const features = WebAssembly.validate(Uint8Array.from(RELAXED_PROBE)) ? ["relaxed"] : [];
  const threads = await threadCount();
  env.wasm.numThreads = threads;
  try {
    if (env.wasm.proxy) return await openProxy(features, threads);
  } catch (error) {
    warn(`runs on the calling thread, in spite of env.wasm.proxy: ${messageOf(error)}.`);
  }
  return new WasmDevice(features, threads);
}

async function threadCount() {
  const wanted = integerOption("env.wasm.numThreads", env.wasm.numThreads ?? 0, 0);
  if (wanted > MOST_THREADS)
    throw invalidArgument(`env.wasm.numThreads is ${wanted}, and the most is ${MOST_THREADS}.`);
  if (globalThis.location && !globalThis.crossOriginIsolated) {
    const headers = "Cross-Origin-Opener-Policy: same-origin and Cross-Origin-Embedder-Policy: require-corp";
    if (wanted > 1) warn(`runs on one thread, not ${wanted}. For more, serve the page with ${headers}.`);
    return 1;
  }
  const cores = globalThis.navigator?.hardwareConcurrency ?? (await nodeModule("os")).availableParallelism();
  return wanted || Math.min(cores, DEFAULT_THREADS);
}
