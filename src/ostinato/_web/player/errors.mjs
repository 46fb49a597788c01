/** Its `name` is that of onnxruntime's exception, such as InvalidArgument. */
export class OstinatoError extends Error {
  /** @param {string} name @param {string} message */
  constructor(name, message) {
    super(message);
    this.name = name;
  }
}

/** The compiler can make no Plan for a provider. Another may fare better. */
export class Declined extends OstinatoError {
  /** @param {string} message */
  constructor(message) {
    super("NotImplemented", message);
  }
}

/** A kernel has met a bad index. */
export class Fault extends OstinatoError {
  /** @param {string} message */
  constructor(message) {
    super("InvalidArgument", message);
  }
}

/** @param {string} message */
export function invalidArgument(message) {
  return new OstinatoError("InvalidArgument", message);
}

/** @param {unknown} error */
export function messageOf(error) {
  return (error instanceof Error ? error.message : String(error)).replace(/\.$/, "");
}

/** @param {unknown} error @param {string} name */
export function isNamed(error, name) {
  return error instanceof OstinatoError && error.name === name;
}

/** @param {Iterable<string>} names */
export function listed(names) {
  return [...names].map((name) => `'${name}'`).join(", ") || "none";
}
