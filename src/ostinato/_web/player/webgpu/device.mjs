// The "webgpu" provider.

import { roundUp } from "../dtypes.mjs";
import { OstinatoError } from "../errors.mjs";
import { COPY_DST, COPY_SRC, downloadBuffer } from "../readback.mjs";
import { startsOf } from "../rows.mjs";
import { connect } from "./connection.mjs";
import { Queue } from "./queue.mjs";
import { GpuRecording } from "./recording.mjs";

/** @import { Connection } from "./connection.mjs" */
/** @import { Bytes, Device, Launch } from "../internal.mjs" */
/** @import { Rows } from "../rows.mjs" */

/** Memory of any size, as buffers that each fit one binding. @typedef {GPUBuffer[]} Pieces */
/**
 * A binding has its number, and "sizes", "fault", or the place of a step's buffer and of a piece of that.
 * @typedef {{name: string, source: string, bindings: [number, "sizes" | "fault" | number, number][]}} Program
 */
/** @typedef {Program & {compiling?: Promise<void>, pipeline?: GPUComputePipeline}} Kernel */

const PIECE_BYTES = 128 << 20;
const MANY_BINDINGS = 28;
const UNIFORM_BYTES = 64 << 10;
const UNIFORM = 64;
const STORAGE = 128;

/** @param {boolean} isAskedFor */
export async function openWebGpu(isAskedFor) {
  const device = new WebGpuDevice(await connect());
  if (!isAskedFor && device.description.architecture === "software") {
    throw new OstinatoError("Unavailable", "the adapter is emulated, so it is used only when asked for by name.");
  }
  return device;
}

/** @implements {Device<Pieces>} */
class WebGpuDevice {
  provider = /** @type {const} */ ("webgpu");
  #connection;
  #queue;
  /** @type {Map<string, Kernel>} */
  #kernels = new Map();
  /** @type {Set<Pieces>} */
  #allocated = new Set();
  /** For the pieces that a memory lacks, which its shader never reaches. @type {Pieces[]} */
  #placeholders = [];

  /** @param {Connection} connection */
  constructor(connection) {
    this.#connection = connection;
    this.#queue = new Queue(connection);
    const { adapterInfo, features, limits } = connection.device;
    const present = {
      f16: features.has("shader-f16"),
      many_bindings: limits.maxStorageBuffersPerShaderStage >= MANY_BINDINGS,
      subgroups: features.has("subgroups"),
    };
    this.description = {
      type: "WebGpu",
      name: adapterInfo?.description || `${adapterInfo?.vendor ?? "GPU"} ${adapterInfo?.architecture ?? ""}`.trim(),
      architecture: adapterInfo?.isFallbackAdapter ? "software" : "",
      features: Object.entries(present).flatMap(([feature, isPresent]) => (isPresent ? [feature] : [])),
    };
  }

