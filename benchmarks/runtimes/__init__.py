"""The runtimes that can be timed.

Each is a function of a Case and the Settings. It returns a function from a feed to the model's first output, NumPy
arrays both, and is imported only in the process that times it.
"""

import importlib.util
import pkgutil
from dataclasses import dataclass, field

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}
OURS = "ostinato"


@dataclass(frozen=True)
class Settings:
    """With 0 `threads`, each runtime chooses. `options` are for Ostinato's provider alone."""

    device: str
    threads: int = 0
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    opener: str
    package: str
    devices: tuple[str, ...]
    reads_onnx: bool = True
    is_default: bool = True

    def open(self, case, settings):
        return pkgutil.resolve_name(f"{__name__}.{self.opener}")(case, settings)


RUNTIMES = {
    OURS: Runtime("sessions:open_ostinato", "ostinato", tuple(PROVIDERS)),
    "ostinato-tuned": Runtime("sessions:open_tuned", "ostinato", ("cuda",)),
    "ostinato-fp16": Runtime("sessions:open_narrowed", "ostinato", ("cuda",)),
    "torch": Runtime("torch_graph:open_compiled", "torch", ("cuda",), reads_onnx=False),
    "torch-max-autotune": Runtime("torch_graph:open_autotuned", "torch", ("cuda",), reads_onnx=False, is_default=False),
    "onnxruntime": Runtime("sessions:open_onnxruntime", "onnxruntime", ("cpu", "cuda")),
    "openvino": Runtime("openvino:open_openvino", "openvino", ("cpu",)),
    "onnxruntime-webgpu": Runtime("webgpu:open_plain", "onnxruntime_ep_webgpu", ("webgpu",)),
    "onnxruntime-webgpu-capture": Runtime("webgpu:open_captured", "onnxruntime_ep_webgpu", ("webgpu",)),
}


class Missing(Exception):
    """The runtime is not installed for this device. That is no failure."""


def installed_peers(device):
    return [
        name
        for name, runtime in RUNTIMES.items()
        if runtime.is_default
        and runtime.package != OURS
        and device in runtime.devices
        and importlib.util.find_spec(runtime.package)
    ]
