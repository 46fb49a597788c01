/** @param {string} id @returns {any} */
export function element(id) {
  return document.getElementById(id);
}

/** A copy of a template's element. @param {string} id @returns {any} */
export function copyOf(id) {
  return element(id).content.firstElementChild.cloneNode(true);
}

/** Sets the text of descendants, by selector. @param {any} parent @param {Record<string, string>} texts */
export function fillIn(parent, texts) {
  for (const [selector, text] of Object.entries(texts)) parent.querySelector(selector).textContent = text;
}

/** @param {readonly (number | string | null)[]} shape */
export function shapeText(shape) {
  return `[${shape.map((size) => size ?? "?").join(", ")}]`;
}
