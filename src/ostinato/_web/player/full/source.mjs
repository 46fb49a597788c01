// An .onnx file, which is compiled in the browser unless its Plans are in the cache.

import { Declined, isNamed } from "../errors.mjs";
import { isExported, readModelFiles } from "../model-files.mjs";
import { Mutex } from "../mutex.mjs";
import { dimensionOverrides } from "../options.mjs";
import { exportedSource } from "../reduced.mjs";
import { contentsOf, digestsOf, toBlob } from "./blobs.mjs";
import { askPython, prestartPython } from "./compiler.mjs";
import { hasCache, isCacheEmpty, PlanCache } from "./plan-cache.mjs";

/** @import { HostCall } from "../format.mjs" */
/** @import { Bytes, Example, Options, Source, Value } from "../internal.mjs" */
/** @import { CompiledModel } from "../compiled-model.mjs" */
/** @import { ModelFile } from "../model-files.mjs" */
/** @import { ModelSource } from "../ostinato.mjs" */
/** @import { Index } from "./plan-cache.mjs" */

/** @param {ModelSource} model @param {Options} options @returns {Promise<Source>} */
export async function openFull(model, options) {
  const mustCompile = !usesCache(options) || isCacheEmpty();
  const files = await readModelFiles(model, options, (chunk, offset) => {
    if (offset || isExported(chunk)) return;
    Promise.resolve(mustCompile).then((must) => must && prestartPython(options.onProgress));
  });
  if (isExported(files[0].bytes)) return exportedSource(files[0], options);
  return new CompiledSource(files, options, await mustCompile);
}

/** @param {Options} options */
function usesCache(options) {
  return options.enablePlanCache !== false && hasCache();
}

/** @implements {Source} */
class CompiledSource {
  #name;
  #paths;
  /** The model and its external data, for the first compile. @type {Bytes[] | null} */
  #contents;
  /** The same, for any later one. A Blob can wait on disk. */
  #blobs;
  /** @type {Promise<string[][]> | undefined} */
  #digests;
  #options;
  #dimensions;
  #mustCompile;
  #storing = new Mutex();

  /** @param {ModelFile[]} files @param {Options} options @param {boolean} mustCompile */
  constructor(files, options, mustCompile) {
    this.#name = files[0].name;
    this.#paths = files.slice(1).map(({ path }) => path);
    this.#contents = files.map(({ bytes }) => bytes);
    this.#blobs = Promise.all(this.#contents.map(toBlob));
    this.#options = options;
    this.#dimensions = [...dimensionOverrides(options)].sort();
    this.#mustCompile = mustCompile;
  }

  /** @param {CompiledModel} compiled */
  async fill(compiled) {
    const planCache = this.#mustCompile ? null : await this.#planCache(compiled);
    const index = await planCache?.index();
    if (planCache && index) {
      if ("declined" in index) throw new Declined(index.declined);
      try {
        compiled.signature = index.signature;
        for (const part of index.parts)
          await compiled.add(part, (name) => planCache.file(name), this.#options.onProgress);
      } catch (error) {
        // What is missing or damaged is compiled again when it is needed.
        if (!isNamed(error, "NoSuchFile") && !isNamed(error, "InvalidGraph")) throw error;
      }
    }
    if (!compiled.interpreters.length) await this.extend(compiled, null);
    this.#contents = null;
  }

  /** @param {CompiledModel} compiled @param {Example | null} example */
  async extend(compiled, example) {
    const result = await this.#compile(compiled, example).catch(async (error) => {
      if (!isNamed(error, "NotImplemented")) throw error;
      if (!example) await this.decline(compiled, error.message);
      throw new Declined(error.message);
    });
    const { signature, part } = JSON.parse(result.document);
    const files = new Map(result.files);
    // Outputs are inferred without an example, so that what is said of them holds for every input.
    if (!example) compiled.signature = signature;
    await compiled.add(part, async (name) => files.get(name), this.#options.onProgress);
    compiled.compiles++;
    this.#store(compiled, { signature: compiled.signature, parts: [...compiled.parts] }, files);
  }

  /** @param {CompiledModel} compiled @param {string} reason */
  async decline(compiled, reason) {
    await this.#store(compiled, { declined: reason }, new Map());
  }

  flush() {
    return this.#storing.runExclusive(async () => {});
  }

  /** @param {HostCall} call @param {Value[]} values */
  call(call, values) {
    return askPython("call", { instruction: JSON.stringify(call), values }, this.#options.onProgress);
  }

  /** @param {CompiledModel} compiled @param {Example | null} example */
  async #compile(compiled, example) {
    const settings = {
      name: this.#name,
      dimensions: this.#dimensions,
      target: targetOf(compiled),
      example: example && { ...example, values: example.values.map(([name, x]) => [name, String(x)]) },
      weights: [...compiled.weights.keys()],
    };
    const blobs = await this.#blobs;
    const contents = this.#contents ?? (await Promise.all(blobs.map(contentsOf)));
    this.#contents = null;
    // The model is hashed while it compiles, so that storing can begin at once.
    this.#planCache(compiled).catch(() => {});
    const external = this.#paths.map((path, place) => [path, contents[place + 1]]);
    const request = { model: contents[0], external, settings: JSON.stringify(settings) };
    return askPython(
      "compile",
      request,
      this.#options.onProgress,
      contents.map(({ buffer }) => buffer),
    );
  }

  /** In the background, so that no run waits for the disk. @param {CompiledModel} compiled @param {Index} index @param {Map<string, Bytes>} files */
  #store(compiled, index, files) {
    const store = async () => (await this.#planCache(compiled))?.store(index, files);
    return this.#storing.runExclusive(store).catch(() => {});
  }

  /** @param {CompiledModel} compiled */
  async #planCache(compiled) {
    if (!usesCache(this.#options)) return null;
    this.#digests ??= Promise.all((this.#contents ?? (await this.#blobs)).map(digestsOf));
    return PlanCache.of([await this.#digests, this.#paths, this.#dimensions, targetOf(compiled)]);
  }
}

/** @param {CompiledModel} compiled */
function targetOf({ device: { provider, description } }) {
  return [provider, description.architecture, description.features];
}
