"""What an engine is compiled for."""

from __future__ import annotations

from collections.abc import Sequence

from ostinato._api.providers import DEVICES, PROVIDERS, Request, open_provider, package
from ostinato._devices.device import Unavailable
from ostinato._errors import InvalidArgument
from ostinato._plan.plan import TUNED, Target

_FORMS = "cuda:sm_90, webgpu or cpu:avx2"


def targets_for(names: Sequence[str], requests: Sequence[Request]) -> list[Target]:
    """Those named, each with its provider's options. With no names, this machine's, for the first provider."""
    for provider, _ in requests:
        if provider not in DEVICES:
            raise InvalidArgument(f"there is no provider {provider!r}. They are {', '.join(PROVIDERS.values())}.")
    options = _options(requests)
    if names:
        return list(dict.fromkeys(_named(name, options) for name in names))
    if requests:
        device = DEVICES[requests[0][0]]
        return [_present(device, options[device])]
    return [open_provider([], 0).device.description.target]


def requests_to_tune(targets: Sequence[Target], requests: Sequence[Request]) -> list[Request]:
    """The provider that times each tuned target's kernels."""
    options = _options(requests)
    tuned = [target for target in targets if TUNED in target.features]
    for target in tuned:
        try:
            present = package(target.device).open_device(options[target.device], 0).description.target
        except Unavailable as error:
            raise InvalidArgument(f"cannot tune for {target}: {str(error).rstrip('.')}. Leave out tune.") from None
        if present != target:
            raise InvalidArgument(f"cannot tune for {target} on this machine's {present}. Leave out tune.")
    return [(PROVIDERS[target.device], options[target.device]) for target in tuned]


def _options(requests: Sequence[Request]) -> dict[str, dict[str, str]]:
    return {DEVICES[provider]: settings for provider, settings in reversed(requests)}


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
