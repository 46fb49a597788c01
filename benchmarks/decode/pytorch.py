"""The seeded model in transformers: the expected logits, and the peer on CUDA."""

import torch
import transformers
import transformers.initialization

from benchmarks.cases import TYPES
from benchmarks.decode import weights
from benchmarks.decode.case import CHECKED, CONTEXT, EPSILON
from benchmarks.runtimes.torch_graph import capture


def build(case, device, dtype):
    """4-bit weights are dequantised. The rotary frequencies stay float32, as `from_pretrained` leaves them."""
    torch.set_grad_enabled(False)
    sizes = case.architecture
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.inner,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        head_dim=sizes.head_width,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=EPSILON,
        rope_theta=sizes.rope_base,
        tie_word_embeddings=True,
    )
    with transformers.initialization.no_init_weights(), torch.device(device):
        model = transformers.LlamaForCausalLM(config).eval()
    model.tie_weights()
    for name, weight in model.model.named_parameters():
        weight.data = _seeded(case, name.removesuffix(".weight"), tuple(weight.shape), device).to(dtype).contiguous()
    return model


def _seeded(case, name, shape, device):
    if len(shape) == 1:
        return torch.from_numpy(weights.gains(name, *shape)).to(device)
    if not case.is_quantised:
        return torch.from_numpy(weights.floats(name, shape)).to(device).T
    packed, scales = (torch.from_numpy(each).to(device) for each in weights.blocks(name, shape))
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return ((codes - 8.0) * scales[..., None]).reshape(shape)


def expected_logits(case, device):
    model = build(case, device, torch.float32)
    return model(torch.tensor([case.text], device=device), logits_to_keep=CHECKED + 1).logits[0].cpu().numpy()


class Runner:
    """A static cache, and a greedy step under torch.compile. On CUDA the step is one graph, which feeds itself."""

    def __init__(self, case, settings):
        self.device = settings.device
        self.model = build(case, self.device, getattr(torch, TYPES[case.activations]))
        self.caches, self.steps = {}, {}
        self.token = torch.zeros((1, 1), dtype=int, device=self.device)

    def logits(self, prompt, following):
        cache = self._emptied(len(prompt) + len(following))
        return torch.stack([self._forward(each, cache) for each in (prompt, *([t] for t in following))]).cpu().numpy()

    def generate(self, prompt, count, samples=False):
        if samples:
            return
        cache = self._emptied(length := len(prompt) + count)
        if count > 1 and length not in self.steps:
            # The cache takes its memory here, outside the compiled code.
            self._forward(prompt[:2], cache)
            step = torch.compile(lambda: self.token.copy_(self._forward(self.token, cache).argmax()), fullgraph=True)
            self.steps[length] = capture(step)[0].replay if self.device == "cuda" else step
            cache.reset()
        yield
        yield self.token.copy_(self._forward(prompt, cache).argmax()).item()
        for _ in range(count - 1):
            self.steps[length]()
            yield self.token.item()

    def _emptied(self, length):
        """Attention reads all of a static cache, so each length has its own."""
        if length not in self.caches:
            self.caches[length] = transformers.StaticCache(config=self.model.config, max_cache_len=length)
        self.caches[length].reset()
        return self.caches[length]

    def _forward(self, tokens, cache):
        tokens = torch.tensor([tokens], device=self.device) if isinstance(tokens, list) else tokens
        return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits[0, -1].float()
