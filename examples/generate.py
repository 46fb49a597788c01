"""Streams a chat model's answer, on the best device present. The first run exports the model to ONNX.

python examples/generate.py [QUESTION] [--tokens N] [--model FILE]
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np

import ostinato as ort

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = Path("build/smollm2/model.onnx")
QUESTION = "What is an ostinato in music?"
PAST, PRESENT = "past_key_values", "present"
TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Decoder:
    """One text, whose cache stays on the device and grows in place, up to `capacity` tokens."""

    def __init__(self, session, capacity, head_width):
        self.session, self.binding, self.length = session, session.io_binding(), 0
        self.takes_positions = any(each.name == "position_ids" for each in session.get_inputs())
        self.binding.bind_output("logits")
        self.caches = []
        for each in session.get_inputs():
            if each.name.startswith(PAST):
                empty = np.zeros((1, each.shape[1], 0, head_width), TYPES[each.type])
                cache = session.create_growable_ortvalue(empty, axis=2, capacity=capacity)
                self.binding.bind_ortvalue_input(each.name, cache)
                self.binding.bind_ortvalue_output(each.name.replace(PAST, PRESENT), cache)
                self.caches.append(cache)
        # A prompt's length seldom comes again, so it is not worth a record.
        self.unrecorded = ort.RunOptions()
        self.unrecorded.add_run_config_entry("gpu_graph_id", "-1")

    def feed(self, tokens):
        """Appends tokens to the text, and gives the logits of the next one."""
        length = self.length + len(tokens)
        self.binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        self.binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
        if self.takes_positions:
            self.binding.bind_cpu_input("position_ids", np.arange(self.length, length, dtype=np.int64)[None])
        self.session.run_with_iobinding(self.binding, self.unrecorded if len(tokens) > 1 else None)
        self.length = length
        return self.binding.get_outputs()[0].numpy()[0, -1]

    def rewind(self, length=0):
        """Forgets all but the first tokens. What follows replays the records that are there."""
        for cache in self.caches:
            cache.truncate(length)
        self.length = length


def generate(decoder, prompt, count, end=None):
    """Yields the likeliest token, again and again."""
    tokens = prompt
    for _ in range(count):
        tokens = [int(decoder.feed(tokens).argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def export(model, path):
    """Writes a causal model of transformers with its cache as inputs and outputs, and the last token's logits."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(input_ids, attention_mask, position_ids, cache, logits_to_keep=1).logits
            return logits.float(), *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    config = model.config
    caches = [f".{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask", "position_ids")}
    inputs |= {PAST + name: {0: "batch", 2: "past"} for name in caches} | {"attention_mask": {0: "batch", 1: "total"}}
    outputs = {"logits": {0: "batch"}} | {PRESENT + name: {0: "batch", 2: "total"} for name in caches}
    past = (torch.zeros(2, config.num_key_value_heads, 2, config.head_dim, dtype=model.dtype) for _ in caches)
    example = torch.ones(2, 3, dtype=int), torch.ones(2, 5, dtype=int), torch.arange(2, 5).repeat(2, 1), *past
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    # The tracing exporter takes seconds where the newer one takes minutes, and warns of each size that it meets.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
        torch.onnx.export(Step().eval(), example, unfinished, opset_version=18, dynamo=False, **names)
    unfinished.replace(path)


def main():
    import transformers

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    parser.add_argument("--model", type=Path, help="another export of the same model, such as one with 4-bit weights")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not arguments.model and not EXPORT.exists():
        print(f"Exporting {REPOSITORY} to {EXPORT}.", flush=True)
        export(transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32"), EXPORT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    print("Loading the model. The first time, it is compiled.\n", flush=True)
    session = ort.InferenceSession(arguments.model or EXPORT)
    decoder = Decoder(
        session, len(prompt) + arguments.tokens, transformers.AutoConfig.from_pretrained(REPOSITORY).head_dim
    )
    streamer, times = transformers.TextStreamer(tokenizer), []
    for token in generate(decoder, prompt, arguments.tokens, tokenizer.eos_token_id):
        times.append(time.perf_counter())
        streamer.put(np.array([token]))
    streamer.end()

    if len(times) > 1:
        print(f"\n{1 / np.median(np.diff(times)):.0f} tokens a second on {session.get_providers()[0]}.")
    print("Compiles: {compiles}, captures: {captures}, replays: {replays}.".format(**session.stats()))


if __name__ == "__main__":
    main()
