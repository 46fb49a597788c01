"""`onnxruntime.transformers.io_binding_helper`, where the real package is absent: the part that libraries use."""

import importlib
from typing import Any

import numpy as np

from ostinato._api.metadata import NodeArg, element_name
from ostinato._api.session import InferenceSession
from ostinato._dtypes import DType

_TYPES = {f"tensor({element_name(dtype)})": dtype for dtype in DType}


class TypeHelper:
    """Converts between the names of tensor types, such as `tensor(float)`, and other libraries' types."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), "input", name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), "output", name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return _dtype(ort_type).value

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _dtype(ort_type).numpy.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_dtype(ort_type).name)

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: object) -> Any:
        name = str(torch_type).removeprefix("torch.")
        if name not in DType.__members__:
            raise ValueError(f"{torch_type} is not a type of ONNX's.")
        return DType[name].numpy.type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {each.name: TypeHelper.ort_type_to_onnx_type(each.type) for each in _arguments(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {each.name: TypeHelper.ort_type_to_numpy_type(each.type) for each in _arguments(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {each.name: TypeHelper.ort_type_to_torch_type(each.type) for each in _arguments(ort_session)}


def _arguments(session: InferenceSession) -> list[NodeArg]:
    return session.get_inputs() + session.get_outputs()


def _type_of(arguments: list[NodeArg], role: str, name: str) -> str:
    for argument in arguments:
        if argument.name == name:
            return argument.type
    raise ValueError(f"the model has no {role} {name!r}.")


def _dtype(ort_type: str) -> DType:
    if ort_type not in _TYPES:
        raise ValueError(f"{ort_type!r} is not a tensor type, such as 'tensor(float)'.")
    return _TYPES[ort_type]


def _torch_type(name: str) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(getattr(torch, name, None), torch.dtype):
        raise ValueError(f"PyTorch has no type {name}.")
    return getattr(torch, name)
