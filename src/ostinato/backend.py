"""ONNX's backend interface, by which the standard's test runner drives a runtime. The module itself is a backend."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ostinato._api.providers import PROVIDERS, describe
from ostinato._api.session import InferenceSession
from ostinato._errors import InvalidArgument

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs come in order, by name or as one array. Outputs are indexed by number or by name."""
        if not isinstance(inputs, dict):
            names = [each.name for each in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InvalidArgument(f"{len(values)} inputs are given, but the model takes {names}.")
            inputs = dict(zip(names, values))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    """A device is CPU, CUDA, CUDA:1 or WEBGPU. Other keywords are options of its provider."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.lower().partition(":")
        found = describe(kind) if kind in PROVIDERS else []
        return any(number in ("", str(each.index)) for each in found)

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | bytes | str | os.PathLike[str], device: str = "CPU", **kwargs: Any
    ) -> BackendRep:
        if not cls.supports_device(device):
            raise InvalidArgument(f"there is no device {device!r}. See `ostinato devices`.")
        kind, _, number = device.lower().partition(":")
        options = kwargs | ({"device_id": number} if number else {})
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return BackendRep(InferenceSession(source, providers=[(PROVIDERS[kind], options)]))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at the newest opset unless `opset_version` is given."""
        version = kwargs.pop("opset_version", None) or onnx.defs.get_schema(node.op_type, node.domain).since_version
        named = inputs if isinstance(inputs, dict) else dict(zip(filter(None, node.input), inputs))
        feed = {name: np.asarray(value) for name, value in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(feed)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
