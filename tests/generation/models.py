"""Tiny seeded decoders in the styles of the real exporters, with onnxruntime's logits for a whole text."""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import ostinato.genai as og
from tests.support import CPU, build, normal, reference

VOCABULARY, CONTEXT, WIDTH, END, PAD = 50, 600, 32, 2, 0
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}{{ '<a>' * add_generation_prompt }}"
WORDS = ["<pad>", "<u>", "</s>", "<a>", "<s>", "Ã", "©", "Ġ", *"abcdefghijklmnopqrstuvwxyz0123456789.,!?-+"]

_HEAD = """
    sum, "", "", residual = com.microsoft.SkipSimplifiedLayerNormalization(x, mixed, gain)
    up = MatMul(sum, w_up)
    bent = Tanh(up)
    hidden = Add(residual, bent)
    logits = MatMul(hidden, w_head) }"""
_CACHES = "float[B, 1, P, D] 'past_key_values.0.key', float[B, 1, P, D] 'past_key_values.0.value'"
_OUTPUTS = f"float[B, T, {VOCABULARY}] logits, float[B, 1, S, D] 'present.0.key', float[B, 1, S, D] 'present.0.value'"
# As onnxruntime-genai's builder writes it.
_GROUPED = f"""g (int64[B, T] input_ids, int64[B, S] attention_mask, {_CACHES}) => ({_OUTPUTS}) {{
    x = Gather(table, input_ids)
    counts = ReduceSum<keepdims = 0>(attention_mask, ones)
    lasts = Sub(counts, one)
    short_lasts = Cast<to = 6>(lasts)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    short_total = Cast<to = 6>(total)
    ANGLES
    qkv = MatMul(x, w_qkv)
    mixed, 'present.0.key', 'present.0.value' = com.microsoft.GroupQueryAttention<
        num_heads = 2, kv_num_heads = 1, do_rotary = 1 ATTRIBUTES
    >(qkv, "", "", 'past_key_values.0.key', 'past_key_values.0.value', short_lasts, short_total, cosines, sines)"""
_ANGLES = "cosines = Cos(angles) sines = Sin(angles)"
# LongRoPE, as in Phi-3.
_RESCALED_ANGLES = """is_long = Greater(total, short)
    cosines, sines = If(is_long)<
        then_branch = long () => (c, s) { c = Cos(slower) s = Sin(slower) },
        else_branch = usual () => (c, s) { c = Cos(angles) s = Sin(angles) }>"""
# As Optimum writes it.
_MASKED = f"""g (int64[B, T] input_ids, int64[B, S] attention_mask, int64[B, T] position_ids, {_CACHES} STATE_IN)
    => ({_OUTPUTS} STATE_OUT) {{
    words = Gather(table, input_ids)
    places = Gather(w_places, position_ids)
    embedded = Add(words, places)
    EMBEDDED
    head = Unsqueeze(x, ones)
    q = MatMul(head, w_q)
    k = MatMul(head, w_k)
    v = MatMul(head, w_v)
    'present.0.key' = Concat<axis = 2>('past_key_values.0.key', k)
    'present.0.value' = Concat<axis = 2>('past_key_values.0.value', v)
    keys = Transpose<perm = [0, 1, 3, 2]>('present.0.key')
    scores = MatMul(q, keys)
    past_shape = Shape('past_key_values.0.key')
    past = Gather(past_shape, two)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    columns = Range(zero, total, one)
    flat_rows = Range(past, total, one)
    rows = Unsqueeze(flat_rows, ones)
    causal = LessOrEqual(columns, rows)
    wide_mask = Unsqueeze(attention_mask, middle)
    is_text = Cast<to = 9>(wide_mask)
    visible = And(causal, is_text)
    masked = Where(visible, scores, lowest)
    weights = Softmax(masked)
    attended = MatMul(weights, 'present.0.value')
    flat = Squeeze(attended, ones)
    mixed = MatMul(flat, w_o)"""
_RUNNING_SUM = """sums = CumSum(embedded, one)
    running = Add(sums, 'past.1.recurrent')
    'present.1.recurrent' = Slice(running, last, far, ones)
    bounded = Sin(running)
    x = Add(embedded, bounded)"""
# A size that depends on the data, so that the host has a part in each step.
_HOST_STEP = """chosen = Greater(input_ids, far)
    found = NonZero(chosen)
    none = Cast<to = 1>(found)
    nothing = ReduceSum<keepdims = 0>(none)
    x = Add(embedded, nothing)"""


def _masked(embedded, state_in="", state_out=""):
    return _MASKED.replace("EMBEDDED", embedded).replace("STATE_IN", state_in).replace("STATE_OUT", state_out)


