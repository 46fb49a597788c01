// The page of `ostinato export-web --serve`: has a worker run the model on each provider, and shows its timings.

import { copyOf, element, fillIn } from "./dom.mjs";
import { feedText, makeFields } from "./form.mjs";

/** @import { Demo, Outcome, Recipe, Report } from "./demo.mjs" */

/** @type {Demo} */
const demo = await (await fetch("./demo.json")).json();
const fields = makeFields(demo);
/** It keeps its sessions from one trial to the next. @type {Worker | null} */
let worker = null;
/** Ends the measurement that is under way. @type {(() => void) | null} */
let stop = null;

/** @param {string} text */
function showStatus(text, hasFailed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", hasFailed);
  element("progress").classList.toggle("idle", !stop);
  element("run").textContent = stop ? "Stop" : "Run";
  element("run").formNoValidate = Boolean(stop);
}

/** Null if it was stopped. @param {string} provider @param {Recipe[]} feed @returns {Promise<Outcome | null>} */
function measure(provider, feed) {
  return new Promise((resolve) => {
    worker ??= new Worker("./worker.mjs", { type: "module" });
    const abandon = (/** @type {Outcome | null} */ outcome) => {
      worker?.terminate();
      worker = null;
      resolve(outcome);
    };
    stop = () => abandon(null);
    showStatus(`${provider}: starting`);
    worker.onerror = ({ message }) => abandon({ failure: message ?? "the server does not answer.", isInput: false });
    worker.onmessage = (/** @type {MessageEvent<Report>} */ { data }) => {
      if (!("status" in data)) return resolve(data);
      showStatus(`${provider}: ${data.status}`);
      if (data.fraction === undefined) element("progress").removeAttribute("value");
      else element("progress").value = data.fraction;
    };
    const { entry, model, externalData } = demo;
    worker.postMessage({ entry, model, externalData, provider, feed });
  });
}

/** @param {number} time */
function milliseconds(time) {
  return `${time.toLocaleString("en", time < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 })} ms`;
}

/** @param {string} provider @param {Outcome} outcome */
function cardOf(provider, outcome) {
  const card = copyOf("card");
  fillIn(card, { ".provider": provider });
  if ("unavailable" in outcome) fillIn(card, { ".headline": "Not available", ".detail": outcome.unavailable });
  else if ("failure" in outcome) {
    card.classList.add("failed");
    const advice = outcome.isInput
      ? "Change the shapes or values above, and run again. To feed real data, serve the model with --inputs FILE."
      : "Run tries again. If the server has stopped, start it and open the address that it prints.";
    fillIn(card, { ".headline": `Failed: ${outcome.failure}`, ".detail": advice });
  } else {
    const { device, loading, first, median, runs, outputs } = outcome.measured;
    const details = [`median of ${runs} run${runs === 1 ? "" : "s"}`, `first run ${milliseconds(first)}`];
    if (loading !== undefined) details.push(`loading ${milliseconds(loading)}`);
    card.classList.add("measured");
    fillIn(card, { ".device": device, ".headline": milliseconds(median), ".detail": details.join(" · ") });
    fillIn(card, { summary: `Outputs (${outputs.length})` });
    Object.assign(card.querySelector("details"), { hidden: false, open: outputs.length <= 3 });
    const item = (/** @type {string} */ tag, /** @type {string} */ textContent) =>
      Object.assign(document.createElement(tag), { textContent });
    for (const { name, type, values } of outputs)
      card.querySelector("dl").append(item("dt", `${name}: ${type}`), item("dd", values));
  }
  return card;
}

/** Measures each feed on each provider. The newest results go on top. @param {Recipe[][]} feeds */
async function runTrials(feeds) {
  const [older, outcomes] = [element("trials").firstChild, /** @type {(Outcome | null)[]} */ ([])];
  // WebAssembly goes first, since WebGPU may take long over its shaders.
  const providers = demo.providers.toSorted();
  for (const feed of feeds) {
    const trial = copyOf("trial");
    fillIn(trial, { h3: feedText(feed) });
    for (const provider of providers) {
      const outcome = outcomes.includes(null) ? null : await measure(provider, feed);
      outcomes.push(outcome);
      if (!outcome) break;
      trial.querySelector(".cards").append(cardOf(provider, outcome));
      if (!trial.isConnected) element("trials").insertBefore(trial, older);
      element("results").hidden = false;
    }
  }
  stop = null;
  const count = (/** @type {string} */ kind) => outcomes.filter((outcome) => outcome && kind in outcome).length;
  const [failed, measured] = [count("failure"), count("measured")];
  if (outcomes.includes(null)) showStatus("Stopped");
  else if (failed) showStatus(`${measured ? `${failed} of ${failed + measured} failed` : "Failed"}: see below`, true);
  else showStatus(measured ? "Done" : "This browser has none of the build's providers", !measured);
}

document.title = element("title").textContent = demo.title;
element("form").onsubmit = (/** @type {SubmitEvent} */ event) => {
  event.preventDefault();
  if (stop) stop();
  else runTrials([fields.map(({ recipe }) => recipe)]);
};
if (demo.problem) {
  showStatus(`Give the inputs' shapes, and press Run. None could be made up: ${demo.problem}.`);
  (fields.find(({ shape }) => !shape.value) ?? fields[0]).shape.focus();
} else runTrials(demo.examples);
