// A model that was compiled when it was exported: its model.json, or the .onnx file that this stands for.

import { BUILD } from "./build.mjs";
import { request } from "./download.mjs";
import { invalidArgument, messageOf, OstinatoError } from "./errors.mjs";
import { fromFormat1 } from "./migration.mjs";
import { digestOf, isExported, readModelFiles } from "./model-files.mjs";

/** @import { Model } from "./format.mjs" */
/** @import { Options, Source } from "./internal.mjs" */
/** @import { ModelFile } from "./model-files.mjs" */
/** @import { ModelSource } from "./ostinato.mjs" */

const NEWEST_FORMAT = 2;

/** @param {ModelSource} model @param {Options} options @returns {Promise<Source>} */
export async function openReduced(model, options) {
  const largest = Math.max(...(BUILD.models ?? []).map(({ bytes }) => bytes));
  let isOnnx = false;
  // A model.json is too small to be a stage of its own.
  /** @type {Options["onProgress"]} */
  const onProgress = (progress) => isOnnx && options.onProgress?.(progress);
  const [main, ...external] = await readModelFiles(model, { ...options, onProgress }, (chunk, offset, name) => {
    if (!offset && chunk[0] === "<".charCodeAt(0)) throw refusal(`${name} is an HTML page, not a model`);
    if (!offset) isOnnx = !isExported(chunk);
    if (isOnnx && offset + chunk.length > largest) throw refusal(`${name} is not one of this build's models`);
  });
  if (isExported(main.bytes)) return exportedSource(main, options);
  const url = BUILD.files[await identify(main, external)];
  const bytes = new Uint8Array(await (await request(url)).arrayBuffer());
  return exportedSource({ bytes, name: String(url), url }, options);
}

/**
 * The file that an .onnx file was compiled to. Its external data is needed only to tell two models apart.
 * @param {ModelFile} main @param {ModelFile[]} external
 */
async function identify(main, external) {
  if (!globalThis.crypto?.subtle) {
    throw invalidArgument(
      `${main.name} cannot be recognised by its digest, which needs https or localhost. Load model.json in its place.`,
    );
  }
  const [digest, ...digests] = await Promise.all([main, ...external].map(({ bytes }) => digestOf(bytes)));
  const given = new Map(external.map(({ path }, place) => [path, digests[place]]));
  const alike = (BUILD.models ?? []).filter((model) => model.digest === digest);
  const found = alike.filter((model) => model.external.every(([path, own]) => own === (given.get(path) ?? own)));
  if (!alike.length) throw refusal(`${main.name} is not one of this build's models`);
  if (!found.length) throw refusal(`${main.name} has other external data than this build was made from`);
  if (found.length === 1) return found[0].file;
  throw invalidArgument(`${main.name} fits ${found.length} of this build's models. Give its externalData too.`);
}

/** @param {string} problem */
function refusal(problem) {
  return invalidArgument(
    `${problem}. This build, ${BUILD.name}, is reduced: it runs only the models that it was exported from. Export it ` +
      "again with this one, and with --transformers-js for those inside that library. To load any .onnx file, use " +
      "ostinato-full.mjs, which `ostinato export-web --full` writes.",
  );
}

/** @param {Omit<ModelFile, "path">} file @param {Options} options @returns {Source} */
export function exportedSource({ bytes, name, url }, options) {
  const model = parseModel(new TextDecoder().decode(bytes), name);
  // A bundler moves a build's files apart, and then only the build knows where they are.
  const isOwn = !url || Object.values(BUILD.files).some(({ href }) => href === url.href);
  const locate = (/** @type {string} */ file) => {
    if (!url && !BUILD.files[file]) throw invalidArgument(`${name} is not this build's. Pass its URL instead.`);
    return (isOwn && BUILD.files[file]) || new URL(file, url);
  };
  return {
    declined: model.declined,
    providers: Object.keys(model.providers),
    isExported: true,
    async fill(compiled) {
      const { provider } = compiled.device;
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
