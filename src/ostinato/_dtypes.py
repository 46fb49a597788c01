"""Element types, and how kernels hold each in memory and in registers."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ostinato._lazy import cached_property

Array = NDArray[Any]


class DType(Enum):
    """A member has NumPy's (or ml_dtypes') name and ONNX's number."""

    float32 = 1
    uint8 = 2
    int8 = 3
    uint16 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    string = 8
    bool = 9
    float16 = 10
    float64 = 11
    uint32 = 12
    uint64 = 13
    complex64 = 14
    complex128 = 15
    bfloat16 = 16
    float8_e4m3fn = 17
    float8_e4m3fnuz = 18
    float8_e5m2 = 19
    float8_e5m2fnuz = 20
    uint4 = 21
    int4 = 22
    float4_e2m1fn = 23
    float8_e8m0fnu = 24
    uint2 = 25
    int2 = 26
    float6_e2m3fn = 27
    float6_e3m2fn = 28

    # Enum's own hash is written in Python, and members are in the key of every term.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def of(array: Array) -> "DType":
        return DType.string if array.dtype.kind in "OSUT" else DType[(array.dtype.names or [array.dtype.name])[0]]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.string:
            return np.dtype(object)
        if self is DType.bfloat16 or self.is_encoded:
            try:
                import ml_dtypes
            except ImportError:
                # Pyodide has none. The compiler only moves these types' bits, and NumPy will not compute with a record.
                return np.dtype([(self.name, f"V{self.itemsize}")])
            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)

    @cached_property
    def itemsize(self) -> int:
        """Bytes in memory. Types narrower than a byte take a whole one, as they do in NumPy."""
        return 2 if self is DType.bfloat16 else self.storage.numpy.itemsize

    @cached_property
    def is_float(self) -> "Flag":
        return "float" in self.name

    @cached_property
    def is_integer(self) -> "Flag":
        return "int" in self.name

    @cached_property
    def is_signed(self) -> "Flag":
        return self.is_float or self.name.startswith("int")

    @cached_property
    def is_numeric(self) -> "Flag":
        """Whether kernels can hold it."""
        return self not in (DType.string, DType.complex64, DType.complex128)

    @cached_property
    def is_encoded(self) -> "Flag":
        """Whether kernels see only this type's bits, as uint8, and casts do the decoding."""
        return self.value > DType.bfloat16.value

    @cached_property
    def storage(self) -> "DType":
        """The type of a kernel's buffer."""
        return DType.uint8 if self.is_encoded else self

    @cached_property
    def compute(self) -> "DType":
        """The type inside a kernel: bool, or a 32-bit or 64-bit number."""
        if self in (DType.float16, DType.bfloat16):
            return DType.float32
        return DType.int32 if self.storage.is_integer and self.itemsize < 4 else self


# Inside DType, `bool` names a member.
Flag = bool
