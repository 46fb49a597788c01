/** A module of Node's, under a name that bundlers do not follow. @param {string} name @returns {Promise<any>} */
export function nodeModule(name) {
  return import(/* @vite-ignore */ /* webpackIgnore: true */ `node:${name}`);
}
