/** @type {typeof import("./ostinato.mjs").env} */
export const env = { logLevel: "warning", wasm: {}, webgpu: {} };

/** @param {string} message */
export function warn(message) {
  if (env.logLevel !== "error" && env.logLevel !== "fatal") console.warn(`ostinato: ${message}`);
}
