"""Prints the vector-loop form as LLVM IR, of a function `(ptr table, i64 part, i64 parts)`."""

from __future__ import annotations

from collections.abc import Callable

from ostinato._codegen.llvm.architectures import Architecture
from ostinato._codegen.llvm.dots import DotPrinter
from ostinato._codegen.llvm.operators import Operand, constant, suffix, type_name
from ostinato._codegen.vector.loops import (
    ADDRESS,
    NOTHING,
    Block,
    Code,
    Function,
    If,
    Instruction,
    Loop,
    Type,
    Variable,
)
from ostinato._dtypes import DType
from ostinato._ir.operators import COMPARISONS, Op
from ostinato._plan.plan import Program


def print_program(function: Function, architecture: Architecture) -> Program:
    """The symbol has a prefix, which keeps it apart from the C library's functions."""
    printer = _Printer(architecture)
    printer.block(function.body)
    head = f"define void @kernel_{function.name}(ptr %table, i64 %part, i64 %parts) nounwind {{"
    lines = [head, "entry:", *printer.locals, *printer.lines, "  ret void", "}", "", *printer.declarations, ""]
    return Program(function.name, "\n".join(lines))


class _Printer(DotPrinter):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.operands: dict[Instruction, Operand] = {}
        self.variables: dict[Variable, Operand] = {}
        self.locals: list[str] = []
        self.label = "entry"

    def block(self, block: Block) -> None:
        known = self.operands
        for statement in block:
            if isinstance(statement, Instruction):
                known[statement] = _COMMONEST.get(statement.code, _Printer.instruction)(self, statement)
            elif isinstance(statement, Loop):
                self.loop(statement)
            else:
                self.choice(statement)

    def loop(self, loop: Loop) -> None:
        counter, before = self.fresh(loop.counter.type), self.label
        entering = self.assigned(loop.body)
        is_hot = _is_hot(loop, bool(entering))
        hidden = self.hide_addresses(loop.body) if is_hot and not self._is_arm else {}
        carried = {each: self.fresh(each.type) for each in entering}
        head = f"loop{counter.text[2:]}"
        self.line(f"br label %{head}")
        self.start(head)
        self.indent += "  "
        place, self.operands[loop.counter] = len(self.lines), counter
        self.variables |= carried
        self.loops += 1
        self.block(loop.body)
        self.loops -= 1
        self.operands |= hidden
        following = self.assign(counter.type, f"add nsw {counter}, 1")
        if not is_hot:
            # Hides the counter from strength reduction, which would take two thirds of LLVM's time and gain nothing.
            following = self.call(counter.type, f"llvm.expect.{suffix(counter.type)}", following, "i64 0")
        more = self.assign(Type(DType.bool), f"icmp ne {following}, {self.operands[loop.stop].text}")
        if loop.proceeds:
            # LLVM would make two branches of an `and`, and keep all that the second tests in registers past the first.
            both = self.assign(more.type, f"and {more}, {self.operands[loop.proceeds].text}")
            more = self.assign(more.type, f"freeze {both}")
        self.line(f"br {more}, label %{head}, label %{head}.end")
        merges = [(counter, self.operands[loop.start], following)]
        merges += [(carried[each], entering[each], self.variables[each]) for each in entering]
        self.lines[place:place] = [self.indent + self.merge(*each, before) for each in merges]
        self.indent = self.indent[:-2]
        self.start(f"{head}.end")

    def hide_addresses(self, body: Block) -> dict[Instruction, Operand]:
        """Freezes those from outside that a loop advances, and returns them as they were.

        Strength reduction would otherwise try every way to regroup their terms. ARM's addressing modes gain from that.
        """
        advance = Code.ADVANCE
        bases = (each.operands[0] for each in body if isinstance(each, Instruction) and each.code is advance)
        outer = {each: self.operands[each] for each in bases if each in self.operands}
        self.operands |= {each: self.assign(ADDRESS, f"freeze {address}") for each, address in outer.items()}
        return outer

    def choice(self, choice: If) -> None:
        entering = self.assigned(choice.body)
        before = self.label
        head = self.enter(self.operands[choice.condition])
        self.block(choice.body)
        merged = {each: self.fresh(each.type) for each in entering}
        merges = [self.merge(merged[each], entering[each], self.variables[each], before) for each in entering]
        self.leave(head)
        for line in merges:
            self.line(line)
        self.variables |= merged

    def assigned(self, block: Block) -> dict[Variable, Operand]:
        """The variables that a block changes, with their values before it."""
        changed = _assigned(block) if self.variables else ()
        return {each: self.variables[each] for each in changed if each in self.variables}

    def enter(self, condition: Operand) -> str:
        head = f"if{self.fresh(NOTHING).text[2:]}"
        self.line(f"br {condition}, label %{head}, label %{head}.end")
        self.start(head)
        self.indent += "  "
        return head

    def leave(self, head: str) -> None:
        self.line(f"br label %{head}.end")
        self.indent = self.indent[:-2]
        self.start(f"{head}.end")

    def start(self, label: str) -> None:
        self.lines.append(f"{self.indent[:-2]}{label}:")
        self.label = label

    def merge(self, result: Operand, earlier: Operand, later: Operand, before: str) -> str:
        sources = f"[{earlier.text}, %{before}], [{later.text}, %{self.label}]"
        return f"{result.text} = phi {type_name(result.type)} {sources}"

    def arithmetic(self, instruction: Instruction) -> Operand:
        a, b = instruction.operands
        return self.binary(instruction.code, self.operands[a], self.operands[b])  # type: ignore[arg-type]

    def advance(self, instruction: Instruction) -> Operand:
        base, steps = instruction.operands
        place = f"{self.operands[base].typed}, {self.operands[steps].typed}"
        return self.assign(ADDRESS, f"getelementptr i{8 * instruction.detail}, {place}")

    def get(self, instruction: Instruction) -> Operand:
        return self.variables[instruction.detail]

    def set(self, instruction: Instruction) -> Operand:
        value = self.variables[instruction.detail] = self.operands[instruction.operands[0]]
        return value

    def constant(self, instruction: Instruction) -> Operand:
        return constant(instruction.type, instruction.detail)

    def instruction(self, instruction: Instruction) -> Operand:
        code, type, detail = instruction.code, instruction.type, instruction.detail
        operands = tuple(map(self.operands.__getitem__, instruction.operands))
        if isinstance(code, Op):
            return self.operator(code, type, *operands)
        match code:
            case Code.SPLAT:
                return self.splat(type, *operands)
            case Code.STORE | Code.SCATTER:
                return self.store(code, *operands)
            case Code.GATHER:
                return self.gather(type, *operands)
            case Code.PART | Code.PARTS:
                return Operand(type, f"%{code.name.lower()}")
            case Code.ARGUMENT:
                entry = self.assign(type, f"getelementptr ptr, ptr %table, i64 {detail}")
                return self.assign(type, f"load ptr, {entry}")
            case Code.LOCAL:
                local = self.fresh(type)
                self.locals.append(f"  {local.text} = alloca [{detail[0]} x i8], align 64")
                return local
            case Code.ZEROS:
                self.declarations[f"@zeros{detail} = internal global [{detail} x i8] zeroinitializer, align 64"] = None
                return Operand(type, f"@zeros{detail}")
            case Code.PREFETCH:
                return self.call(NOTHING, "llvm.prefetch.p0", operands[0], "i32 0", f"i32 {4 - detail}", "i32 1")
            case Code.LOAD_PAIRS:
                narrow = self.assign(
                    pairs := Type(DType.int8, 2 * type.lanes), f"load {type_name(pairs)}, {operands[0]}, align 1"
                )
                return self.operator(
                    Op.BITCAST, type, self.operator(Op.CAST, Type(DType.int16, 2 * type.lanes), narrow)
                )
        return self.vector_operator(code, type, detail, *operands)

    def fused(self, instruction: Instruction) -> Operand:
        a, b, c = instruction.operands
        return self.multiply_add(self.operands[a], self.operands[b], self.operands[c])

    def load(self, instruction: Instruction) -> Operand:
        type, address = instruction.type, self.operands[instruction.operands[0]]
        if len(instruction.operands) == 1:
            return self.assign(type, f"load {type_name(type)}, {address.typed}, align 1")
        mask = self.operands[instruction.operands[1]]
        return self.call(type, f"llvm.masked.load.{suffix(type)}.p0", address, "i32 1", mask, _zeros(type))

    def gather(self, type: Type, base: Operand, offsets: Operand, *mask: Operand) -> Operand:
        name = f"llvm.masked.gather.{suffix(type)}.v{type.lanes}p0"
        return self.call(type, name, self.addresses(type, base, offsets), "i32 1", _mask(type, mask), _zeros(type))

    def store(self, code: Code, address: Operand, *rest: Operand) -> Operand:
        value, *mask = rest[1:] if code is Code.SCATTER else rest
        type = value.type
        if code is Code.SCATTER:
            name = f"llvm.masked.scatter.{suffix(type)}.v{type.lanes}p0"
            self.call(NOTHING, name, value, self.addresses(type, address, rest[0]), "i32 1", _mask(type, rest[2:]))
        elif mask and mask[0].type.lanes > 1:
            self.call(NOTHING, f"llvm.masked.store.{suffix(type)}.p0", value, address, "i32 1", mask[0])
        else:
            head = self.enter(mask[0]) if mask else None
            self.line(f"store {value.typed}, {address.typed}, align 1")
            if head:
                self.leave(head)
        return value

    def addresses(self, type: Type, base: Operand, offsets: Operand) -> str:
        addresses = self.assign(base.type, f"getelementptr {type_name(Type(type.dtype))}, {base}, {offsets}")
        return f"<{type.lanes} x ptr> {addresses.text}"


# A table finds these at once, where a `match` tries its cases in turn.
_COMMONEST: dict[Op | Code, Callable[[_Printer, Instruction], Operand]] = {
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.AND, Op.OR, *COMPARISONS), _Printer.arithmetic),
    Code.ADVANCE: _Printer.advance,
    Code.GET: _Printer.get,
    Code.SET: _Printer.set,
    Code.CONSTANT: _Printer.constant,
    Code.MULTIPLY_ADD: _Printer.fused,
    Code.LOAD: _Printer.load,
}


def _zeros(type: Type) -> str:
    return f"{type_name(type)} zeroinitializer"


def _is_hot(loop: Loop, carries: bool) -> bool:
    """Whether it is an innermost accumulating loop, where a few address instructions matter."""
    return carries and all(isinstance(statement, Instruction) for statement in loop.body)


def _mask(type: Type, given: tuple[Operand, ...]) -> Operand:
    return given[0] if given else constant(Type(DType.bool, type.lanes), b"\1" * type.lanes)


def _assigned(block: Block) -> list[Variable]:
    found, assignment = [], Code.SET
    for statement in block:
        if not isinstance(statement, Instruction):
            found += _assigned(statement.body)
        elif statement.code is assignment:
            found.append(statement.detail)
    return found
