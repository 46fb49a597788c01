"""Execution providers: onnxruntime's names for devices, and the choice among them."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

from ostinato._api.options import as_text
from ostinato._dataclasses import dataclass
from ostinato._devices.device import Description, Device, Unavailable, Unusable, switch

Request: TypeAlias = tuple[str, dict[str, str]]

# The fastest first.
PROVIDERS = {"cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider", "cpu": "CPUExecutionProvider"}
DEVICES = {provider: device for device, provider in PROVIDERS.items()} | {
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
}

_CAPTURE_SWITCHES = ("enable_graph_capture", "enable_cuda_graph", "trt_cuda_graph_enable", "enableGraphCapture")


@dataclass(frozen=True)
class Provider:
    name: str
    options: dict[str, str]
    device: Device[Any, Any, Any]
    captures: bool


def get_all_providers() -> list[str]:
    return [*(name for name in DEVICES if name not in PROVIDERS.values()), *PROVIDERS.values()]


def get_available_providers() -> list[str]:
    """Those with real hardware. Programs pass this list to a session, so a software adapter must not be in it.

    It starts no driver, so a server may call it and then fork.
    """
    return [provider for device, provider in PROVIDERS.items() if _has_hardware(device)]


def get_device() -> str:
    return "GPU" if _has_hardware("cuda") else "CPU"


def default_device() -> str:
    """The one that a session tries first if it is given no providers. This does start drivers."""
    return next(default_devices())


def package(device: str) -> ModuleType:
    return importlib.import_module(f"ostinato._devices.{device}")


@cache
def describe(device: str) -> list[Description]:
    return package(device).describe()


def requests_from(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> list[Request]:
    """Reads a session's arguments, with onnxruntime's errors."""
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"'providers' is {providers!r}, but it takes a list of names or of (name, options) pairs.")
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if provider_options:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise ValueError("'provider_options' takes a list with one dict for each of 'providers'.")
        pairs = list(zip(providers, provider_options))
    requests = []
    for pair in pairs:
        match pair:
            case (str(name), Mapping() as options):
                requests.append((name, as_text(options)))
            case _:
                raise ValueError(f"a provider is a name, with or without a dict of options, and not {pair!r}.")
    return requests


def open_provider(requests: Sequence[Request], threads: int) -> Provider:
    return next(available(requests, threads))


def available(requests: Sequence[Request], threads: int, spins: bool = True) -> Iterator[Provider]:
    """Opens each in turn, or the CPU if none is there. With none asked for, the real hardware, best first."""
    found = False
    for name, options in requests or ((PROVIDERS[device], {}) for device in default_devices()):
        try:
            if name not in DEVICES:
                raise Unavailable(f"Ostinato's providers are {', '.join(PROVIDERS.values())}")
            provider = _open(DEVICES[name], options, threads, spins)
        except Unavailable as error:
            reason = str(error).rstrip(".")
            warnings.warn(f"Specified provider {name!r} is not available: {reason}. Trying the next.", stacklevel=5)
        else:
            found = True
            yield provider
    if not found:
        yield _open("cpu", {}, threads, spins)


def default_devices() -> Iterator[str]:
    # A card that the driver will not open is tried all the same, so that a warning says why.
    if describe("cuda") or _has_hardware("cuda"):
        yield "cuda"
    # It is about to be opened, so no other process need look.
    if package("webgpu").may_have_hardware() and not all(each.emulated for each in describe("webgpu")):
        yield "webgpu"
    yield "cpu"


@cache
def _has_hardware(device: str) -> bool:
    try:
        return package(device).has_hardware()
    except Unusable as error:
        warnings.warn(f"{PROVIDERS[device]} is not available: {error}.", stacklevel=2)
        return False


def _open(device: str, options: dict[str, str], threads: int, spins: bool) -> Provider:
    switches = [switch(options, key, default=True) for key in _CAPTURE_SWITCHES]
    opened = package(device).open_device(options if spins else {**options, "allow_spinning": "0"}, threads)
    return Provider(PROVIDERS[device], options, opened, all(switches))
