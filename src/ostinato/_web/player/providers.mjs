// Finds the provider that runs a model, and says why the others do not.

import { BUILD } from "./build.mjs";
import { CompiledModel } from "./compiled-model.mjs";
import { warn } from "./env.mjs";
import { Declined, isNamed, messageOf, OstinatoError } from "./errors.mjs";

/** @import { Source } from "./internal.mjs" */

/**
 * Tries each in turn, or with no names, all that the build has. What WebGPU cannot compute goes to WebAssembly.
 * @param {Source} source @param {string[]} names @param {Map<string, string>} declined Gains each one's reason.
 */
export async function openCompiledModel(source, names, declined) {
  const waiting = new Set(names.length ? names : Object.keys(BUILD.providers));
  let refusal;
  for (const name of waiting) {
    try {
      const compiled = await openOn(source, name, names.length > 0);
      if (names.length || refusal) for (const each of declined) warn(`runs on ${name}, not on ${each.join(": ")}.`);
      return compiled;
    } catch (error) {
      if (error instanceof Declined) {
        if (name === "wasm") throw error;
        refusal = error;
        waiting.add("wasm");
      } else if (!isNamed(error, "Unavailable")) throw error;
      declined.set(name, messageOf(error));
    }
  }
  const reasons = [...declined].map(([name, reason]) => `${name}: ${reason}.`);
  throw new OstinatoError(refusal ? "NotImplemented" : "Fail", `no provider can run the model. ${reasons.join(" ")}`);
}

/** @param {Source} source @param {string} name @param {boolean} isAskedFor */
async function openOn(source, name, isAskedFor) {
  if (source.declined && Object.hasOwn(source.declined, name)) throw new Declined(source.declined[name]);
  if (!Object.hasOwn(BUILD.providers, name)) {
    throw new OstinatoError("Unavailable", `${BUILD.name} has only ${Object.keys(BUILD.providers).join(" and ")}.`);
  }
  if (source.providers?.includes(name) === false)
    throw new OstinatoError("Unavailable", "the model was exported without it.");
  const compiled = new CompiledModel(await BUILD.providers[name](isAskedFor), source);
  try {
    await source.fill(compiled);
    return compiled;
  } catch (error) {
    compiled.device.release();
    throw error;
  }
}
