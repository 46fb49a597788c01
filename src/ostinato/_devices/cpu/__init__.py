"""The host's processor as a device."""

from collections.abc import Mapping
from dataclasses import replace

from ostinato._devices.cpu import hardware
from ostinato._devices.cpu.cores import default_threads
from ostinato._devices.cpu.device import CpuDevice
from ostinato._devices.device import Description, Unavailable, switch
from ostinato._plan.plan import BFLOAT16, Target


def describe() -> list[Description]:
    try:
        return [hardware.description()]
    except Unavailable:
        return []


def has_hardware() -> bool:
    return True


def open_device(options: Mapping[str, str], threads: int) -> CpuDevice:
    present = hardware.description()
    description = replace(present, target=_with_options(present.target, options))
    return CpuDevice(description, threads or default_threads(), switch(options, "allow_spinning", True))


def target_for(architecture: str, options: Mapping[str, str]) -> Target:
    return _with_options(hardware.named_target(architecture), options)


def _with_options(target: Target, options: Mapping[str, str]) -> Target:
    """Only AMX multiplies bfloat16 faster than float32."""
    rounds = switch(options, "use_bf16") and "amx" in target.features
    return replace(target, features=(*target.features, BFLOAT16)) if rounds else target
