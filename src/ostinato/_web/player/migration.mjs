// Turns a model.json of format 1 into what the player reads of format 2. Format 1 never held a host call.

/** @import { Instruction, Model } from "./format.mjs" */

/** @param {any} model @returns {Model} */
export function fromFormat1(model) {
  const providers = Object.entries(model.providers).map(([name, part]) => {
    const plans = part.plans.map((/** @type {any} */ plan) => ({
      ...plan,
      inPlace: [],
      body: plan.body.map(migrated),
    }));
    return [name, { ...part, plans }];
  });
  return { ...model, format: 2, providers: Object.fromEntries(providers) };
}

/** @param {any} old @returns {Instruction} */
function migrated(old) {
  switch (old.kind) {
    case "segment": {
      const faults = Object.entries(old.faults).map(([code, text]) => [Number(code), text]);
      return { ...old, steps: old.steps.map(withOrigins), faults };
    }
    case "branch":
      return { ...old, taken: old.taken.map(migrated), otherwise: old.otherwise.map(migrated) };
    case "loop":
      return { ...old, body: old.body.map(migrated) };
    default:
      return old;
  }
}

/** A step had its heaviest node, and only the names of the others. @param {any} step */
function withOrigins({ origin, fuses, ...step }) {
  const others = fuses.map((/** @type {string} */ name) => ({ name, operator: "", module: [] }));
  return { ...step, origins: origin ? [origin, ...others] : [] };
}
