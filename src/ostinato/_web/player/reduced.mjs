// A model that was compiled when it was exported.

import { BUILD } from "./build.mjs";
import { chunksOf, openSource, request } from "./download.mjs";
import { invalidArgument, messageOf, OstinatoError } from "./errors.mjs";
import { fromFormat1 } from "./migration.mjs";

/** @import { Model } from "./format.mjs" */
/** @import { Options, Source } from "./internal.mjs" */
/** @import { ModelSource } from "./ostinato.mjs" */

const NEWEST_FORMAT = 2;
const OPENING_BRACE = 0x7b;

/** @param {ModelSource} model @param {Options} options */
export async function openReduced(model, options) {
  const { response, url, name } = await openSource(model);
  const chunks = [];
  for await (const chunk of chunksOf(response, name)) {
    if (!chunks.length && !isExported(chunk)) {
      const found = chunk[0] === "<".charCodeAt(0) ? "an HTML page, not a model.json" : "not a model.json";
      throw invalidArgument(
        `${name} is ${found}. This build, ${BUILD.name}, is reduced: it runs only the model.json that was exported ` +
          "with it. To load any .onnx file, use ostinato-full.mjs, which `ostinato export-web --full` writes.",
      );
    }
    chunks.push(chunk);
  }
  return exportedSource(await new Blob(chunks).text(), name, url, options);
}

/** No ONNX model starts as JSON does. @param {Uint8Array} start */
export function isExported(start) {
  return start[0] === OPENING_BRACE;
}

/** @param {string} text @param {string} name @param {URL | undefined} url @param {Options} options @returns {Source} */
export function exportedSource(text, name, url, options) {
  const model = parseModel(text, name);
  // A bundler moves a build's files apart, and then only the build knows where they are.
  const isOwn = !url || url.href === BUILD.files["model.json"]?.href;
  const locate = (/** @type {string} */ file) => {
    if (!url && !BUILD.files[file]) throw invalidArgument(`${name} is not this build's. Pass its URL instead.`);
    return (isOwn && BUILD.files[file]) || new URL(file, url);
  };
  return {
    declined: model.declined,
    isExported: true,
    async fill(compiled) {
      const { provider } = compiled.device;
      if (!model.providers[provider]) throw new OstinatoError("Unavailable", `${name} was exported without it.`);
      compiled.signature = model.signature;
      await compiled.add(
        model.providers[provider],
        (file, signal) => request(locate(file), signal),
        options.onProgress,
      );
    },
    async extend(_library, _example, reason) {
      throw invalidArgument(
        `this reduced build has no Plan for these inputs: ${messageOf(reason)}. Export the model again with such ` +
          "inputs as an example (--shape or --inputs), or load the .onnx file with ostinato-full.mjs.",
      );
    },
    async call({ origin }) {
      throw new OstinatoError("InvalidGraph", `${name} has the host node '${origin.name}', which no export writes.`);
    },
  };
}

/** @param {string} text @param {string} name @returns {Model} */
function parseModel(text, name) {
  let model;
  try {
    model = JSON.parse(text);
  } catch (error) {
    throw new OstinatoError("InvalidGraph", `${name} is damaged: ${messageOf(error)}. Copy it again.`);
  }
  if (model.format > NEWEST_FORMAT) {
    throw new OstinatoError(
      "InvalidGraph",
      `${name} is in format ${model.format}, and this player reads up to ${NEWEST_FORMAT}. Use the one exported with it.`,
    );
  }
  if (!(model.format >= 1 && model.signature && model.providers && model.declined)) {
    throw new OstinatoError("InvalidGraph", `${name} is not a model.json that \`ostinato export-web\` wrote.`);
  }
  return model.format === 1 ? fromFormat1(model) : model;
}
