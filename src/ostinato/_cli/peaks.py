"""Measures the peaks of a profile's device, if this machine has that device, by profiling two small models."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from ostinato._api.options import SessionOptions
from ostinato._api.providers import PROVIDERS, describe
from ostinato._api.session import InferenceSession
from ostinato._cli import terminal
from ostinato._dtypes import Array
from ostinato._errors import OstinatoError
from ostinato._profiler import control
from ostinato._profiler.table import DEVICE_TYPES, device_properties
from ostinato._profiler.viewer.peaks import PEAK_BANDWIDTH, PEAK_FLOPS, only_device
from ostinato._profiler.viewer.profile import SHORTEST, Metrics, Profile, read_profile, to_hatchet
from ostinato._profiler.viewer.summary import kernels
from ostinato._records import dataclass
from ostinato._storage.atomic import write_atomically

_RUNS = 8
# A kernel that takes this long has reached its steady rate, so a slow device is spared the larger sizes.
_ENOUGH_NANOSECONDS = 20e6
# Rows whose length is a power of two would evict each other from a CPU's cache.
_ORDERS = (192, 384, 768, 1536, 3072, 6144)
# Up to 256 MiB, which is more than caches hold.
_ROW, _ROW_COUNTS = 4096, (1 << 10, 1 << 14)


@dataclass(frozen=True)
class _Device:
    kind: str
    position: int
    threads: int


def store_peaks(path: Path) -> None:
    if add_peaks(profile := read_profile(path)):
        write_atomically(path, [json.dumps(to_hatchet(profile)).encode()])


def add_peaks(profile: Profile) -> bool:
    """Whether the profile lacked them, and now has them."""
    kind, properties = only_device(profile) or ("", {})
    if properties.get(PEAK_FLOPS) or not (device := _local(kind, properties)):
        return False
    try:
        peaks = _measured(device)
    except OstinatoError as error:
        terminal.note(f"the device's peaks could not be measured: {error}")
        return False
    for each in profile.devices[kind].values():
        each.update(peaks)
    return True


def _local(kind: str, properties: Metrics) -> _Device | None:
    """A CPU's profile states how many threads it ran on, and this machine must have as many."""
    for name in (name for name, label in DEVICE_TYPES.items() if label == kind and "name" in properties):
        for description in describe(name):
            own, threads = device_properties(description), properties.get("threads", 0)
            is_same = all(properties.get(key) == own[key] for key in ("name", "arch"))
            if is_same and type(threads) is int and 0 <= threads <= own.get("threads", 0):
                return _Device(name, description.index, threads)
    return None


@cache
def _measured(device: _Device) -> dict[str, float]:
    terminal.note("the device's peak rates, for the roofline", "measuring", "green")
    # Tensor cores are at their quickest in float16.
    type, dtype = ("float16", np.float16) if device.kind == "cuda" else ("float", np.float32)
    product = f"g ({type}[N, N] x) => ({type}[N, N] y) {{ y = MatMul(x, x) }}"
    squares = (np.random.default_rng(0).standard_normal((n, n), np.float32).astype(dtype) for n in _ORDERS)
    total = f"g (float[N, {_ROW}] x) => (float[N, 1] y) {{ y = ReduceSum<axes = [1]>(x) }}"
    matrices = (np.ones((rows, _ROW), np.float32) for rows in _ROW_COUNTS)
    flops = max(2 * len(x) ** 3 / seconds for x, seconds in _timed(device, product, squares))
    # Only the last is too large for a cache.
    *_, bandwidth = (x.nbytes / seconds for x, seconds in _timed(device, total, matrices))
    return {PEAK_FLOPS: flops, PEAK_BANDWIDTH: bandwidth}


def _timed(device: _Device, graph: str, inputs: Iterable[Array]) -> Iterator[tuple[Array, float]]:
    """Ever larger inputs, each with the seconds that its kernel takes at best, until that is long enough."""
    from onnx import parser

    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 11]> {graph}').SerializeToString()
    options = SessionOptions()
    options.intra_op_num_threads = device.threads
    chosen = {} if device.kind == "cpu" else {"device_id": str(device.position)}
    session = InferenceSession(model, options, [(PROVIDERS[device.kind], chosen)])
    for x in inputs:
        with tempfile.TemporaryDirectory() as folder:
            started = control.start(path := Path(folder, "peak"))
            try:
                for _ in range(_RUNS):
                    session.run(None, {"x": x})
            finally:
                control.finalize(started)
            # Any other kernel only packs an operand, or adds partial sums.
            nanoseconds = max(each.details[SHORTEST] for each in kernels(read_profile(path)))
        yield x, max(nanoseconds, 1) / 1e9
        if nanoseconds > _ENOUGH_NANOSECONDS:
            return
