"""Batch inference on a Ray that this script starts, and keeps on this machine's loopback interface.

python examples/ray_batch.py
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser

CLASSIFIER = """<ir_version: 10, opset_import: ["" : 21]>
nearest (float[N, 2] point) => (int64[N] side) <float[2, 4] w = {1, 0, -1, 0, 0, 1, 0, -1}> {
    scores = MatMul(point, w)
    side = ArgMax<axis = 1, keepdims = 0>(scores) }"""


@contextmanager
def loopback_only() -> Iterator[None]:
    """By default Ray looks for the machine's public address, reports usage, and probes clouds' metadata services.

    It reads these settings when it is imported.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Given a cluster's configuration, Ray does not probe for which cloud this is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        with mock.patch.dict(os.environ, settings, HOME=folder, USERPROFILE=folder):
            yield


def main() -> None:
    import ray

    import ostinato.ray

    model = onnx.parser.parse_model(CLASSIFIER).SerializeToString()
    points = np.random.default_rng(0).normal(size=(10_000, 2)).astype(np.float32)
    with ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1"):
        dataset = ray.data.from_numpy(np.array_split(points, 8)).rename_columns({"data": "point"})
        results = ostinato.ray.infer(dataset, model, providers=["CPUExecutionProvider"], batch_size=256, workers=1)
        sides = np.concatenate([batch["side"] for batch in results.iter_batches()])
    for name, count in zip(["east", "north", "west", "south"], np.bincount(sides)):
        print(f"{name}: {count} points")


if __name__ == "__main__":
    with loopback_only():
        main()
