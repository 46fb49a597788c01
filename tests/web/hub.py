"""Tiny seeded models, laid out as a model hub serves them to transformers.js."""

import json

import numpy as np

from tests.support import build, normal

WORDS = ["?", "the", "cat", "sat", "on", "mat", "a", "kitten", "rests", "rug", "why", "is", "sky", "blue", "red", "up"]
_TOKENIZER = {
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    "model": {"type": "WordPiece", "unk_token": "?", "vocab": {word: number for number, word in enumerate(WORDS)}},
}
_TEXT_FILES = {
    "tokenizer.json": _TOKENIZER,
    "tokenizer_config.json": {"pad_token": "?", "unk_token": "?", "chat_template": "{{ messages[0].content }}"},
}

ENCODER = build(
    """g (int64[B, N] input_ids, int64[B, N] attention_mask) => (float[B, N, 8] last_hidden_state) {
        rows = Gather(table, input_ids)
        mixed = MatMul(rows, w)
        last_hidden_state = Tanh(mixed) }""",
    table=normal(len(WORDS), 32),
    w=normal(32, 8) / 4,
)
CLASSIFIER = build(
    """g (float[B, 3, H, W] pixel_values) => (float[B, 5] logits) {
        features = Conv(pixel_values, filters)
        logits = ReduceMean<keepdims = 0>(features, axes) }""",
    filters=normal(5, 3, 3, 3) / 3,
    axes=np.array([2, 3]),
)


def _four_bit(name, columns):
    blocks = np.random.default_rng(columns).integers(0, 256, (columns, 1, 16), np.uint8)
    return {name: blocks, f"{name}_scales": np.abs(normal(columns)) / 8}


DECODER = build(
    """g (int64[batch_size, N] input_ids, int64[batch_size, S] attention_mask,
          float[batch_size, 1, P, 16] "past_key_values.0.key", float[batch_size, 1, P, 16] "past_key_values.0.value")
        => (float[batch_size, N, 16] logits,
            float[batch_size, 1, S, 16] "present.0.key", float[batch_size, 1, S, 16] "present.0.value") {
        count = ReduceSum<keepdims = 0>(attention_mask, one)
        place = Sub(count, one)
        last = Cast<to = 6>(place)
        width = Shape<start = 1>(attention_mask)
        total = Cast<to = 6>(width)
        x = Gather(table, input_ids)
        heads = com.microsoft.MatMulNBits<K = 32, N = 64, bits = 4, block_size = 32>(x, qkv, qkv_scales)
        mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            heads, , , "past_key_values.0.key", "past_key_values.0.value", last, total)
        y = Add(x, mixed)
        logits = com.microsoft.MatMulNBits<K = 32, N = 16, bits = 4, block_size = 32>(y, head, head_scales) }""",
    one=np.array([1]),
    table=normal(len(WORDS), 32, seed=1),
    **_four_bit("qkv", 64),
    **_four_bit("head", len(WORDS)),
)

_REPOSITORIES = {
    "Xenova/all-MiniLM-L6-v2": {"onnx/model.onnx": ENCODER, "config.json": {"model_type": "bert"}, **_TEXT_FILES},
    "Xenova/resnet-50": {
        "onnx/model.onnx": CLASSIFIER,
        "config.json": {"model_type": "resnet", "id2label": dict(enumerate("abcde"))},
        "preprocessor_config.json": {
            "image_processor_type": "ViTImageProcessor",
            "do_rescale": True,
            "rescale_factor": 1 / 255,
        },
    },
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "onnx/model_q4.onnx": DECODER,
        "config.json": {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "num_key_value_heads": 1},
        "generation_config.json": {},
        **_TEXT_FILES,
    },
}


def write_hub(folder):
    """The paths of the .onnx files."""
    for repository, files in _REPOSITORIES.items():
        for name, contents in files.items():
            (path := folder / repository / "resolve/main" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
    return sorted(folder.rglob("*.onnx"))
