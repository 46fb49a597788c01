// An .onnx file, which is compiled in the browser unless its Plans are in the cache.

import { Declined, isNamed } from "../errors.mjs";
import { isExported, readModelFiles } from "../model-files.mjs";
import { Mutex } from "../mutex.mjs";
import { dimensionOverrides } from "../options.mjs";
import { exportedSource } from "../reduced.mjs";
import { contentsOf, digestsOf, toBlob } from "./blobs.mjs";
import { callInPython, compileInPython, IDLE_MILLISECONDS, prestartPython } from "./compiler.mjs";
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
  /** The model and its external data. @type {(Bytes | Blob)[]} */
  #files;
  /** Bytes that are lent to the compiler's worker are empty meanwhile. */
  #lending = new Mutex();
  /** @type {any} */
  #idleTimer;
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
    this.#files = files.map(({ bytes }) => bytes);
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
    // A Blob can wait on disk for the rare later compile. Making one now would slow the first runs.
    clearTimeout(this.#idleTimer);
    this.#idleTimer = setTimeout(() => this.#moveToBlobs().catch(() => {}), IDLE_MILLISECONDS);
    this.#idleTimer.unref?.();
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

  close() {
    clearTimeout(this.#idleTimer);
    return this.#storing.runExclusive(async () => {});
  }

  /** @param {HostCall} call @param {Value[]} values */
  call(call, values) {
    return callInPython({ instruction: JSON.stringify(call), values }, this.#options.onProgress);
  }

  /** @param {CompiledModel} compiled @param {Example | null} example */
  async #compile(compiled, example) {
    const settings = {
      name: this.#name,
      paths: this.#paths,
      dimensions: this.#dimensions,
      target: targetOf(compiled),
      example: example && { ...example, values: example.values.map(([name, x]) => [name, String(x)]) },
      weights: [...compiled.weights.keys()],
    };
    return this.#lending.runExclusive(async () => {
      await this.#digests?.catch(() => {});
      const contents = await Promise.all(this.#files.map((file) => (file instanceof Blob ? contentsOf(file) : file)));
      return compileInPython(contents, settings, this.#options.onProgress, (returned) => {
        this.#files = this.#files.map((file, place) => (file instanceof Blob ? file : returned[place]));
        // The model is hashed while it compiles, so that storing can begin at once.
        this.#planCache(compiled).catch(() => {});
      });
    });
  }

  #moveToBlobs() {
    return this.#lending.runExclusive(async () => {
      this.#files = await Promise.all(this.#files.map((file) => (file instanceof Blob ? file : toBlob(file))));
    });
  }

  /** In the background, so that no run waits for the disk. @param {CompiledModel} compiled @param {Index} index @param {Map<string, Bytes>} files */
  #store(compiled, index, files) {
    const store = async () => (await this.#planCache(compiled))?.store(index, files);
    return this.#storing.runExclusive(store).catch(() => {});
  }

  /** @param {CompiledModel} compiled */
  async #planCache(compiled) {
    if (!usesCache(this.#options)) return null;
    this.#digests ??= Promise.all(this.#files.map(digestsOf));
    return PlanCache.of([await this.#digests, this.#paths, this.#dimensions, targetOf(compiled)]);
  }
}

/** @param {CompiledModel} compiled */
function targetOf({ device: { provider, description } }) {
  return [provider, description.architecture, description.features];
}
