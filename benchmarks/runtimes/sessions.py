"""Ostinato and onnxruntime, which are called alike."""

import os
from dataclasses import replace

from benchmarks.runtimes import PROVIDERS, Missing


def import_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    return onnxruntime


def open_session(package, model, settings, provider_options):
    provider, options = PROVIDERS[settings.device], package.SessionOptions()
    options.intra_op_num_threads = settings.threads
    session = package.InferenceSession(model, options, providers=[(provider, provider_options)])
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{package.__name__} fell back from {provider} to {session.get_providers()[0]}")
    return session


def ostinato_session(model, settings):
    import ostinato

    return open_session(ostinato, model, settings, settings.options)


def open_ostinato(case, settings):
    session = ostinato_session(str(case.path), settings)
    return lambda feed: session.run(None, feed)[0]


def open_tuned(case, settings):
    return open_ostinato(case, replace(settings, options=settings.options | {"tune": "1"}))


def open_narrowed(case, settings):
    return open_ostinato(case, replace(settings, options=settings.options | {"use_fp16": "1"}))


def open_onnxruntime(case, settings):
    onnxruntime = import_onnxruntime()
    if PROVIDERS[settings.device] not in onnxruntime.get_available_providers():
        raise Missing(f"this build of onnxruntime has no {PROVIDERS[settings.device]}")
    if settings.device == "cuda":
        onnxruntime.preload_dlls()
    session = open_session(onnxruntime, str(case.path), settings, {})
    return lambda feed: session.run(None, feed)[0]
