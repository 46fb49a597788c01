import { ARRAYS, bytesOf, dataLength, fromKernelBytes, isPacked, volume } from "./dtypes.mjs";
import { env } from "./env.mjs";
import { invalidArgument, listed } from "./errors.mjs";
import { downloadBuffer } from "./readback.mjs";

/** @import { Bytes, Dense } from "./internal.mjs" */
/** @import { Tensor as Declared } from "./ostinato.mjs" */

/** @typedef {{gpuBuffer: GPUBuffer, download(): Promise<any>, dispose?(): void}} OnGpu */

const ON_GPU = Symbol("on the GPU");
const SEALED = Symbol("sealed");
/**
 * An output is sealed until the caller asks for its data or its buffer. Nobody can have changed it, so a run need not
 * copy it, and knows it again by the identity of its contents.
 * @type {WeakMap<object, {contents: Dense, isFed: boolean}>}
 */
const sealed = new WeakMap();

/** @implements {Declared} */
export class Tensor {
  /** @type {any} */
  #data;
  /** @type {OnGpu | undefined} */
  #onGpu;
  /** @type {Promise<any> | undefined} */
  #download;

  /** @param {any} type @param {any} [data] @param {any} [dims] */
  constructor(type, data, dims) {
    if (typeof type !== "string") [type, data, dims] = [typeOfData(type), type, data];
    if (type !== "string" && !ARRAYS.has(type)) {
      throw invalidArgument(`there is no tensor type '${type}'. They are ${listed(["string", ...ARRAYS.keys()])}.`);
    }
    if (data?.[SEALED]) sealed.set(this, { contents: data[SEALED], isFed: false });
    if (data?.[SEALED] || data?.[ON_GPU]) this.#onGpu = data[ON_GPU];
    else this.#data = typedData(type, data);
    /** @type {Declared.Type} */
    this.type = type;
    this.dims = checkedDims(dims ?? (this.#data && [this.#data.length]));
    this.size = volume(this.dims);
    const needed = dataLength(type, this.size);
    if (this.#data && this.#data.length !== needed) {
      throw invalidArgument(`a tensor of shape [${dims}] needs data of length ${needed}, not ${this.#data.length}.`);
    }
  }

  /** @param {GPUBuffer} gpuBuffer @param {Declared.GpuBufferOptions} options */
  static fromGpuBuffer(gpuBuffer, { dataType = "float32", dims, download, dispose }) {
    if (/^(string|complex)/.test(dataType) || isPacked(dataType))
      throw invalidArgument(`a GPU buffer cannot hold ${dataType}.`);
    const device = env.webgpu.device;
    download ??= async () => {
      const bytes = await downloadBuffer(device ?? env.webgpu.device, gpuBuffer, bytesOf(dataType, dims));
      return fromKernelBytes(dataType, bytes);
    };
    return new Tensor(dataType, { [ON_GPU]: { gpuBuffer, download, dispose } }, dims);
  }

  /** @returns {Declared.DataLocation} */
  get location() {
    return this.#data ? "cpu" : this.#onGpu ? "gpu-buffer" : sealed.has(this) ? "cpu" : "none";
  }

  get data() {
    this.#requireAlive();
    if (this.location !== "cpu") throw invalidArgument("the tensor is on the GPU. Call getData() first.");
    const seal = sealed.get(this);
    if (seal && !this.#data) {
      const { dtype, dims, prefix } = seal.contents;
      const bytes = /** @type {Bytes} */ (seal.contents.data);
      // A run that has not started yet may still need the bytes as they are.
      this.#data = fromKernelBytes(dtype, prefix?.whole.read(dims) ?? (seal.isFed ? bytes.slice() : bytes));
    }
    sealed.delete(this);
    return this.#data;
  }

  get gpuBuffer() {
    this.#requireAlive();
    if (this.#data || !this.#onGpu) throw invalidArgument("the tensor is on the CPU, and has no GPU buffer.");
    sealed.delete(this);
    return this.#onGpu.gpuBuffer;
  }

  async getData(releaseData = false) {
    if (!this.#data && this.#onGpu) {
      this.#download ??= this.#onGpu.download().finally(() => {
        this.#download = undefined;
      });
      const data = await this.#download;
      if (!this.#onGpu) return data;
      this.#data = data;
    }
    const { data } = this;
    if (releaseData) this.#freeBuffer();
    return data;
  }

  /** It shares this tensor's data, or borrows its buffer. @param {readonly number[]} dims @returns {Tensor} */
  reshape(dims) {
    if (volume(checkedDims(dims)) !== this.size) {
      throw invalidArgument(`a tensor of shape [${this.dims}] cannot take the shape [${dims}].`);
    }
    if (this.location !== "gpu-buffer") return new Tensor(this.type, this.data, dims);
    return Tensor.fromGpuBuffer(this.gpuBuffer, { dataType: this.type, dims, download: this.#onGpu?.download });
  }

  dispose() {
    this.#freeBuffer();
    this.#data = undefined;
    sealed.delete(this);
  }

  #freeBuffer() {
    this.#onGpu?.dispose?.();
    this.#onGpu = undefined;
  }

  #requireAlive() {
    if (this.location === "none") throw invalidArgument("the tensor has been disposed.");
  }
}

/** @param {Dense} contents */
export function sealedTensor(contents) {
  return new Tensor(contents.dtype, { [SEALED]: contents, [ON_GPU]: contents.onGpu }, contents.dims);
}

/** For a run to take as they are. Nothing, unless the tensor is sealed and has its own type and shape. @param {Tensor} tensor */
export function sealedContents(tensor) {
  const seal = sealed.get(tensor);
  if (seal?.contents.dtype !== tensor.type || seal.contents.dims.join() !== tensor.dims.join()) return;
  seal.isFed = true;
  return seal.contents;
}

/** Unlike `instanceof`, it knows the arrays of another frame. @param {any} data @returns {string} */
export function arrayName(data) {
  const name = data?.[Symbol.toStringTag] ?? (Array.isArray(data) ? "Array" : typeof data);
  return name === "Uint8ClampedArray" ? "Uint8Array" : name;
}

/** @param {any} data */
function typeOfData(data) {
  if (Array.isArray(data) && typeof data[0] === "string") return "string";
  if (Array.isArray(data) && typeof data[0] === "boolean") return "bool";
  for (const [type, Elements] of ARRAYS) if (Elements.name === arrayName(data)) return type;
  throw invalidArgument(`a tensor's type does not follow from this ${arrayName(data)}. Give the type first.`);
}

/** @param {string} type @param {any} data */
function typedData(type, data) {
  if (type === "string") {
    if (Array.isArray(data) && data.every((item) => typeof item === "string")) return data;
    throw invalidArgument("a string tensor's data is an array of strings.");
  }
  const Elements = ARRAYS.get(type);
  const found = arrayName(data);
  if (data instanceof Elements) return data;
  if (
    found === Elements.name ||
    (type === "float16" && found === "Uint16Array") ||
    (isPacked(type) && /^U?int8Array/i.test(found))
  ) {
    return new Elements(data.buffer, data.byteOffset, data.length);
  }
  const isBits = type.includes("float") && !Elements.name.startsWith("Float");
  if (found === "Array" && !isBits && !isPacked(type)) return Elements.from(data, /int64/.test(type) ? BigInt : Number);
  throw invalidArgument(`a tensor of ${type} takes ${Elements.name} data, but this is ${found}.`);
}

/** @param {unknown} dims @returns {readonly number[]} */
function checkedDims(dims) {
  if (Array.isArray(dims) && dims.every((size) => Number.isSafeInteger(size) && size >= 0)) return [...dims];
  throw invalidArgument(`a tensor's dims are an array of whole numbers that are not negative, but these are ${dims}.`);
}
