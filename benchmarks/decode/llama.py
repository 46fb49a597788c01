"""llama.cpp, through llama-cpp-python's bindings of its C interface, on a GGUF file of the same seeded weights."""

import ctypes
import os

import numpy as np

from benchmarks.decode import weights
from benchmarks.decode.case import BLOCK, CONTEXT, EPSILON, SAMPLING

_NAMES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"


class Runner:
    def __init__(self, case, settings):
        import llama_cpp

        if not (path := case.path / "model.gguf").exists():
            _export(case, path)
        self.c, self.vocabulary = llama_cpp, case.architecture.vocabulary
        self.quiet = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self.quiet, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = max(len(case.text), case.prompt + case.tokens)
        options.n_threads = options.n_threads_batch = settings.threads or os.cpu_count()
        self.context = llama_cpp.llama_init_from_model(model, options)

    def logits(self, prompt, following):
        self._clear()
        rows = []
        for tokens in (prompt, *([token] for token in following)):
            self._feed(tokens)
            rows.append(np.ctypeslib.as_array(self.c.llama_get_logits_ith(self.context, -1), [self.vocabulary]).copy())
        return np.array(rows)

    def generate(self, prompt, count, samples=False):
        c, tokens = self.c, prompt
        chain = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        stages = [c.llama_sampler_init_top_k(SAMPLING["top_k"]), c.llama_sampler_init_temp(SAMPLING["temperature"])]
        stages += c.llama_sampler_init_top_p(SAMPLING["top_p"], 1), c.llama_sampler_init_dist(0)
        for stage in stages if samples else [c.llama_sampler_init_greedy()]:
            c.llama_sampler_chain_add(chain, stage)
        self._clear()
        yield
        for _ in range(count):
            self._feed(tokens)
            tokens = [c.llama_sampler_sample(chain, self.context, -1)]
            yield tokens[0]

    def _clear(self):
        self.c.llama_memory_clear(self.c.llama_get_memory(self.context), False)

    def _feed(self, tokens):
        held = (self.c.llama_token * len(tokens))(*tokens)
        if status := self.c.llama_decode(self.context, self.c.llama_batch_get_one(held, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")


def _export(case, path):
    """4-bit blocks are Q4_0 exactly. The head is Q4_0 too, where llama.cpp's own quantiser would keep more bits."""
    import gguf

    sizes, writer = case.architecture, gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_context_length(CONTEXT)
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(sizes.rope_base)
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_tokenizer_model("none")

    def add_matrix(stored, name, shape):
        rows = _q4_0(name, shape) if case.is_quantised else weights.floats(name, shape).T
        if name.endswith(("q_proj", "k_proj")):
            # llama.cpp turns neighbouring elements together, and transformers the two halves of a head.
            rows = rows.reshape(-1, 2, sizes.head_width // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        kind = gguf.GGMLQuantizationType.Q4_0 if case.is_quantised else None
        writer.add_tensor(f"{stored}.weight", np.ascontiguousarray(rows), raw_dtype=kind)

    def add_gains(stored, name):
        writer.add_tensor(f"{stored}.weight", weights.gains(name, sizes.width).astype(np.float32))

    add_matrix("token_embd", "embed_tokens", (sizes.vocabulary, sizes.width))
    add_gains("output_norm", "norm")
    for layer in range(sizes.layers):
        add_gains(f"blk.{layer}.attn_norm", f"layers.{layer}.input_layernorm")
        add_gains(f"blk.{layer}.ffn_norm", f"layers.{layer}.post_attention_layernorm")
        for stored, (name, shape) in zip(_NAMES, weights.shapes(sizes).items()):
            add_matrix(f"blk.{layer}.{stored}", f"layers.{layer}.{name}", shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".part").replace(path)


def _q4_0(name, shape):
    """A block is its scale, and then 16 bytes with the first half of its codes in their low bits."""
    packed, scales = weights.blocks(name, shape)
    halves = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*scales.shape, 2, BLOCK // 2)
    codes = halves[..., 0, :] | halves[..., 1, :] << 4
    return np.concatenate([scales[..., None].view(np.uint8), codes], axis=-1).reshape(shape[0], -1)
