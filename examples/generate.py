"""Streams a chat model's answer, on the best device present. It runs on onnxruntime-genai too, but for the import.

python examples/generate.py FOLDER [QUESTION]
"""

import argparse
import json
import time

import ostinato.genai as og


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="from onnxruntime-genai's builder, or from Optimum")
    parser.add_argument("question", nargs="?", default="What is an ostinato in music?")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    arguments = parser.parse_args()

    model = og.Model(arguments.folder)
    tokenizer = og.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": arguments.question}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))

    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + arguments.tokens)
    generator, stream, times = og.Generator(model, params), tokenizer.create_stream(), []
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        times.append(time.perf_counter())
        print(stream.decode(generator.get_next_tokens()[0]), end="", flush=True)
    if len(times) > 1:
        print(f"\n\n{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second on {model.device_type}.")


if __name__ == "__main__":
    main()
