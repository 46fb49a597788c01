// Interprets a Plan's checks and control flow, and yields traces of segments to launch. Nothing here touches a device.

import { Sizes } from "./sizes.mjs";
import { Stage } from "./stage.mjs";

/** @import { Check, Instruction, Plan, Segment } from "./format.mjs" */
/** @import { Sized } from "./stage.mjs" */

/**
 * Segments to launch in a straight line, and then an `exit`: a check that failed, a refusal, an instruction that needs
 * tensors, a loop's next iteration, or null at the end of the Plan.
 * @typedef {{segments: Sized[], sizes: Sizes, exit: Instruction | null}} Trace
 */
/** @typedef {[string, bigint][]} Learned */

// The symbols that count runs: for random operators with a seed, and for those without.
const RUN_NUMBERS = ["<run>", "<unseeded run>"];

export class Interpreter {
  /** @type {Map<Segment, Stage>} */
  #stages = new Map();

  /** @param {Plan} plan */
  constructor(plan) {
    this.plan = plan;
    this.outputs = new Map(plan.outputs);
    const shared = new Map(plan.inPlace);
    /** The inputs that no output overwrites. */
    this.copied = plan.inputs.filter(([name]) => !shared.has(name));
    /** The input that a slot, or a name on the host, holds. */
    this.fed = new Map(this.copied.map(([name, each]) => [each.kind === "held" ? each.name : each.location, name]));
  }

  /**
   * Null if the Plan is for other inputs.
   * @param {Map<string, readonly number[] | null>} shapes @param {number[]} runNumbers
   */
  start(shapes, runNumbers) {
    const { inputs, dims } = this.plan;
    if (inputs.length !== shapes.size) return null;
    const symbols = new Map(RUN_NUMBERS.map((name, index) => [name, BigInt(runNumbers[index])]));
    for (const [name, { shape }] of inputs) {
      const given = shapes.get(name);
      if (given === undefined || (shape && shape.length !== given?.length)) return null;
      for (const [axis, dim] of shape?.entries() ?? []) {
        const [row, size] = [dims[dim], /** @type {number[]} */ (given)[axis]];
        if (row[0] !== "symbol") {
          if (Number(row[1]) !== size) return null;
        } else if (Number(row[2]) <= size && size <= Number(row[3])) symbols.set(row[1], BigInt(size));
        else return null;
      }
    }
    return new Sizes(dims, symbols);
  }

  /**
   * The caller resumes it with the symbols whose values were read at the last exit.
   * @param {Sizes} sizes @returns {Generator<Trace, Trace, Learned>}
   */
  *traces(sizes) {
    /** @type {[Segment, Sizes][]} */
    const passed = [];
    const trace = (/** @type {Instruction | null} */ exit) => {
      return { segments: passed.splice(0).map(([segment, at]) => this.#stage(segment).sized(at)), sizes, exit };
    };
    const pending = this.plan.body.toReversed();
    const enter = (/** @type {Instruction[]} */ block) => {
      for (const each of block.toReversed()) pending.push(each);
    };
    for (let next = pending.pop(); next; next = pending.pop()) {
      switch (next.kind) {
        case "segment":
          passed.push([next, sizes]);
          break;
        case "assign":
          sizes = sizes.extended(next.symbols.map(([name, dim]) => [name, sizes.of(dim)]));
          break;
        case "branch":
          enter(sizes.holds(next.condition) ? next.taken : next.otherwise);
          break;
        case "loop":
          if (!sizes.holds(next.condition)) break;
          enter([...next.body, next]);
          yield trace(next);
          break;
        case "fetch":
        case "call":
          sizes = sizes.extended(yield trace(next));
          break;
        default:
          if (next.kind === "refusal" || !sizes.holds(next.condition)) return { segments: [], sizes, exit: next };
      }
    }
    return trace(null);
  }

  /** @param {Segment} segment */
  #stage(segment) {
    const stage = this.#stages.get(segment) ?? new Stage(segment, this.plan.dims);
    this.#stages.set(segment, stage);
    return stage;
  }
}

/** The names of the nodes that run in Python. @param {Instruction[]} block @returns {string[]} */
export function hostNodesIn(block) {
  return block.flatMap((each) => {
    if (each.kind === "branch") return hostNodesIn([...each.taken, ...each.otherwise]);
    if (each.kind === "loop") return hostNodesIn(each.body);
    return each.kind === "call" && each.origin.name ? [each.origin.name] : [];
  });
}

/** @param {Check} check @param {Sizes} sizes */
export function explain(check, sizes) {
  return check.message.map((part) => (typeof part === "string" ? part : sizes.of(part))).join("");
}

/** What runs that failed guards had bound, for the compiler. @param {Sizes[]} refused @returns {Learned} */
export function valuesLearned(refused) {
  return [...new Map(refused.flatMap((sizes) => [...sizes.symbols]))].filter(([name]) => !RUN_NUMBERS.includes(name));
}
