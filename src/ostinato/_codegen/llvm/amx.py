"""The matrix unit's instructions, as Intel's AMX."""

from __future__ import annotations

import struct
from typing import Any

from ostinato._codegen.llvm.operators import Operand, OperatorPrinter
from ostinato._codegen.vector.loops import NOTHING, Code
from ostinato._dtypes import DType

# Palette 1, then the bytes in a line and the number of lines, for each of the eight registers.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)
_PRODUCTS = {DType.uint8: "tdpbusd", DType.int8: "tdpbssd", DType.bfloat16: "tdpbf16ps"}


def print_matrix(printer: OperatorPrinter, code: Code, detail: Any, *operands: Operand) -> Operand:
    def call(name: str, registers: tuple[int, ...], *arguments: Operand | str) -> Operand:
        return printer.call(NOTHING, f"llvm.x86.{name}", *(f"i8 {each}" for each in registers), *arguments)

    match code:
        case Code.MATRIX_BEGIN:
            text = "".join(f"\\{byte:02X}" for byte in _CONFIGURATION)
            printer.declarations[f'@tiles = internal constant [64 x i8] c"{text}", align 64'] = None
            return call("ldtilecfg", (), "ptr @tiles")
        case Code.MATRIX_END:
            return call("tilerelease", ())
        case Code.MATRIX_ZERO:
            return call("tilezero", detail)
        case Code.MATRIX_LOAD:
            return call("tileloaddt164" if detail[1] else "tileloadd64", detail[:1], *operands)
        case Code.MATRIX_STORE:
            return call("tilestored64", detail, *operands)
    return call(_PRODUCTS[detail[3]], detail[:3])
