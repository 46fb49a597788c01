// The interface is onnxruntime-web's.

/** Without `@webgpu/types` or a DOM library that has WebGPU, these are opaque. */
declare global {
  interface GPUBuffer {}
  interface GPUDevice {}
}

export declare namespace Tensor {
  interface DataTypeMap {
    float32: Float32Array;
    float64: Float64Array;
    /** A Float16Array where the engine has one, and otherwise the bits. */
    float16: Uint16Array;
    int8: Int8Array;
    int16: Int16Array;
    int32: Int32Array;
    int64: BigInt64Array;
    uint8: Uint8Array;
    uint16: Uint16Array;
    uint32: Uint32Array;
    uint64: BigUint64Array;
    bool: Uint8Array;
    string: string[];
    /** Two to a byte, the first in the low bits. */
    int4: Int8Array;
    uint4: Uint8Array;
    /** Each real part, and then its imaginary one. */
    complex64: Float32Array;
    complex128: Float64Array;
    /** These are each element's bits. */
    bfloat16: Uint16Array;
    float8_e4m3fn: Uint8Array;
    float8_e4m3fnuz: Uint8Array;
    float8_e5m2: Uint8Array;
    float8_e5m2fnuz: Uint8Array;
    float8_e8m0fnu: Uint8Array;
    float6_e2m3fn: Uint8Array;
    float6_e3m2fn: Uint8Array;
    float4_e2m1fn: Uint8Array;
    int2: Uint8Array;
    uint2: Uint8Array;
  }
  type Type = keyof DataTypeMap;
  type DataType = DataTypeMap[Type];
  type DataLocation = "cpu" | "gpu-buffer" | "none";

  interface GpuBufferOptions<T extends Type = Type> {
    dataType?: T;
    dims: readonly number[];
    /** Replaces the copy that `getData` makes, for which the buffer needs COPY_SRC. */
    download?(): Promise<DataTypeMap[T]>;
    dispose?(): void;
  }
}

export declare class Tensor<T extends Tensor.Type = Tensor.Type> {
  constructor(
    type: T,
    data: Tensor.DataTypeMap[T] | Uint8ClampedArray | readonly (number | bigint | boolean | string)[],
    dims?: readonly number[],
  );
  constructor(data: Tensor.DataTypeMap[T] | readonly string[] | readonly boolean[], dims?: readonly number[]);
  /** The buffer is one of `env.webgpu.device`. */
  static fromGpuBuffer<T extends Tensor.Type = "float32">(
    buffer: GPUBuffer,
    options: Tensor.GpuBufferOptions<T>,
  ): Tensor<T>;
  readonly type: T;
  readonly dims: readonly number[];
  readonly size: number;
  readonly location: Tensor.DataLocation;
  readonly data: Tensor.DataTypeMap[T];
  readonly gpuBuffer: GPUBuffer;
  /** Moves a tensor from the GPU to the CPU. With `releaseData` its buffer is freed now, and not by `dispose`. */
  getData(releaseData?: boolean): Promise<Tensor.DataTypeMap[T]>;
  reshape(dims: readonly number[]): Tensor<T>;
  dispose(): void;
}

/** A sequence is an array, a map is a Map, and an empty optional is null. */
export type OnnxValue = Tensor | readonly OnnxValue[] | ReadonlyMap<string | number | bigint, unknown> | null;
export type ModelSource = string | URL | ArrayBufferLike | ArrayBufferView | Blob;

export declare namespace InferenceSession {
  type OutputLocation = "cpu" | "cpu-pinned" | "gpu-buffer";

  interface Progress {
    /** Downloads count bytes, with a total of 0 if it is unknown. "compile" goes from 0 to 1. */
    stage: "model" | "weights" | "compiler" | "compile";
    loaded: number;
    total: number;
  }

  interface SessionOptions {
    /** "webgpu" and "wasm", tried in order. By default, a real GPU if there is one. */
    executionProviders?: readonly (string | { readonly name: string })[];
    /** On by default. */
    enableGraphCapture?: boolean;
    enableProfiling?: boolean;
    /** Whether the full build keeps what it compiles in the browser's cache. On by default. */
    enablePlanCache?: boolean;
    preferredOutputLocation?: OutputLocation | Readonly<Record<string, OutputLocation>>;
    freeDimensionOverrides?: Readonly<Record<string, number>>;
    externalData?: readonly (string | { path: string; data: ModelSource })[];
    onProgress?(progress: Progress): void;
    extra?: { ostinato?: { max_records?: number | string }; [name: string]: unknown };
    /** onnxruntime's other options have no effect. */
    [name: string]: unknown;
  }

  interface RunOptions {
    terminate?: boolean;
    /** With a `gpu_graph_id` of -1 a run neither captures nor replays. Each other id has records of its own. */
    extra?: { gpu_graph_id?: number | string; [name: string]: unknown };
    [name: string]: unknown;
  }

  type ValueMetadata =
    | { name: string; isTensor: true; type: Tensor.Type; shape: readonly (number | string)[] }
    | { name: string; isTensor: false };

  type FeedsType = Readonly<Record<string, OnnxValue>>;
  /** Names, or for each name null or a tensor to fill. */
  type FetchesType = readonly string[] | Readonly<Record<string, Tensor | null>>;

  interface Stats {
    compiles: number;
    captures: number;
    replays: number;
    eagerRuns: number;
    records: number;
    hostNodes: string[];
  }

  interface Frame {
    frame: { name: string; type: "function" };
    metrics: Record<string, number | string>;
    children: Frame[];
  }

  /** As JSON, it is a .hatchet file. */
  type Profile = [Frame, Record<string, Record<string, { name: string; arch: string }>>];
}

export declare class InferenceSession {
  private constructor();
  static create(model: ModelSource, options?: InferenceSession.SessionOptions): Promise<InferenceSession>;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly InferenceSession.ValueMetadata[];
  readonly outputMetadata: readonly InferenceSession.ValueMetadata[];
  /** The provider that runs the model. */
  readonly provider: "webgpu" | "wasm";
  /** Why each provider before it does not. */
  readonly declined: Readonly<Record<string, string>>;
  run<Result extends OnnxValue = Tensor>(
    feeds: InferenceSession.FeedsType,
    options?: InferenceSession.RunOptions,
  ): Promise<Record<string, Result>>;
  run<Result extends OnnxValue = Tensor>(
    feeds: InferenceSession.FeedsType,
    fetches: InferenceSession.FetchesType,
    options?: InferenceSession.RunOptions,
  ): Promise<Record<string, Result>>;
  stats(): InferenceSession.Stats;
  startProfiling(): void;
  /** The runs that have ended since profiling started. */
  endProfiling(): InferenceSession.Profile;
  /** Takes effect after the runs that were asked for before it. */
  release(): Promise<void>;
}

export declare const env: {
  /** Below "error", a provider that is passed over is told of on the console. */
  logLevel: "verbose" | "info" | "warning" | "error" | "fatal";
  /** A session reads these as it is created. */
  wasm: {
    /** By default one for each core, up to 4. Creating a session sets it to the number that can be had. */
    numThreads?: number;
    /** Whether kernels run in a worker, so that the calling thread stays free. */
    proxy?: boolean;
    /** onnxruntime's other settings have no effect. */
    [name: string]: unknown;
  };
  webgpu: {
    powerPreference?: "low-power" | "high-performance";
    /** The device that sessions share, once one has opened it. Set it to have them use yours. */
    device?: GPUDevice;
  };
};

declare const ostinato: { env: typeof env; InferenceSession: typeof InferenceSession; Tensor: typeof Tensor };
export default ostinato;
