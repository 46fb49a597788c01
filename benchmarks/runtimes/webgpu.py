"""onnxruntime's WebGPU plug-in, with its graph capture off and on."""

import numpy as np

from benchmarks.cases import TYPES
from benchmarks.runtimes import Missing
from benchmarks.runtimes.sessions import import_onnxruntime


def open_session(case, capture):
    import onnxruntime_ep_webgpu as plugin

    onnxruntime = import_onnxruntime()
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    if not devices:
        raise Missing("onnxruntime's WebGPU plug-in found no adapter")
    options = onnxruntime.SessionOptions()
    # Capture needs memory patterns off, and no node left on the CPU for want of int64.
    options.enable_mem_pattern = not capture
    options.add_provider_for_devices(devices[:1], {"enableGraphCapture": "1", "enableInt64": "1"} if capture else {})
    session = onnxruntime.InferenceSession(str(case.path), options)
    if session.get_providers()[0] != plugin.get_ep_name():
        raise RuntimeError(f"onnxruntime fell back from WebGPU to {session.get_providers()[0]}")
    return session


def open_plain(case, settings):
    session = open_session(case, capture=False)
    return lambda feed: session.run(None, feed)[0]


def open_captured(case, settings):
    """A captured graph keeps its addresses, so each feed is copied into the same device tensors."""
    try:
        session = open_session(case, capture=True)
    except Exception as error:
        if "graph capture" not in str(error):
            raise
        raise Missing(f"onnxruntime cannot capture this model: {error}") from None
    binding, inputs = session.io_binding(), {}
    for name, array in case.feed().items():
        inputs[name] = session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, "webgpu")
        binding.bind_ortvalue_input(name, inputs[name])
    outputs = [
        session.create_ortvalue_from_shape_and_type(output.shape, np.dtype(TYPES[case.type]), "webgpu")
        for output in session.get_outputs()
    ]
    for output, value in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(output.name, value)

    def run(feed):
        for name, value in inputs.items():
            value.update_inplace(feed[name])
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run
