// A model on a device: finds, or asks for, the Plan that serves a run.

import { Arena, Records } from "./arena.mjs";
import { isNamed, OstinatoError } from "./errors.mjs";
import { Executor } from "./executor.mjs";
import { shapesOf, withScalars } from "./feeds.mjs";
import { hostNodesIn, valuesLearned } from "./interpreter.mjs";

/** @import { Run } from "./executor.mjs" */
/** @import { CompiledModel } from "./compiled-model.mjs" */
/** @import { Interpreter } from "./interpreter.mjs" */
/** @import { Sizes } from "./sizes.mjs" */

/** It takes one run at a time. */
export class Runtime {
  #records;
  /** @type {Map<Interpreter, Arena>} */
  #arenas = new Map();
  #counts = { replays: 0, eagerRuns: 0 };
  /** Where the counts of runs start, for random operators with a seed and for those without. */
  #firstNumbers = [0, Math.floor(Math.random() * 2 ** 31)];

  /** @param {CompiledModel} compiled @param {number} maxRecords */
  constructor(compiled, maxRecords) {
    this.compiled = compiled;
    this.#records = new Records(maxRecords);
  }

  /** @param {Run} run */
  async execute(run) {
    const { compiled } = this;
    const count = this.#counts.replays + this.#counts.eagerRuns;
    const runNumbers = this.#firstNumbers.map((first) => (first + count) % 2 ** 31);
    this.#counts[run.graphId < 0 ? "eagerRuns" : "replays"]++;
    let shapes = shapesOf(compiled.signature, run.feeds);
    const feeds = compiled.source.isExported && withScalars(compiled.signature, run.feeds);
    if (feeds && !compiled.interpreters.some((each) => each.start(shapes, runNumbers))) {
      [run, shapes] = [{ ...run, feeds }, shapesOf(compiled.signature, feeds)];
    }
    /** @type {Map<Interpreter, {reason: string, sizes: Sizes}>} */
    const failedGuards = new Map();
    for (let previous; ; ) {
      for (const interpreter of compiled.interpreters) {
        const start = failedGuards.has(interpreter) ? null : interpreter.start(shapes, runNumbers);
        if (!start) continue;
        const outcome = await this.#attempt(run, interpreter, start);
        if ("outputs" in outcome) return outcome.outputs;
        failedGuards.set(interpreter, outcome);
      }
      const refused = [...failedGuards.values()];
      const reason = refused[0]?.reason ?? `no Plan takes inputs of the shapes ${JSON.stringify([...shapes])}`;
      const values = valuesLearned(refused.map(({ sizes }) => sizes));
      if (values.join() === previous) {
        throw new OstinatoError("Fail", `the Plan that was compiled for these inputs refuses them: ${reason}`);
      }
      previous = values.join();
      await compiled.source.extend(compiled, { shapes: [...shapes], values, refusals: failedGuards.size }, reason);
    }
  }

  stats() {
    const { captures, size: records } = this.#records;
    const hostNodes = [...new Set(this.compiled.interpreters.flatMap(({ plan }) => hostNodesIn(plan.body)))];
    return { ...this.#counts, compiles: this.compiled.compiles, captures, records, hostNodes };
  }

  release() {
    this.#records.drop(() => true);
    for (const arena of this.#arenas.values()) arena.growables.evict();
    this.#arenas.clear();
    this.compiled.device.release();
  }

  /** @param {Run} run @param {Interpreter} interpreter @param {Sizes} start */
  async #attempt(run, interpreter, start) {
    const arena = this.#arenas.get(interpreter) ?? new Arena(this.compiled, this.#records, interpreter.plan);
    this.#arenas.set(interpreter, arena);
    try {
      return await new Executor(run, interpreter, arena, this.compiled).execute(start);
    } catch (error) {
      // No fault or failure may be left for the next run to find. After a failure, the memory's contents are unknown.
      const left = await arena.synchronize().catch((/** @type {unknown} */ other) => other);
      if (isNamed(error, "EPFail") || isNamed(left, "EPFail")) arena.clear();
      throw error;
    }
  }
}
