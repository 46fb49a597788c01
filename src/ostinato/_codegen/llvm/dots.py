"""Dot products of narrow integers, each in the instructions of the processor at hand."""

from __future__ import annotations

from typing import Any

from ostinato._codegen.llvm.amx import print_matrix
from ostinato._codegen.llvm.architectures import Architecture
from ostinato._codegen.llvm.operators import Operand, OperatorPrinter, constant, suffix
from ostinato._codegen.vector.loops import Code, Type
from ostinato._dtypes import DType
from ostinato._ir.operators import Op

_PAIRED_PRODUCTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PAIRED_BYTE_PRODUCTS = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


class DotPrinter(OperatorPrinter):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self._is_arm, self._machine = architecture.family == "aarch64", architecture.machine

    def vector_operator(self, code: Code, type: Type, detail: Any, *operands: Operand) -> Operand:
        match code:
            case Code.PAIR_DOT:
                return self._pair_dot(*operands)
            case Code.BYTE_DOT:
                return self._neon("usdot", *operands) if self._is_arm else self._x86_byte_dot(*operands)
            case Code.NIBBLE_DOT:
                pairs = self._byte_pairs(*operands[:2])
                return self._bitcast(self.binary(Op.ADD, self._bitcast(operands[2], pairs.type), pairs), type)
            case Code.SIGNED_DOT:
                return self._neon("sdot", *operands)
            case Code.SQUARE_DOT:
                return self._neon("smmla" if detail is DType.int8 else "usmmla", *operands)
        if code.name.startswith("MATRIX"):
            return print_matrix(self, code, detail, *operands)
        return super().vector_operator(code, type, detail, *operands)

    def _neon(self, name: str, a: Operand, b: Operand, total: Operand) -> Operand:
        a, b = (self._bitcast(each, Type(DType.int8, 4 * total.type.lanes)) for each in (a, b))
        return self.call(total.type, f"llvm.aarch64.neon.{name}.{suffix(total.type)}.{suffix(a.type)}", total, a, b)

    def _pair_dot(self, a: Operand, b: Operand, total: Operand) -> Operand:
        lanes = total.type.lanes
        halves = [self._bitcast(each, Type(DType.int16, 2 * lanes)) for each in (a, b)]
        if not self._is_arm:
            return self.binary(Op.ADD, total, self.call(total.type, _PAIRED_PRODUCTS[lanes], *halves))
        products = self.binary(Op.MULTIPLY, *(self._cast(each, Type(DType.int32, 2 * lanes)) for each in halves))
        low, high = (self._shuffle(products, range(start, start + lanes)) for start in (0, lanes))
        pairs = self.call(total.type, f"llvm.aarch64.neon.addp.{suffix(total.type)}", low, high)
        return self.binary(Op.ADD, total, pairs)

    def _x86_byte_dot(self, a: Operand, b: Operand, total: Operand) -> Operand:
        """Without VNNI the sums of pairs saturate at int16, which small weights never reach."""
        type = total.type
        if self._machine.byte_dot == "all":
            return self.call(type, f"llvm.x86.avx512.vpdpbusd.{32 * type.lanes}", total, a, b)
        pairs = self._byte_pairs(a, b)
        return self._pair_dot(pairs, constant(pairs.type, b"\1\0" * pairs.type.lanes), total)

    def _byte_pairs(self, a: Operand, b: Operand) -> Operand:
        lanes = a.type.lanes
        operands = (self._bitcast(each, Type(DType.uint8, 4 * lanes)) for each in (a, b))
        return self.call(Type(DType.int16, 2 * lanes), _PAIRED_BYTE_PRODUCTS[lanes], *operands)
