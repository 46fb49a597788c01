"""onnxruntime-genai's interface, for models of text: `import ostinato.genai as og`."""

from ostinato._api.environment import disable_telemetry_events, enable_telemetry_events
from ostinato._api.providers import PROVIDERS as _PROVIDERS
from ostinato._api.providers import get_available_providers as _available
from ostinato._generation.config import Config
from ostinato._generation.errors import refusal as _refusal
from ostinato._generation.generator import Generator, GeneratorParams
from ostinato._generation.model import Model
from ostinato._generation.tensor import Tensor
from ostinato._generation.tokenizer import Tokenizer, TokenizerStream

__version__ = "0.18.0"
__all__ = [
    "Config",
    "Generator",
    "GeneratorParams",
    "Model",
    "Tensor",
    "Tokenizer",
    "TokenizerStream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "is_cuda_available",
    "is_dml_available",
    "is_openvino_available",
    "is_qnn_available",
    "is_webgpu_available",
    "set_log_callback",
    "set_log_options",
]

_LACKING = {
    "adapters": ("Adapters",),
    "audio": ("Audios", "StreamingProcessor"),
    "images": ("Images", "MultiModalProcessor", "NamedTensors"),
    "draft models": ("MtpGenerator",),
    "continuous batching": (
        *("Engine", "EngineCapabilities", "EngineErrorCode", "EngineEvent", "EngineEventBuffer", "EngineEventFlags"),
        *("FinishReason", "Request", "RequestOptions", "TurnOptions", "TurnUsage"),
    ),
    "libraries of providers": ("register_execution_provider_library", "unregister_execution_provider_library"),
    "current GPU, but the provider option device_id": ("get_current_gpu_device_id", "set_current_gpu_device_id"),
}


def is_cuda_available() -> bool:
    return _PROVIDERS["cuda"] in _available()


def is_webgpu_available() -> bool:
    return _PROVIDERS["webgpu"] in _available()


def is_dml_available() -> bool:
    return False


is_openvino_available = is_qnn_available = is_dml_available


def set_log_options(**options: object) -> None:
    """Does nothing. `ostinato.set_default_logger_severity` sets what is logged."""


def set_log_callback(callback: object) -> None:
    """Does nothing."""


def __getattr__(name: str) -> type:
    """What is lacking can be imported and named in annotations, and raises when it is used."""
    for subject, names in _LACKING.items():
        if name in names:
            refuse = staticmethod(_refusal(name, subject))
            return type(name, (), dict.fromkeys(("__new__", "open", "open_bytes"), refuse))
    raise AttributeError(f"module 'ostinato.genai' has no attribute {name!r}")
