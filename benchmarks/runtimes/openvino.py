"""OpenVINO on the CPU, in float32 and with the model's sizes fixed, which is its fastest way to the same answer."""

import sys

from benchmarks.runtimes import Missing


def import_openvino():
    """Importing it reports usage if its telemetry package can be imported, so that is blocked first."""
    sys.modules["openvino_telemetry"] = None
    try:
        import openvino
    except ModuleNotFoundError as error:
        raise Missing("install it with: pip install --no-deps openvino") from error
    return openvino


def compiled(path, feed, threads):
    """A function from a feed of these shapes to all the outputs."""
    openvino = import_openvino()
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in feed.items()})
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    # Without this, it takes two virtual cores of one physical core for one.
    options["ENABLE_HYPER_THREADING"] = threads > 0
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).values())


def open_openvino(case, settings):
    run = compiled(str(case.path), case.feed(), settings.threads)
    return lambda feed: run(feed)[0]
