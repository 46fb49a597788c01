"""What an engine is compiled for."""

from __future__ import annotations

from collections.abc import Sequence

from ostinato._api.providers import DEVICES, PROVIDERS, Request, open_provider, package
from ostinato._devices.device import Unavailable
from ostinato._errors import InvalidArgument
from ostinato._plan.plan import Target

_FORMS = "cuda:sm_90, webgpu or cpu:avx2"


def targets_for(names: Sequence[str], requests: Sequence[Request]) -> list[Target]:
    """Those named, each with its provider's options. With no names, this machine's, for the first provider."""
    for provider, _ in requests:
        if provider not in DEVICES:
            raise InvalidArgument(f"there is no provider {provider!r}. They are {', '.join(PROVIDERS.values())}.")
    options = {DEVICES[provider]: settings for provider, settings in reversed(requests)}
    if names:
        return list(dict.fromkeys(_named(name, options) for name in names))
    if requests:
        device = DEVICES[requests[0][0]]
        return [_present(device, options[device])]
    return [open_provider([], 0).device.description.target]


def _named(name: str, options: dict[str, dict[str, str]]) -> Target:
    device, _, architecture = name.partition(":")
    if device not in PROVIDERS:
        raise InvalidArgument(f"{name!r} is not a target. Write one such as {_FORMS}.")
    # WebGPU has no architectures: its kernels are source text that any adapter takes.
    if architecture or device == "webgpu":
        return package(device).target_for(architecture, options.get(device, {}))
    return _present(device, options.get(device, {}))


def _present(device: str, options: dict[str, str]) -> Target:
    try:
        return package(device).open_device(options, 0).description.target
    except Unavailable as error:
        raise InvalidArgument(
            f"cannot compile for this machine's {device} device: {str(error).rstrip('.')}. "
            f"To compile without the hardware, name a target (--target or `targets`), such as {_FORMS}."
        ) from None
