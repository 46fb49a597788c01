"""Ranks sentences by their similarity to a query, with MiniLM on the best device present.

python examples/similarity.py [QUERY [SENTENCE ...]]
"""

import statistics
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ostinato as ort

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "Which musical figure keeps repeating?"
SENTENCES = [
    "The bakery on the corner opens at six.",
    "A compiler turns source code into machine code.",
    "An ostinato is a short phrase played over and over.",
    "Heavy rain is expected along the coast tomorrow.",
    "The cellos hold the same bass line through the whole piece.",
]


def tokenize(tokenizer, sentence):
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def embed(session, feed):
    (states,) = session.run(None, feed)
    mean = states[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def milliseconds(session, feed):
    start = time.perf_counter()
    session.run(None, feed)
    return 1000 * (time.perf_counter() - start)


def main(query=QUERY, *sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # A new length compiles nothing, so there is no need to pad.
    tokenizer.no_padding()
    model, feed = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenize(tokenizer, query)

    print("Loading the model. The first time, it is compiled.", flush=True)
    start = time.perf_counter()
    session = ort.InferenceSession(model)
    wanted = embed(session, feed)
    print(f"First result after {time.perf_counter() - start:.1f} s, on {session.get_providers()[0]}.")

    print(f"\n{query}")
    scores = {each: embed(session, tokenize(tokenizer, each)) @ wanted for each in sentences or SENTENCES}
    for sentence in sorted(scores, key=scores.get, reverse=True):
        print(f"  {scores[sentence]:5.2f}  {sentence}")

    latency = statistics.median(milliseconds(session, feed) for _ in range(200))
    stats = session.stats()
    print(f"\nA run of {feed['input_ids'].size} tokens takes {latency:.2f} ms.")
    print(f"Compiles: {stats['compiles']}, captures: {stats['captures']}, replays: {stats['replays']}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
