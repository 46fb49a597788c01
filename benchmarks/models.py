"""The architectures in PyTorch, with seeded weights, and their export to ONNX."""

import numpy as np
import torch
import transformers

from benchmarks.architectures import ARCHITECTURES
from benchmarks.cases import SEEDS, TOKENS, TYPES, images, sentences


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


class Encoder(FirstOutput):
    output = "last_hidden_state"

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]


class Classifier(FirstOutput):
    output = "logits"

    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values)[0]


class OfOneInput(FirstOutput):
    output = "output"

    def forward(self, *given, **named):
        return self.model(*given, **named)[0]


def architecture(name):
    if other := ARCHITECTURES.get(name):
        kind = getattr(transformers, other.model)
        return OfOneInput(kind(kind.config_class(**other.settings)))
    if name == "resnet50":
        return Classifier(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)))
    if name == "mobilenetv2":
        config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
        return Classifier(transformers.MobileNetV2ForImageClassification(config))
    small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = transformers.BertConfig(**small if name == "minilm" else {})
    return Encoder(transformers.BertModel(config, add_pooling_layer=False))


def seed_weights(model):
    """Gives every layer outputs of about unit size, so that a fault in any of them shows in the answer.

    A residual branch is scaled down, and most ReLUs start open, as after training. Otherwise a deep random network
    amplifies float16's rounding until it cannot be told from a fault.
    """
    torch.manual_seed(0)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.weight.normal_(0, 1 if "word" in name else 0.3)
        elif isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            gain = 0.4 if name.endswith("output.dense") else 1
            layer.weight.normal_(0, gain * layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1 * gain)
        elif isinstance(layer, torch.nn.LayerNorm):
            layer.weight.uniform_(0.8, 1.2)
            layer.bias.normal_(0, 0.1)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            ends_branch = name.endswith(("layer.2.normalization", "reduce_1x1.normalization"))
            layer.weight.uniform_(0.8, 1.2).mul_(0.3 if ends_branch else 1)
            layer.bias.normal_(0 if ends_branch else 1, 0.1)


def calibrate(model):
    """Sets each batch norm's statistics to those of some sample images."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
    model(torch.from_numpy(images(8, seed=0, side=112)))
    model.eval()


@torch.no_grad()
def build(name):
    """The model in float32, the same in every process."""
    torch.manual_seed(0)
    model = architecture(name).eval().requires_grad_(False)
    has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    if has_batch_norm or name not in ARCHITECTURES:
        seed_weights(model)
    if has_batch_norm:
        calibrate(model)
    return model


def torch_type(case):
    return getattr(torch, TYPES[case.type])


@torch.no_grad()
def answer(model, feed):
    tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
    return model(**{name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}).numpy()


def export(case):
    model, feed = build(case.model), case.feed()
    expected = np.stack([answer(model, case.feed(seed)) for seed in SEEDS])
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    # The exporter takes an example's size of 1 for a constant.
    example = sentences(2, TOKENS[case.model], 0) if case.dynamic else feed
    torch.onnx.export(
        model.to(torch_type(case)),
        tuple(map(torch.from_numpy, example.values())),
        case.path,
        input_names=list(feed),
        output_names=[model.output],
        dynamic_shapes=[free] * len(feed) if case.dynamic else None,
        verbose=False,
    )
    np.savez(case.feed_path, **feed)
    np.save(case.expected_path, expected)
