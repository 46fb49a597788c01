"""A device's roofline, and what it says of each kernel."""

from __future__ import annotations

from collections.abc import Iterable

from ostinato._dataclasses import dataclass
from ostinato._profiler.viewer.profile import Metrics, Profile, is_number
from ostinato._profiler.viewer.summary import Frame

# The properties in which a device's measured peaks are stored.
PEAK_FLOPS, PEAK_BANDWIDTH = MEASURED = "peak_flops", "peak_bandwidth"
# Dense float16 operations in a clock of one multiprocessor, on the data-centre chip of each architecture.
_TENSOR_OPERATIONS = {"80": 2048, "90": 4096, "100": 8192}


@dataclass(frozen=True)
class Peak:
    """An amount per second, and how it is known."""

    rate: float
    source: str


@dataclass(frozen=True)
class Roof:
    arithmetic: Peak
    memory: Peak

    def judge(self, frames: Iterable[Frame]) -> None:
        """A kernel is bound by whichever would take longer at its peak: its operations or its bytes."""
        for frame in frames:
            if frame.time and frame.bytes and not frame.children:
                memory = frame.rate(frame.bytes) / self.memory.rate
                arithmetic = frame.rate(frame.flops) / self.arithmetic.rate
                frame.attained, frame.bound = max((memory, "memory"), (arithmetic, "arithmetic"))


def roof_of(profile: Profile, flops: float | None = None, bandwidth: float | None = None) -> Roof | None:
    """Each peak is the one given, or else the device's measured one, or else its rated one."""
    _, device = only_device(profile) or ("", {})
    operations = _TENSOR_OPERATIONS.get(str(device.get("arch")).removeprefix("sm_"), 0)
    # Clocks are in kHz, and memory moves data on both edges of its clock.
    rated_flops = operations * _number(device, "num_sms") * _number(device, "clock_rate") * 1e3
    rated_bandwidth = 2 * _number(device, "memory_clock_rate") * _number(device, "bus_width") * 1e3 / 8
    arithmetic = _first_known(flops, _number(device, PEAK_FLOPS), rated_flops)
    memory = _first_known(bandwidth, _number(device, PEAK_BANDWIDTH), rated_bandwidth)
    return Roof(arithmetic, memory) if arithmetic and memory else None


def only_device(profile: Profile) -> tuple[str, Metrics] | None:
    """The type and properties that all of a profile's devices share, with the highest peaks that were measured."""
    devices = [(kind, properties) for kind, group in profile.devices.items() for properties in group.values()]
    plain = [(kind, {name: x for name, x in each.items() if name not in MEASURED}) for kind, each in devices]
    if not plain or any(each != plain[0] for each in plain):
        return None
    kind, properties = plain[0]
    return kind, properties | {name: max(_number(each, name) for _, each in devices) for name in MEASURED}


def _number(device: Metrics, name: str) -> float:
    return device[name] if is_number(device.get(name)) else 0


def _first_known(*rates: float | None) -> Peak | None:
    known = (Peak(rate, source) for rate, source in zip(rates, ("given", "measured", "rated")) if rate and rate >= 1)
    return next(known, None)
