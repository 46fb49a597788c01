// Executes one Plan's traces on the device, for one run.

import { bytesOf, fromKernelBytes, toKernelBytes, volume } from "./dtypes.mjs";
import { Fault, invalidArgument, OstinatoError } from "./errors.mjs";
import { explain } from "./interpreter.mjs";
import { Pacer } from "./pacer.mjs";
import { requireFit, send, toOnnxValue } from "./results.mjs";
import { topOfClass } from "./sizes.mjs";

/** @import { Arena } from "./arena.mjs" */
/** @import { Fetch, HostCall, Operand, Stored } from "./format.mjs" */
/** @import { Bytes, Dense, Value } from "./internal.mjs" */
/** @import { CompiledModel } from "./compiled-model.mjs" */
/** @import { Timing } from "./profile.mjs" */
/** @import { Destination } from "./results.mjs" */
/** @import { Learned, Interpreter } from "./interpreter.mjs" */
/** @import { Sizes } from "./sizes.mjs" */

/**
 * @typedef {object} Run
 * @property {Map<string, Value>} feeds
 * @property {Map<string, Destination>} fetches
 * @property {number} graphId A negative one launches step by step.
 * @property {{terminate?: boolean} | undefined} options Without any, it cannot be terminated.
 * @property {Timing[] | null} timings Null unless the run is profiled.
 */
/** @typedef {{outputs: Record<string, any>} | {reason: string, sizes: Sizes}} Outcome Outputs, or a failed guard. */

export class Executor {
  #run;
  #interpreter;
  #arena;
  #compiled;
  /** @type {Map<string, Value>} */
  #held = new Map();

  /** @param {Run} run @param {Interpreter} interpreter @param {Arena} arena @param {CompiledModel} compiled */
  constructor(run, interpreter, arena, compiled) {
    this.#run = run;
    this.#interpreter = interpreter;
    this.#arena = arena;
    this.#compiled = compiled;
  }

