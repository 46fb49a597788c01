// The fields in which each input's shape and values are shown and changed.

import { copyOf, element, fillIn, shapeText } from "./dom.mjs";

/** @import { Demo, Recipe } from "./demo.mjs" */

const SHAPE = /^[[(]?\s*(\d+\s*([,x×\s]\s*\d+\s*)*,?)?[\])]?$/;
const MOST_ELEMENTS = 2 ** 28;

class Field {
  #input;
  /** @type {Recipe | undefined} */
  #example;
  /** @type {HTMLInputElement} */
  shape;
  /** @type {HTMLInputElement} */
  #fill;
  #declared;
  /** @type {HTMLButtonElement} */
  #spread;

  /** @param {Demo["inputs"][number]} input @param {Field[]} all The form's fields, once they are made. */
  constructor(input, all) {
    const fieldset = element("inputs").appendChild(copyOf("input"));
    const declared = `${input.type} ${input.shape ? shapeText(input.shape) : "of any rank"}`;
    fillIn(fieldset, { ".name": input.name, ".declared": declared });
    this.#input = input;
    this.#declared = input.shape && declared;
    this.#spread = fieldset.querySelector("button");
    [this.shape, this.#fill] = fieldset.querySelectorAll("input");
    this.shape.placeholder = input.shape?.length === 0 ? "a scalar" : "such as 1, 3, 224, 224";
    fieldset.oninput = () => {
      this.#update();
      this.#offerShape(all);
    };
  }

  /** A decoder has dozens of inputs that are declared alike, and must all change. @param {Field[]} all */
  #offerShape(all) {
    const isAlike = (/** @type {Field} */ other) => this.#declared && other.#declared === this.#declared;
    const others = all.filter((other) => isAlike(other) && other.recipe.dims.join() !== this.recipe.dims.join());
    this.#spread.hidden = !others.length || !this.shape.validity.valid;
    this.#spread.textContent = `Use this shape for ${others.length} more like it`;
    this.#spread.onclick = () => {
      for (const other of others) {
        other.shape.value = this.shape.value;
        other.#update();
      }
      this.#update();
      this.shape.focus();
    };
  }

  /** @param {Recipe[]} example */
  show(example) {
    this.#example = example.find(({ name }) => name === this.#input.name);
    this.shape.value = this.#example?.dims.join(", ") ?? "";
    this.#fill.value = "";
    this.#update();
  }

  /** An example's values are kept for as long as its shape is. @returns {Recipe} */
  get recipe() {
    const [{ name, type }, fill] = [this.#input, this.#fill.value.trim()];
    const dims = (this.shape.value.match(/\d+/g) ?? []).map(Number);
    if (fill) return { name, type, dims, fill };
    return { name, type, dims, data: this.#example?.dims.join() === dims.join() ? this.#example.data : undefined };
  }

  #update() {
    const { type, dims, data, fill = "0" } = this.recipe;
    const isFloat = /float|complex/.test(type);
    this.#fill.placeholder = data ? "the example's" : isFloat ? "random" : type === "string" ? "text" : "1";
    const isValid = type === "string" || (isFloat ? !Number.isNaN(Number(fill)) : /^-?\d+$/.test(fill));
    this.#fill.setCustomValidity(isValid ? "" : `Give one ${isFloat ? "" : "whole "}number for all the elements.`);
    this.shape.setCustomValidity(this.#shapeProblem(dims));
    this.#spread.hidden = true;
  }

  /** @param {number[]} dims */
  #shapeProblem(dims) {
    const declared = this.#input.shape ?? [];
    if (!SHAPE.test(this.shape.value.trim())) return "Give whole numbers with commas between them, such as 1, 128.";
    const fits = declared.every((size, axis) => typeof size !== "number" || size === dims[axis]);
    if (declared.length && !(fits && dims.length === declared.length)) return `The model takes ${shapeText(declared)}.`;
    const elements = dims.reduce((product, size) => product * size, 1);
    return elements <= MOST_ELEMENTS ? "" : `This page makes up at most ${MOST_ELEMENTS.toLocaleString()} elements.`;
  }
}

/** The shapes, and any values that were typed. @param {Recipe[]} feed */
export function feedText(feed) {
  const texts = feed.map(({ name, dims, fill }) => `${name} ${shapeText(dims)}${fill ? ` = ${fill}` : ""}`);
  return texts.slice(0, 6).join(", ") + (texts.length > 6 ? ` and ${texts.length - 6} more` : "") || "no inputs";
}

/** @param {Demo} demo */
export function makeFields({ inputs, examples }) {
  /** @type {Field[]} */
  const fields = [];
  for (const input of inputs) fields.push(new Field(input, fields));
  const choice = element("examples");
  choice.append(...examples.map((example, place) => new Option(`example ${place + 1}: ${feedText(example)}`)));
  choice.onchange = () => {
    for (const field of fields) field.show(examples[choice.selectedIndex]);
  };
  choice.onchange();
  element("choice").hidden = examples.length < 2;
  return fields;
}
