// Only type-checked: what a program may write against the declarations, and what it may not.

import { env, InferenceSession, Tensor } from "../../src/ostinato/_web/player/ostinato.mjs";

env.wasm.numThreads = 1;
const session = await InferenceSession.create("model.json", {
  executionProviders: [{ name: "webgpu" }, "wasm"],
  graphOptimizationLevel: "all",
  preferredOutputLocation: { y: "gpu-buffer" },
  onProgress: ({ loaded, total }) => console.log(loaded / total),
});
const ids = new Tensor("int64", BigInt64Array.of(1n, 2n), [1, 2]);
const { y } = await session.run({ ids }, ["y"], { extra: { gpu_graph_id: -1 } });
export const first: bigint = ids.data[0];
export const floats: Float32Array = await Tensor.fromGpuBuffer(y.gpuBuffer, { dims: y.dims }).getData();

// @ts-expect-error: the data is not of the type.
new Tensor("int64", new Float32Array(2));
// @ts-expect-error: a feed is a tensor.
session.run({ ids: 7 });
