"""An engine's way from the driver to the workers, through Ray's object store."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import ray

from ostinato._api.model_compiler import ModelCompiler
from ostinato._api.opening import REFUSALS
from ostinato._api.options import SessionOptions
from ostinato._api.providers import PROVIDERS, Request, default_device, default_devices, requests_from
from ostinato._api.session import InferenceSession
from ostinato._dataclasses import dataclass
from ostinato._errors import Fail, InvalidArgument
from ostinato._onnx.files import naming
from ostinato._ray.rows import Independence, independence_of, takes_batches
from ostinato._storage import trust
from ostinato._storage.cache import Cache
from ostinato._storage.engine import engine_file, kept_model
from ostinato._storage.signature import signature_of
from ostinato._storage.source import ModelFiles

ModelArgument: TypeAlias = str | bytes | os.PathLike[str]
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None

_MODEL = "shipped_ctx.onnx"
_CPU = PROVIDERS["cpu"]


@dataclass(frozen=True)
class Shipment:
    """`files` has an object reference for each path relative to the model. It is `trusted` if the driver made it, or
    trusts engines.
    """

    files: Mapping[str, Any]
    providers: Sequence[Request]
    trusted: bool

    def open(self) -> InferenceSession:
        """On a worker, with a thread for each CPU that Ray gave it. The session outlives the files that it maps."""
        options = SessionOptions()
        resources = ray.get_runtime_context().get_assigned_resources()
        options.intra_op_num_threads = max(int(resources.get("CPU", 1)), 1)
        options.add_session_config_entry(trust.ENTRY, str(int(self.trusted)))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for location, reference in self.files.items():
                (path := Path(folder, location)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(ray.get(reference).data)
            session = InferenceSession(Path(folder, _MODEL), options, self.providers)
        if resources.get("GPU") and session.get_providers()[0] == _CPU and _CPU not in dict(self.providers):
            raise Fail(
                "Ray gave this worker a GPU, but the model would run on its CPU. Check the worker with `ostinato "
                f"devices`, and that `targets` has its GPU. To allow the CPU, add {_CPU} to `providers`."
            )
        return session


def ship(model: ModelArgument, providers: Providers, targets: Sequence[str], gpus: float | None = None) -> Shipment:
    """Compiles a model here, once. One that is an engine already goes as it is. A worker will have `gpus`."""
    if not ray.is_initialized():
        raise Fail("Ray is not running in this process. Call ray.init() first, to start it or to connect to a cluster.")
    requests = requests_from(providers, None)
    trusted = trust.trusted_by_environment()
    files = _engine_files(model if isinstance(model, bytes) else Path(model), trusted)
    if not files:
        if gpus and not requests and not targets and default_device() == "cpu":
            raise InvalidArgument(
                "the workers are to have GPUs, but this machine has none to compile for. "
                'Name theirs, such as targets=["cuda:sm_90"].'
            )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            _compile(model, requests, targets, Path(folder, _MODEL))
            files, trusted = _engine_files(Path(folder, _MODEL), trusted=True), True
    return Shipment(
        {location: ray.put(np.frombuffer(data, np.uint8)) for location, data in files.items()}, requests, trusted
    )


def _compile(model: ModelArgument, requests: Sequence[Request], targets: Sequence[str], path: Path) -> None:
    """For the targets, or else for the first provider that can compile the model."""
    options = SessionOptions()
    options._providers = list(requests if requests or targets else ((PROVIDERS[x], {}) for x in default_devices()))
    while True:
        try:
            return ModelCompiler(options, model, targets=targets).compile_to_file(path)
        except REFUSALS as refusal:
            if targets or len(options._providers) == 1:
                raise
            name, _ = options._providers.pop(0)
            warnings.warn(f"Compiling for {options._providers[0][0]}, and not {name}, since {refusal}", stacklevel=4)


def independence_for(model: ModelArgument, outputs: Sequence[str] | None, assumed: bool) -> Independence | None:
    """None if rows must run alone. A warning then says why, unless the model takes no batches anyway."""
    if assumed:
        return Independence()
    files = ModelFiles(model if isinstance(model, bytes) else Path(model), {}, Cache(None), None)
    source = kept_model(context, files) if (context := files.context()) else files.read()
    if source and not takes_batches(signature_of(source).inputs):
        return None
    found = independence_of(source, outputs) if source else "it is an engine that does not keep its source"
    if isinstance(found, Independence):
        return found
    warnings.warn(
        f"{files.name} will not be run in batches, since {found}. If one row may be batched with any others, "
        "pass assume_independent_rows=True.",
        stacklevel=3,
    )
    return None


def _engine_files(model: Path | bytes, trusted: bool) -> dict[str, memoryview]:
    """An ordinary model has none."""
    files = ModelFiles(model, {}, Cache(None), None)
    context = files.context()
    if context is None:
        return {}
    with naming(files.name):
        if not trusted:
            trust.refuse_native_code(context.targets)
        return {_MODEL: files.data} | ({} if context.embedded else {context.location: engine_file(context, files).data})
