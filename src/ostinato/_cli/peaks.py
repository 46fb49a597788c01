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
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._errors import OstinatoError
from ostinato._profiler import control
from ostinato._profiler.table import DEVICE_TYPES, device_properties
from ostinato._profiler.viewer.peaks import PEAK_BANDWIDTH, PEAK_FLOPS, only_device
from ostinato._profiler.viewer.profile import SHORTEST, Metrics, Profile, read_profile, to_hatchet
from ostinato._profiler.viewer.summary import Frame, kernels
from ostinato._storage.atomic import write_atomically

_RUNS = 6
# A kernel that takes this long has reached its steady rate, so a slow device is spared the larger sizes.
_ENOUGH_NANOSECONDS = 10e6
# Rows whose length is a power of two would evict each other from a CPU's cache.
_WIDTH = 1536
_PRODUCT_ROWS = (24, 96, 384, 1536, 6144, 24576)
# Up to 256 MiB, which is more than caches hold. Shorter rows cost a GPU a fifth of its bandwidth.
_SUM_WIDTH, _SUM_ROWS = 4096, (1024, 16384)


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
    weights = np.random.default_rng(0).normal(0, _WIDTH**-0.5, (_WIDTH, _WIDTH)).astype(dtype)
    # The last product may be slowed by storing its result in the host's memory.
    products = _session(device, type, _WIDTH, "h = MatMul(x, w) y = MatMul(h, w)", w=weights)
    flops = max(_best_rate(each, each.flops) for run in _runs(products, weights, _PRODUCT_ROWS) for each in run)
    sums = _session(device, "float", _SUM_WIDTH, "y = ReduceSum<axes = [1]>(x)")
    *_, largest = _runs(sums, np.ones((1, _SUM_WIDTH), np.float32), _SUM_ROWS)
    return {PEAK_FLOPS: flops, PEAK_BANDWIDTH: _best_rate(largest[0], largest[0].bytes)}


def _session(device: _Device, type: str, width: int, nodes: str, **weights: Array) -> InferenceSession:
    from onnx import numpy_helper, parser

    graph = f"g ({type}[N, {width}] x) => ({type}[N, M] y) {{ {nodes} }}"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 11]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    options = SessionOptions()
    options.intra_op_num_threads = device.threads
    chosen = {} if device.kind == "cpu" else {"device_id": str(device.position)}
    return InferenceSession(model.SerializeToString(), options, [(PROVIDERS[device.kind], chosen)])


def _runs(session: InferenceSession, values: Array, row_counts: Iterable[int]) -> Iterator[list[Frame]]:
    """The kernels, slowest first, for ever more rows of these values, until they take long enough."""
    for rows in row_counts:
        feed = {"x": np.resize(values, (rows, values.shape[1]))}
        with tempfile.TemporaryDirectory() as folder:
            started = control.start(path := Path(folder, "peak"))
            try:
                for _ in range(_RUNS):
                    session.run(None, feed)
            finally:
                control.finalize(started)
            timed = kernels(read_profile(path))
        yield timed
        if timed[0].details[SHORTEST] > _ENOUGH_NANOSECONDS:
            return


def _best_rate(kernel: Frame, amount: float) -> float:
    """Per second, in its quickest call."""
    return float(amount / kernel.count / max(kernel.details[SHORTEST], 1) * 1e9)
