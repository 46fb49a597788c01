"""Prints the vector-loop form as WebAssembly text, of a function that does one part of its kernel's work."""

from __future__ import annotations

from typing import Any

import numpy as np

from ostinato._codegen.vector.loops import ADDRESS, Block, Code, Function, Instruction, Loop, Type, Variable
from ostinato._codegen.wasm.memory import ZEROS, Address, MemoryWriter, fixed
from ostinato._codegen.wasm.uses import users
from ostinato._codegen.wasm.values import LANES, Value, scalar_name
from ostinato._dtypes import DType
from ostinato._errors import EPFail
from ostinato._ir.operators import Op
from ostinato._plan.plan import Program
from ostinato._plan.wasm import LOCAL_BYTES, RESERVED_BYTES

_PARAMETERS = " ".join(f"(param ${name} i32)" for name in ("table", "part", "parts", "memory"))
# V8 optimises a function only after it has spent some time in it, and never in the middle of a call. A call with no
# table warms the function up, so that the first real call is optimised.
_WARM_UP = """\
  local.get $table i32.eqz if
    loop
      local.get $table i32.const 1 i32.add local.tee $table i32.const 400000 i32.ne br_if 0
    end
    return
  end"""


def print_program(function: Function) -> Program:
    printer = _Printer(function)
    printer.block(function.body)
    if printer.top > LOCAL_BYTES:
        raise EPFail(f"kernel {function.name!r} needs {printer.top:,} bytes of local memory: too many.")
    declared = sorted(printer.locals.items(), key=lambda local: local[1])
    head = [f"(func ${function.name} {_PARAMETERS}", *(f"  (local {name} {kind})" for name, kind in declared)]
    return Program(function.name, "\n".join([*head, _WARM_UP, *printer.prologue, *printer.lines, ")", ""]))


class _Printer(MemoryWriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.results: dict[Instruction, Any] = {}
        self.variables: dict[Variable, Value] = {}
        self.users = users(function.body)
        self.top = 0

    def block(self, block: Block) -> None:
        outer = dict(self.variables)
        for statement in block:
            if isinstance(statement, Instruction):
                if statement in self.users:
                    operands = [self.results[operand] for operand in statement.operands]
                    self.results[statement] = self.instruction(statement, *operands)
            elif isinstance(statement, Loop):
                self.loop(statement)
            else:
                with self.inside(f"{self.results[statement.condition]} if"):
                    self.block(statement.body)
        self.variables = outer

    def loop(self, loop: Loop) -> None:
        type, kind = loop.counter.type, scalar_name(loop.counter.type.dtype)
        counter = self.results[loop.counter] = self.assign(type, str(self.results[loop.start]))
        with self.inside("loop"):
            self.block(loop.body)
            self.put(counter, [f"{counter} {kind}.const 1 {kind}.add"])
            proceeds = f" {self.results[loop.proceeds]} i32.and" if loop.proceeds else ""
            self.line(f"{counter} {self.results[loop.stop]} {kind}.ne{proceeds} br_if 0")

    def instruction(self, instruction: Instruction, *operands: Any) -> Value | Address | None:
        code, type, detail = instruction.code, instruction.type, instruction.detail
        match code:
            case Op.SELECT if type == ADDRESS:
                return self.choose(*operands)
            case Op() | Code.MULTIPLY_ADD | Code.PAIR_DOT | Code.BYTE_DOT:
                return self.operator(code, type, *operands)
            case Code.CONSTANT:
                return self.constant(type, np.frombuffer(detail, type.dtype.numpy))
            case Code.PART | Code.PARTS:
                return self.operator(Op.CAST, type, Value(Type(DType.int32), (f"local.get ${code.name.lower()}",)))
            case Code.ARGUMENT:
                return self.pointer(f"local.get $table i32.load offset={4 * detail}")
            case Code.LOCAL:
                start, self.top = self.top, self.top + detail[0] + -detail[0] % 64
                return Address("local.get $memory", start)
            case Code.ZEROS:
                assert detail <= RESERVED_BYTES - ZEROS
                return fixed(ZEROS)
            case Code.ADVANCE:
                return self.advance(operands[0], operands[1], detail)
            case Code.GET:
                return self.assign(type, *self.variables[detail].pieces)
            case Code.SET:
                if detail not in self.variables:
                    self.variables[detail] = self.fresh(detail.type)
                self.put(self.variables[detail], operands[0].pieces)
            case Code.LOAD if self._is_broadcast(instruction):
                return self.broadcast(Type(type.dtype, LANES), *operands)
            case Code.LOAD:
                return self.load(type, *operands)
            case Code.LOAD_PAIRS:
                return self.load_pairs(type, *operands)
            case Code.GATHER:
                return self.gather(type, *operands)
            case Code.STORE:
                self.store(*operands)
            case Code.SCATTER:
                self.scatter(*operands)
            case Code.SPLAT:
                return operands[0] if operands[0].type == type else self.splat(operands[0], type.lanes)
            case Code.PACK:
                return self.pack(type, operands)
            case Code.LANE:
                return self.lane(operands[0], detail)
            case Code.SHUFFLE:
                return self.shuffled(operands[0], operands[1], detail)
            case Code.REDUCE:
                return self.reduce(detail, operands[0])
            case _:
                raise TypeError(f"{code.name} cannot be printed as WebAssembly")
        return None

    def _is_broadcast(self, load: Instruction) -> bool:
        """Whether a scalar of 32 bits is wanted only in all the lanes of a vector."""
        splat = Code.SPLAT, Type(load.type.dtype, LANES)
        only = all(isinstance(user, Instruction) and (user.code, user.type) == splat for user in self.users[load])
        return only and load.type.dtype.itemsize == 4