  /** @param {Bytes} binary @param {string[]} certain */
  async addKernels(binary, certain) {
    for (const [key, program] of Object.entries(JSON.parse(new TextDecoder().decode(binary)))) {
      if (!this.#kernels.has(key)) this.#kernels.set(key, program);
    }
    // They compile while the weights download. The run that needs one that failed reports it.
    this.prepare(certain).catch(() => {});
  }

  /** @param {string[]} keys */
  async prepare(keys) {
    const kernels = keys.map((key) => /** @type {Kernel} */ (this.#kernels.get(key)));
    for (const kernel of kernels) kernel.compiling ??= this.#compile(kernel);
    await Promise.all(kernels.map(({ compiling }) => compiling));
  }

  /** @param {number} bytes */
  allocate(bytes) {
    this.#connection.requireAlive();
    if (bytes > MANY_BINDINGS * PIECE_BYTES) {
      throw new OstinatoError("EPFail", `WebGPU is out of memory: a tensor takes ${bytes} bytes. Run less at once.`);
    }
    const usage = STORAGE | UNIFORM | COPY_SRC | COPY_DST;
    const pieces = spans(0, roundUp(bytes || 1, 16)).map(({ size }) => this.#queue.createBuffer(size, usage));
    this.#allocated.add(pieces);
    return pieces;
  }

  /** @param {Pieces} pieces */
  free(pieces) {
    this.#queue.submit();
    for (const piece of pieces) piece.destroy();
    this.#allocated.delete(pieces);
  }

  /** @param {Pieces} pieces @param {Bytes} data */
  write(pieces, data, start = 0) {
    for (const { piece, offset, size, done } of spans(start, data.length)) {
      this.#queue.write(pieces[piece], offset, data.subarray(done, done + size));
    }
  }

  /** @param {Pieces} pieces @param {number} bytes @param {Rows} [rows] */
  read(pieces, bytes, rows) {
    const [data, all] = [new Uint8Array(bytes), spansOfRows(bytes, rows)];
    for (const [piece, buffer] of pieces.entries()) {
      const own = all.filter((span) => span.piece === piece);
      const length = own.reduce((sum, { size }) => sum + size, 0);
      if (length) this.#queue.read(buffer, data.subarray(own[0].done, own[0].done + length), own);
    }
    return data;
  }

  /** @param {GPUBuffer} buffer @param {Pieces} pieces @param {number} bytes @param {Rows} [rows] */
  copyFromBuffer(buffer, pieces, bytes, rows) {
    for (const { piece, offset, size, done } of spansOfRows(bytes, rows)) {
      this.#queue.encoder.copyBufferToBuffer(buffer, done, pieces[piece], offset, size);
    }
  }

  /** @param {Pieces} pieces @param {GPUBuffer} buffer @param {number} bytes @param {Rows} [rows] */
  copyToBuffer(pieces, buffer, bytes, rows) {
    for (const { piece, offset, size, done } of spansOfRows(bytes, rows)) {
      this.#queue.encoder.copyBufferToBuffer(pieces[piece], offset, buffer, done, size);
    }
  }

  /** @param {Pieces} pieces @param {number} bytes */
  clone(pieces, bytes) {
    return spansOfRows(bytes).map(({ piece, size }) => {
      const copy = this.#queue.createBuffer(size, COPY_SRC | COPY_DST);
      this.#queue.encoder.copyBufferToBuffer(pieces[piece], 0, copy, 0, size);
      return copy;
    });
  }

  submit() {
    this.#queue.submit();
  }

  /** The caller's, so it outlives the session. @param {number} bytes */
  createBuffer(bytes) {
    const connection = this.#connection;
    const gpuBuffer = this.#queue.createBuffer(roundUp(bytes || 1, 16), STORAGE | COPY_SRC | COPY_DST);
    const download = () => {
      return downloadBuffer(connection.device, gpuBuffer, bytes).catch((error) => connection.fail("read", error));
    };
    return { gpuBuffer, download };
  }

  /** @param {Launch<Pieces>[]} launches @param {Pieces} sizes @param {Pieces} fault */
  record(launches, sizes, fault) {
    const { device } = this.#connection;
    const bind = (/** @type {Launch<Pieces>} */ { kernel, grid, buffers }) => {
      const { name, bindings, pipeline } = /** @type {Required<Kernel>} */ (this.#kernels.get(kernel));
      const entries = bindings.map(([binding, argument, piece]) => {
        const pieces = argument === "sizes" ? sizes : argument === "fault" ? fault : buffers[argument];
        const buffer = pieces[piece] ?? this.#placeholder(binding);
        return {
          binding,
          resource: { buffer, size: Math.min(buffer.size, pieces === sizes ? UNIFORM_BYTES : Infinity) },
        };
      });
      const layout = entries.length ? pipeline.getBindGroupLayout(0) : null;
      return { pipeline, grid, group: layout && device.createBindGroup({ label: name, layout, entries }) };
    };
    return new GpuRecording(
      device,
      this.#queue,
      this.#queue.watch("bind a kernel's buffers", () => launches.map(bind)),
    );
  }

  finish() {
    return this.#queue.finish();
  }

  drain() {
    this.#queue.submit();
    return this.#connection.device.queue.onSubmittedWorkDone().catch((error) => this.#connection.fail("run", error));
  }

  release() {
    for (const pieces of this.#allocated) this.free(pieces);
    this.#queue.release();
    this.#kernels.clear();
    // A browser frees destroyed buffers only as it retires later work, and there may never be any.
    this.#connection.device.queue.submit([]);
    this.#connection.device.queue.onSubmittedWorkDone().catch(() => {});
  }

  /** A dispatch may not bind one writable buffer twice. @param {number} binding */
  #placeholder(binding) {
    this.#placeholders[binding] ??= this.allocate(0);
    return this.#placeholders[binding][0];
  }

  /** @param {Kernel} kernel */
  async #compile(kernel) {
    const { device } = this.#connection;
    const module = device.createShaderModule({ label: kernel.name, code: kernel.source });
    try {
      kernel.pipeline = await device.createComputePipelineAsync({ layout: "auto", compute: { module } });
    } catch (error) {
      const [first] = (await module.getCompilationInfo()).messages.filter(({ type }) => type === "error");
      await this.#connection.fail(`compile the shader ${kernel.name}`, first?.message ?? error);
    }
  }
}

/** A range of memory, by piece. `done` counts the bytes before each. @param {number} start @param {number} bytes */
function spans(start, bytes) {
  const found = [];
  for (let done = 0; done < bytes; ) {
    const offset = (start + done) % PIECE_BYTES;
    const size = Math.min(bytes - done, PIECE_BYTES - offset);
    found.push({ piece: Math.floor((start + done) / PIECE_BYTES), offset, size, done });
    done += size;
  }
  return found;
}

/** The same in whole words, for the start of memory or for rows of it. @param {number} bytes @param {Rows} [rows] */
function spansOfRows(bytes, rows) {
  if (!rows) return spans(0, roundUp(bytes, 4));
  return [...startsOf(bytes, rows)].flatMap(([start, before]) =>
    spans(start, rows.width).map((span) => ({ ...span, done: before + span.done })),
  );
}
