"""DLPack, for memory on the host and on CUDA.

NumPy does the counting of references, on both sides. It knows only the host's memory and its own types, so a capsule is
relabelled on its way to or from NumPy, which never looks at the elements.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidArgument

DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned memory, and 13 managed.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
_TYPES = {(6, 8): DType.bool} | {
    (code, bits): DType[f"{stem}{bits}"]
    for stem, code in _CODES.items()
    for bits in (8, 16, 32, 64)
    if f"{stem}{bits}" in DType.__members__
}
_LABELS = {dtype: label for label, dtype in _TYPES.items()}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


@dataclass
class _Offer:
    capsule: object

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES["cpu"], 0


@dataclass
class _Span:
    __array_interface__: dict[str, Any]
    owner: object


def view(address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object = None) -> Array:
    """A dense array at an address, which keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"=u{dtype.itemsize}"}
    return np.asarray(_Span(interface, owner)).view(dtype)


def export(array: Array, kind: str, index: int) -> object:
    """A capsule for an array whose address belongs to the given device."""
    dtype = DType.of(array)
    if dtype not in _LABELS:
        raise InvalidArgument(f"DLPack does not carry {dtype}. Use numpy() instead.")
    capsule = view(array.ctypes.data, array.shape, np.dtype(f"u{array.itemsize}"), array).__dlpack__()
    header = _header(capsule)
    header.device_type, header.device_id, header.code = DEVICE_TYPES[kind], index, _LABELS[dtype][0]
    return capsule


def accept(source: Any) -> tuple[Array, str, int]:
    """An array that holds the producer's memory, and the kind and index of the device that its address belongs to."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    header = _header(capsule)
    kind, index, dtype = _KINDS.get(header.device_type), header.device_id, _TYPES.get((header.code, header.bits))
    if kind is None or dtype is None:
        raise InvalidArgument(
            f"a DLPack tensor of device type {header.device_type}, type code {header.code} and {header.bits} bits "
            "is not supported. Pass real numbers on the CPU or on CUDA."
        )
    header.device_type, header.device_id, header.code = DEVICE_TYPES["cpu"], 0, _CODES["uint"]
    array = np.from_dlpack(_Offer(capsule))
    if not array.flags.c_contiguous:
        raise InvalidArgument("the DLPack tensor is not contiguous. Pass a dense, row-major copy.")
    return view(array.ctypes.data, array.shape, dtype.numpy, array), kind, index


def _header(capsule: object) -> _Header:
    try:
        return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise InvalidArgument(
            f"{type(capsule).__name__} is no unused DLPack tensor. Pass an object that has __dlpack__."
        ) from None