def _grouped(angles=_ANGLES, attributes=""):
    return _GROUPED.replace("ANGLES", angles).replace("ATTRIBUTES", attributes)


_STATE = f", float[B, 1, {WIDTH}] '%s.1.recurrent'"
GRAPHS = {
    "grouped": _grouped(),
    "windowed": _grouped(attributes=", local_window_size = 5, sliding_window_cache = 1"),
    "rescaled": _grouped(_RESCALED_ANGLES),
    "masked": _masked("x = Identity(embedded)"),
    "recurrent": _masked(_RUNNING_SUM, _STATE % "past", _STATE % "present"),
    "hosted": _masked(_HOST_STEP),
}
SHORT = 12


def serialised(graph):
    shapes = {"qkv": 64, "q": 16, "k": 16, "v": 16, "up": WIDTH, "head": VOCABULARY}
    weights = {f"w_{name}": normal(WIDTH, size, seed=i) / 4 for i, (name, size) in enumerate(shapes.items())}
    weights |= {
        "w_o": normal(16, WIDTH) / 2,
        "w_places": normal(CONTEXT, WIDTH) / 2,
        "table": normal(VOCABULARY, WIDTH),
    }
    # The end and the padding come only where a test asks for them.
    weights["w_head"][:, [END, PAD]] = 0
    angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(8)).astype(np.float32)
    weights |= {"angles": angles, "slower": angles / 3, "gain": np.ones(WIDTH, np.float32), "lowest": np.float32(-1e30)}
    weights |= {
        "zero": 0,
        "one": 1,
        "two": 2,
        "short": SHORT,
        "ones": [1],
        "middle": [1, 2],
        "last": [-1],
        "far": [2**40],
    }
    return build((graph + _HEAD).replace("'", '"'), **weights)


def write(folder, style="grouped", **changes):
    """A folder as the builder leaves it, or as Optimum does for the style "masked"."""
    import tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(serialised(GRAPHS[style]))
    common = {"vocab_size": VOCABULARY, "bos_token_id": 4, "eos_token_id": END, "pad_token_id": PAD}
    if style == "masked":
        sizes = {"max_position_embeddings": CONTEXT, "num_attention_heads": 2, "hidden_size": WIDTH}
        (folder / "config.json").write_text(json.dumps(common | sizes | changes))
    else:
        decoder = {"filename": "model.onnx", "head_size": 16, "num_key_value_heads": 1}
        model = common | {"context_length": CONTEXT, "type": style, "decoder": decoder} | changes
        (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": {"top_k": 50}}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(WORDS)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 4)])
    tokenizer.add_special_tokens(WORDS[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))
    return folder


@cache
def _scratch():
    return tempfile.TemporaryDirectory()


@cache
def opened(style="grouped", provider=CPU, ends=(END,)):
    """Shared among the tests, so that each is compiled once."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    config = og.Config(write(folder, style, eos_token_id=list(ends)))
    config.set_provider_option(provider, *(("use_tf32", "0") if "CUDA" in provider else ("unused", "")))
    return og.Model(config)


def generator(model, prompt=None, speculation=None, **options):
    params = og.GeneratorParams(model)
    params.set_search_options(**options)
    params.set_speculative_options(**speculation or {})
    made = og.Generator(model, params)
    if prompt is not None:
        made.append_tokens(prompt)
    return made


def finish(made):
    """The tokens of each step, as [rows, steps]."""
    steps = []
    while not made.is_done():
        made.generate_next_token()
        steps.append(made.get_next_tokens())
    return np.array(steps).T


@cache
def _reference(style):
    return reference(serialised(GRAPHS[style].replace(", sliding_window_cache = 1", "")))


def expected_logits(style, text):
    """For every position, from one run without a cache."""
    session, empty = _reference(style), np.zeros((1, 1, 0, 16), np.float32)
    feed = {"input_ids": [text], "attention_mask": [[1] * len(text)], "position_ids": [range(len(text))]}
    feed = {name: np.array(value, np.int64) for name, value in feed.items()}
    feed |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    feed["past.1.recurrent"] = np.zeros((1, 1, WIDTH), np.float32)
    return session.run(["logits"], {each.name: feed[each.name] for each in session.get_inputs()})[0][0]


def greedy(style, prompt, length, adjusted=lambda logits, text: logits):
    text = list(prompt)
    while len(text) < length:
        text.append(int(adjusted(expected_logits(style, text)[-1], text).argmax()))
    return text


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(5, VOCABULARY, length).tolist()
