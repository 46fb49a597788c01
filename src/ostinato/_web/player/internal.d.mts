// What the player's modules ask of each other.

import type { CompiledModel } from "./compiled-model.mjs";
import type { HostCall } from "./format.mjs";
import type { Prefix } from "./growable.mjs";
import type { InferenceSession } from "./ostinato.mjs";
import type { Rows } from "./rows.mjs";
import type { OnGpu } from "./tensor.mjs";

export type Bytes = Uint8Array<ArrayBuffer>;

/** A tensor as kernels hold it: NumPy's bytes, or strings. One that is on a device has `onGpu`, `prefix` or both instead. */
export interface Dense {
  dtype: string;
  dims: readonly number[];
  data: Bytes | string[];
  onGpu?: OnGpu;
  prefix?: Prefix;
}

/** A tensor, a sequence, a map, or an optional that is empty. */
export type Value = Dense | Value[] | { keys: unknown[]; values: unknown[] } | null;

export interface Launch<Memory> {
  kernel: string;
  grid: number[];
  buffers: Memory[];
}

export interface Recording {
  replay(): void;
  /** Replays, and gives each launch's nanoseconds, which are there once the device has finished. */
  time(): number[];
  release(): void;
}

/** It does what it is told in order, by the time that `finish` resolves. Each session has its own. */
// biome-ignore lint/suspicious/noExplicitAny: only the device knows what its memory is.
export interface Device<Memory = any> {
  readonly provider: "webgpu" | "wasm";
  readonly description: { type: string; name: string; architecture: string; features: string[] };
  /** It has always finished, so its memory can be read at any time. */
  readonly isSynchronous?: boolean;
  /** The kernels that are `certain` to run may be compiled at once. */
  addKernels(binary: Bytes, certain: string[]): Promise<void>;
  prepare(kernels: string[]): Promise<void>;
  /** At least that many zeros. */
  allocate(bytes: number): Memory;
  free(memory: Memory): void;
  /** The offset is in whole words, and the data may change as soon as this returns. */
  write(memory: Memory, data: Bytes, offset?: number): void;
  /** The array is full once the device has finished. */
  read(memory: Memory, bytes: number, rows?: Rows): Bytes;
  record(launches: Launch<Memory>[], sizes: Memory, fault: Memory): Recording | Promise<Recording>;
  finish(): Promise<void>;
  /** Waits for all the work that is queued. `finish` waits only as far as the last read. */
  drain?(): Promise<void>;
  release(): void;
  copyFromBuffer?(buffer: GPUBuffer, memory: Memory, bytes: number, rows?: Rows): void;
  copyToBuffer?(memory: Memory, buffer: GPUBuffer, bytes: number, rows?: Rows): void;
  /** A copy that outlives the session, until it is freed. */
  clone?(memory: Memory, bytes: number): Memory;
  /** Puts the copies so far ahead of what others give the GPU next. */
  submit?(): void;
  createBuffer?(bytes: number): { gpuBuffer: GPUBuffer; download(): Promise<Bytes> };
}

/** What is known of a run that no Plan has served. */
export interface Example {
  refusals: number;
  shapes: [string, readonly number[] | null][];
  values: [string, bigint][];
}

/** Where a session gets its Plans. One that a provider cannot have makes it throw Declined. */
export interface Source {
  /** By provider, the reasons that are known before its device is opened. */
  declined?: Record<string, string>;
  /** Those that it has Plans for, if it cannot compile for any. */
  providers?: string[];
  /** It has all the Plans that it will ever have. */
  isExported?: boolean;
  fill(compiled: CompiledModel): Promise<void>;
  extend(compiled: CompiledModel, example: Example, reason: string): Promise<void>;
  /** Remembers that a compiled model's provider cannot compute the model, so that a later visit need not find out. */
  decline?(compiled: CompiledModel, reason: string): Promise<void>;
  /** For the end of its session. Waits for what it is still writing to the cache. */
  close?(): Promise<void>;
  call(call: HostCall, values: Value[]): Promise<Value[]>;
}

export type Options = InferenceSession.SessionOptions;
export type Fetcher = (name: string, signal: AbortSignal) => Promise<Response | Bytes>;