  /** @param {Sizes} start @returns {Promise<Outcome>} */
  async execute(start) {
    const { growables } = this.#arena;
    growables.admit(this.#run.feeds);
    for (;;) {
      const outcome = await this.#follow(growables.bind(start)).catch((error) => {
        if (!(error instanceof Fault && growables.retryOnCopies())) throw error;
      });
      if (outcome) return outcome;
      this.#run.timings?.splice(0);
    }
  }

  /** Nothing, if the run must start again with more room. @param {Sizes} start @returns {Promise<Outcome | undefined>} */
  async #follow(start) {
    const traces = this.#interpreter.traces(start);
    let trace = traces.next().value;
    // Inputs that are refused at once must not make the arena grow.
    if (trace.exit?.kind !== "guard" && trace.exit?.kind !== "requirement") await this.#copyInputs();
    const pacer = this.#run.options && new Pacer(this.#compiled.device);
    for (;;) {
      const { segments, sizes, exit } = trace;
      const { options, graphId, timings } = this.#run;
      if (options?.terminate) throw new OstinatoError("Fail", "Exiting due to terminate flag being set to true.");
      for (const sized of segments) {
        const nanoseconds = await this.#arena.launch(sized, graphId, timings !== null);
        if (nanoseconds) timings?.push({ sized, nanoseconds });
      }
      /** @type {Learned} */
      let learned = [];
      switch (exit?.kind) {
        case undefined:
          return { outputs: await this.#collectOutputs(sizes) };
        case "fetch":
          learned = await this.#fetch(exit, sizes);
          break;
        case "call":
          learned = await this.#call(exit, sizes);
          break;
        case "loop":
          await pacer?.tick();
          break;
        case "refusal":
          await this.#arena.synchronize();
          throw new OstinatoError(exit.exception, exit.message);
        case "requirement":
        case "guard":
          await this.#arena.synchronize();
          if (exit.kind === "guard") return { reason: explain(exit, sizes), sizes };
          if (this.#arena.growables.growFor(exit, sizes)) return;
          throw invalidArgument(explain(exit, sizes));
      }
      trace = traces.next(learned).value;
    }
  }

  async #copyInputs() {
    const { device } = this.#compiled;
    const rows = this.#interpreter.plan.dims;
    const copyable = async (/** @type {string} */ name) => {
      const feed = /** @type {Dense} */ (this.#run.feeds.get(name));
      return feed.onGpu && device.copyFromBuffer ? feed : /** @type {Dense} */ (await onHost(feed));
    };
    await this.#arena.growables.load(copyable);
    for (const [name, operand] of this.#interpreter.copied) {
      if (operand.kind !== "stored") continue;
      const feed = /** @type {Dense} */ (this.#run.feeds.get(name));
      const room = feed.dims.map((size, axis) => (rows[operand.shape[axis]][0] === "symbol" ? topOfClass(size) : size));
      await this.#arena.feed(Number(operand.location), bytesOf(feed.dtype, room), feed, async (memory) => {
        const { dtype, dims, data, onGpu } = await copyable(name);
        if (onGpu) device.copyFromBuffer?.(onGpu.gpuBuffer, memory, bytesOf(dtype, dims));
        else device.write(memory, /** @type {Bytes} */ (data));
      });
    }
  }

  /** @param {Fetch} fetch @param {Sizes} sizes @returns {Promise<Learned>} */
  async #fetch({ source, symbols }, sizes) {
    const [{ dtype, data }] = /** @type {Dense[]} */ (await this.#gather([source], sizes));
    const elements = fromKernelBytes(dtype, /** @type {Bytes} */ (data));
    return symbols.map(([name, place]) => [name, BigInt(elements[place])]);
  }

  /** @param {HostCall} call @param {Sizes} sizes */
  async #call(call, sizes) {
    const values = await this.#gather(call.arguments, sizes);
    await this.#arena.synchronize();
    const start = performance.now();
    const results = await this.#compiled.source.call(call, values);
    this.#run.timings?.push({ origin: call.origin, nanoseconds: [1e6 * (performance.now() - start)] });
    const learned = this.#sizesFound(call, /** @type {Dense[]} */ (results), sizes);
    for (const [place, operand] of call.results.entries()) {
      if (operand.kind === "held") this.#held.set(operand.name, results[place]);
      else {
        const data = /** @type {Bytes} */ (/** @type {Dense} */ (results[place]).data);
        this.#compiled.device.write(this.#arena.reserve(Number(operand.location), topOfClass(data.length)), data);
      }
    }
    return learned;
  }

  /**
   * Kernels trust a result to have its operand's shape, so one that has not is an error.
   * @param {HostCall} call @param {Dense[]} results @param {Sizes} sizes
   */
  #sizesFound({ origin, results: operands }, results, sizes) {
    /** @type {Learned} */
    const learned = [];
    for (const [place, { shape }] of operands.entries()) {
      for (const [axis, dim] of shape?.entries() ?? []) {
        const row = this.#interpreter.plan.dims[dim];
        if (row[0] === "symbol") learned.push([row[1], BigInt(results[place].dims[axis] ?? 0)]);
      }
    }
    const known = sizes.extended(learned);
    for (const [place, { shape }] of operands.entries()) {
      if (shape && known.shape(shape).join() !== results[place].dims.join()) {
        const shapes = `[${results[place].dims}], where the model was compiled for [${known.shape(shape)}]`;
        throw new OstinatoError(
          "RuntimeException",
          `${origin.operator} node '${origin.name}' gave the shape ${shapes}.`,
        );
      }
    }
    return learned;
  }

  /**
   * Values on the host. The device is waited for only if it has one of them.
   * @param {(Operand | null)[]} operands @param {Sizes} sizes @returns {Promise<Value[]>}
   */
  async #gather(operands, sizes) {
    const fed = (/** @type {string | number} */ place) => this.#run.feeds.get(this.#interpreter.fed.get(place) ?? "");
    let isRemote = false;
    const values = operands.map((operand) => {
      if (!operand) return null;
      if (operand.kind === "held") return onHost(this.#held.get(operand.name) ?? fed(operand.name) ?? null);
      const { dtype, location } = operand;
      const dims = sizes.shape(operand.shape);
      const feed = typeof location === "number" ? /** @type {Dense} */ (fed(location)) : undefined;
      if (feed && !feed.onGpu && !feed.prefix) return { dtype, dims, data: feed.data.slice(0, bytesOf(dtype, dims)) };
      isRemote = true;
      return { dtype, dims, data: this.#compiled.device.read(this.#arena.memory(location), bytesOf(dtype, dims)) };
    });
    const [gathered] = await Promise.all([Promise.all(values), isRemote && this.#arena.synchronize()]);
    return gathered;
  }

  /** @param {Sizes} sizes */
  async #collectOutputs(sizes) {
    const { device } = this.#compiled;
    const { outputs } = this.#interpreter;
    const prefixes = this.#arena.growables.extensions((name) =>
      sizes.shape(/** @type {Stored} */ (outputs.get(name)).shape),
    );
    const wanted = [...this.#run.fetches].map(([name, destination]) => {
      const given = sizes.symbols.get(replacementOf(name)) ? replacementOf(name) : name;
      const [operand, prefix] = [/** @type {Operand} */ (outputs.get(given)), prefixes.get(given)];
      const output =
        operand.kind === "stored" ? { dtype: operand.dtype, dims: sizes.shape(operand.shape), prefix } : null;
      return { name, destination, operand, output };
    });
    // Nothing is copied into the caller's memory unless the run has succeeded and every output fits.
    if (wanted.some(({ destination }) => typeof destination !== "string")) await this.#arena.synchronize();
    for (const { name, destination, output } of wanted) {
      if (typeof destination !== "string") requireFit(device, name, output, destination);
    }
    const sent = wanted.map(({ destination, operand, output }) => {
      if (operand.kind === "stored" && output)
        return send(device, this.#arena.memory(operand.location), output, destination);
      return async () => toOnnxValue((await this.#gather([operand], sizes))[0]);
    });
    await this.#arena.synchronize();
    for (const { whole, dims } of prefixes.values()) whole.dims = dims;
    const values = await Promise.all(sent.map((take) => take()));
    return Object.fromEntries(wanted.map(({ name }, place) => [name, values[place]]));
  }
}

/** @param {Value} value @returns {Promise<Value>} */
async function onHost(value) {
  if (Array.isArray(value)) return Promise.all(value.map(onHost));
  if (!value || "keys" in value) return value;
  const { dtype, dims, onGpu, prefix } = value;
  if (onGpu) return { dtype, dims, data: toKernelBytes(dtype, await onGpu.download(), volume(dims)) };
  return prefix ? { dtype, dims, data: prefix.whole.read(prefix.dims) } : value;
}

/** Names what stands in for an output that a branch has not appended to, and the symbol that says so. @param {string} output */
function replacementOf(output) {
  return `<replacement of ${output}>`;
}
