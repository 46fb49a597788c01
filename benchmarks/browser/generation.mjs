// What generation.py does in a page. Its import map decides which runtime the library gets.

import { AutoModelForCausalLM, AutoTokenizer, env, Tensor } from "/library/transformers.web.js";

let model;
let tokenizer;

function feedOf(tokens) {
  const row = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
  return { input_ids: row(tokens), attention_mask: row(tokens.map(() => 1)) };
}

/** The milliseconds that it takes. */
export async function load(sessionOptions, threads) {
  Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "/", useBrowserCache: false });
  Object.assign(env.backends.onnx.wasm, { numThreads: threads, wasmPaths: "/peer/" });
  tokenizer = await AutoTokenizer.from_pretrained("model");
  const start = performance.now();
  const options = { device: "wasm", dtype: "fp32", subfolder: "", session_options: sessionOptions };
  model = await AutoModelForCausalLM.from_pretrained("model", options);
  return performance.now() - start;
}

/** Greedily. The rate counts from the first new token to the last. */
export async function generate(prompt, count) {
  const times = [];
  const streamer = { put: () => times.push(performance.now()), end() {} };
  const options = { min_new_tokens: count, max_new_tokens: count, do_sample: false, streamer };
  const sequence = await model.generate({ ...feedOf(tokenizer.encode(prompt)), ...options });
  const tokens = Array.from(sequence.data, Number);
  const rate = (1000 * (count - 1)) / (times.at(-1) - times[1]);
  return { tokens, text: tokenizer.decode(tokens.slice(-count)), first: times[1] - times[0], rate };
}

/** Those that follow these tokens, which are fed one by one as in generating. */
export async function logitsAfter(tokens) {
  let outputs;
  for (let end = 1; end <= tokens.length; end++) {
    const cache = Object.entries(outputs ?? {}).filter(([name]) => name !== "logits");
    const past_key_values = Object.fromEntries(cache.map(([name, x]) => [name.replace("present", "past_key_values"), x]));
    const { input_ids } = feedOf(tokens.slice(end - 1, end));
    outputs = await model({ ...feedOf(tokens.slice(0, end)), input_ids, ...(outputs && { past_key_values }) });
  }
  return Array.from(outputs.logits.data);
}
