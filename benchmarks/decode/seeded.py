"""The model in PyTorch with seeded weights: its export, its answers, and the peer on CUDA."""

import numpy as np
import torch
import transformers
import transformers.initialization

from benchmarks.cases import TYPES
from benchmarks.decode.case import ARCHITECTURE
from benchmarks.runtimes.torch_graph import capture
from examples import generate


def build(case):
    """In float32, the same in every process. Each layer's outputs are of about unit size, so a fault in any shows."""
    torch.set_grad_enabled(False)
    config = transformers.LlamaConfig(num_hidden_layers=case.layers, **ARCHITECTURE)
    with transformers.initialization.no_init_weights():
        model = transformers.LlamaForCausalLM(config).eval()
    model.tie_weights()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.8, 1.2)
        else:
            gain = 12 if "embed" in name else 0.4 if "o_proj" in name or "down_proj" in name else 1
            weight.copy_(weight.normal_(0, gain * weight.shape[1] ** -0.5).half())
    return model


def typed(model, case):
    """As `from_pretrained` gives it: the rotary frequencies stay float32."""
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, TYPES[case.type]))
    return model


def export(case):
    model = build(case)
    np.save(case.expected_path, model(torch.tensor([case.text]), logits_to_keep=torch.tensor(case.checked)).logits[0])
    if not case.path.exists():
        generate.export(typed(model, case), case.path)


class Compiled:
    """A static cache, and a step under torch.compile. On CUDA the step and its copies are one graph."""

    def __init__(self, case, settings):
        self.device, on_card = settings.device, settings.device == "cuda"
        self.model = typed(build(case), case).to(self.device)
        self.cache = transformers.StaticCache(config=self.model.config, max_cache_len=case.capacity)
        self.token = torch.zeros((1, 1), dtype=int, pin_memory=on_card)
        self.logits = torch.zeros(ARCHITECTURE["vocab_size"], pin_memory=on_card)
        self.staged, self.result = self.token.numpy(), self.logits.numpy()
        # The cache takes its memory here, outside the compiled code.
        self.forward(torch.tensor([case.text[:2]], device=self.device))
        self.compiled = torch.compile(self.forward, fullgraph=True)

        def step():
            self.logits.copy_(self.compiled(self.token.to(self.device, non_blocking=True)), non_blocking=True)

        self.step, self.wait = step, lambda: None
        if on_card:
            self.step, self.wait = capture(step)[0].replay, torch.cuda.current_stream().synchronize

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits[0, -1].float()

    def __call__(self):
        self.cache.reset()
        return self.feed

    def feed(self, tokens):
        if len(tokens) > 1:
            return self.forward(torch.tensor([tokens], device=self.device)).cpu().numpy()
        self.staged[0] = tokens
        self.step()
        self.wait()
        return self.result
