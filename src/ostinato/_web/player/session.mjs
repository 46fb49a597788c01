import { BUILD } from "./build.mjs";
import { Declined, invalidArgument, messageOf, OstinatoError } from "./errors.mjs";
import { acceptFeeds } from "./feeds.mjs";
import { Mutex } from "./mutex.mjs";
import {
  destinationsOf,
  dimensionOverrides,
  fixedSignature,
  integerOption,
  isFetches,
  metadataOf,
  outputLocations,
  providerNames,
} from "./options.mjs";
import { Profile } from "./profile.mjs";
import { openCompiledModel } from "./providers.mjs";
import { Runtime } from "./runtime.mjs";

/** @import { Run } from "./executor.mjs" */
/** @import { Options } from "./internal.mjs" */
/** @import { CompiledModel } from "./compiled-model.mjs" */
/** @import { InferenceSession as Declared, ModelSource } from "./ostinato.mjs" */

const DEFAULT_MAX_RECORDS = 64;

/** @implements {Declared} */
export class InferenceSession {
  /** @type {Runtime | null} */
  #runtime;
  #signature;
  #locations;
  #declined;
  #captures;
  #maxRecords;
  /** @type {Profile | null} */
  #profile;
  /** Runs share an arena, so each waits for the one before. */
  #mutex = new Mutex();

  /** @param {ModelSource} model @param {Options} options */
  static async create(model, options = {}) {
    if (typeof options !== "object" || !options) throw invalidArgument("a session's options are an object.");
    const [names, declined] = [providerNames(options), new Map()];
    const compiled = await openCompiledModel(await BUILD.openModel(model, options), names, declined);
    try {
      return new InferenceSession(compiled, declined, options);
    } catch (error) {
      compiled.device.release();
      throw error;
    }
  }

  /** @param {CompiledModel} compiled @param {Map<string, string>} declined @param {Options} options */
  constructor(compiled, declined, options) {
    if (!(declined instanceof Map))
      throw invalidArgument("a session is made by `await InferenceSession.create(model)`.");
    this.#signature = fixedSignature(compiled.signature, dimensionOverrides(options));
    this.inputMetadata = this.#signature.inputs.map(metadataOf);
    this.outputMetadata = this.#signature.outputs.map(metadataOf);
    this.inputNames = this.inputMetadata.map(({ name }) => name);
    this.outputNames = this.outputMetadata.map(({ name }) => name);
    this.provider = compiled.device.provider;
    this.#locations = outputLocations(options, this.outputNames);
    this.#declined = declined;
    this.#captures = options.enableGraphCapture ?? true;
    this.#maxRecords = integerOption("max_records", options.extra?.ostinato?.max_records ?? DEFAULT_MAX_RECORDS, 1);
    this.#profile = options.enableProfiling ? new Profile() : null;
    this.#runtime = new Runtime(compiled, this.#maxRecords);
  }

  get declined() {
    return Object.fromEntries(this.#declined);
  }

  /** @param {Declared.FeedsType} feeds @param {any} [fetches] @param {Declared.RunOptions} [options] */
  async run(feeds, fetches, options) {
    if (!options && !isFetches(fetches, this.#locations)) [fetches, options] = [null, fetches];
    const graphId = integerOption("gpu_graph_id", options?.extra?.gpu_graph_id ?? 0, -1);
    const profile = this.#profile;
    /** @type {Run} */
    const run = {
      feeds: acceptFeeds(this.#signature, feeds),
      fetches: destinationsOf(fetches, this.#locations),
      graphId: this.#captures ? graphId : -1,
      options,
      timings: profile && [],
    };
    return this.#mutex.runExclusive(async () => {
      const outputs = await this.#execute(run);
      profile?.addRun(run.timings ?? [], run.graphId >= 0, this.#open.compiled.device.description);
      return outputs;
    });
  }

  stats() {
    return this.#open.stats();
  }

  startProfiling() {
    this.#profile ??= new Profile();
  }

  endProfiling() {
    const profile = this.#profile;
    if (!profile) throw invalidArgument("the session is not being profiled. Call startProfiling() first.");
    this.#profile = null;
    return profile.tree();
  }

  release() {
    return this.#mutex.runExclusive(async () => {
      const runtime = this.#runtime;
      this.#runtime = null;
      runtime?.release();
      await runtime?.compiled.source.close?.();
    });
  }

  get #open() {
    if (!this.#runtime) throw new OstinatoError("Fail", "the session has been released.");
    return this.#runtime;
  }

  /** That WebGPU cannot compute a model may show only when a run has it compiled further. @param {Run} run */
  async #execute(run) {
    const runtime = this.#open;
    try {
      return await runtime.execute(run);
    } catch (error) {
      if (!(error instanceof Declined) || this.provider === "wasm") throw error;
      const declined = new Map([...this.#declined, [this.provider, messageOf(error)]]);
      const replacement = new Runtime(
        await openCompiledModel(runtime.compiled.source, ["wasm"], declined),
        this.#maxRecords,
      );
      run.timings?.splice(0);
      // If WebAssembly refuses the run as well, the fault is the run's, and the session stays where it is.
      const outputs = await replacement.execute(run);
      await runtime.compiled.source.decline?.(runtime.compiled, error.message);
      runtime.release();
      [this.#runtime, this.provider, this.#declined] = [replacement, "wasm", declined];
      return outputs;
    }
  }
}
