"""Further architectures of `transformers`, for which no kernel or threshold was chosen."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """A class, the settings of its configuration, and the name and shape of its input for one example."""

    model: str
    settings: dict
    input: str = "pixel_values"
    shape: tuple = (3, 224, 224)


_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}

ARCHITECTURES = {
    "albert": Architecture("AlbertModel", _BASE, "input_ids", (384,)),
    "bart": Architecture(
        "BartForCausalLM", {"decoder_layers": 3, "vocab_size": 2048, "use_cache": False}, "input_ids", (256,)
    ),
    "bit": Architecture("BitForImageClassification", {"num_labels": 1000}),
    "clip-text": Architecture("CLIPTextModel", {"num_hidden_layers": 6}, "input_ids", (77,)),
    "convnextv2": Architecture("ConvNextV2ForImageClassification", {"num_labels": 1000}),
    "dinov2": Architecture(
        "Dinov2Model", {"hidden_size": 384, "num_attention_heads": 6, "image_size": 448}, shape=(3, 448, 448)
    ),
    "gpt-neox": Architecture(
        "GPTNeoXModel", {**_BASE, "num_hidden_layers": 4, "use_cache": False}, "input_ids", (512,)
    ),
    "hubert": Architecture("HubertModel", {"num_hidden_layers": 4}, "input_values", (64000,)),
    "mobilevit": Architecture("MobileViTForImageClassification", {"num_labels": 1000}, shape=(3, 256, 256)),
    "poolformer": Architecture("PoolFormerForImageClassification", {"num_labels": 1000}),
    "pvtv2": Architecture("PvtV2ForImageClassification", {"num_labels": 1000}),
    "squeezebert": Architecture("SqueezeBertModel", {"num_hidden_layers": 4}, "input_ids", (128,)),
}
