"""Plans and signatures as the player reads them. player/format.d.mts describes the result."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TypeAlias, assert_never

from ostinato._ir.dim import Dim, Extremum, Polynomial, Quotient, Symbol
from ostinato._ir.term import find
from ostinato._library.library import Signature
from ostinato._model.model import Declaration, TensorType, ValueType
from ostinato._plan.codec import encode
from ostinato._plan.plan import (
    Assign,
    Block,
    Branch,
    Check,
    Fetch,
    Held,
    HostCall,
    Instruction,
    Loop,
    Operand,
    Origin,
    Plan,
    Refusal,
    Segment,
    Step,
    instructions,
)

Json: TypeAlias = dict[str, Any]

# A later player reads every earlier format. tests/web/kept has a build in each.
FORMAT = 1


def to_bytes(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def host_nodes(plan: Plan) -> list[Origin]:
    return list(dict.fromkeys(each.origin for each in instructions(plan.body) if isinstance(each, HostCall)))


def plan_json(plan: Plan) -> Json:
    writer = _Writer()
    return {
        "inputs": [[name, writer.operand(each)] for name, each in plan.inputs.items()],
        "outputs": [[name, writer.operand(each)] for name, each in plan.outputs.items()],
        "body": writer.block(plan.body),
        "complete": plan.complete,
        "hostNodes": [origin.name for origin in host_nodes(plan) if origin.name],
        "dims": writer.rows,
    }


def signature_json(signature: Signature) -> Json:
    def listed(declarations: Iterable[Declaration]) -> list[Json]:
        return [{"name": each.name, "type": each.type and _type_json(each.type)} for each in declarations]

    inputs, defaults, outputs = map(listed, (signature.inputs, signature.optional_inputs, signature.outputs))
    return {"inputs": inputs, "defaults": defaults, "outputs": outputs}


def _type_json(declared: ValueType) -> Json:
    if isinstance(declared, TensorType):
        return {"kind": "tensor", "dtype": declared.dtype.name, "shape": declared.shape}
    return {"kind": declared.kind, "element": _type_json(declared.element)}


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[object]] = []
        self._numbers: dict[Dim, int] = {}

    def block(self, block: Block) -> list[Json]:
        return list(map(self._instruction, block))

    def operand(self, operand: Operand) -> Json:
        shape = None if operand.shape is None else self._dims(operand.shape)
        if isinstance(operand, Held):
            return {"kind": "held", "name": operand.name, "shape": shape}
        return {"kind": "stored", "location": operand.location, "dtype": operand.dtype.name, "shape": shape}

    def _instruction(self, instruction: Instruction) -> Json:
        match instruction:
            case Segment():
                return self._segment(instruction)
            case Fetch(source, places):
                return {"kind": "fetch", "source": self.operand(source), "symbols": list(places.items())}
            case Assign(symbols):
                return {"kind": "assign", "symbols": [[name, self._dim(dim)] for name, dim in symbols.items()]}
            case Check(kind, condition, message):
                parts = [part if isinstance(part, str) else self._dim(part) for part in message]
                return {"kind": kind, "condition": self._dim(condition), "message": parts}
            case Branch(condition, then, otherwise):
                blocks = {"taken": self.block(then), "otherwise": self.block(otherwise)}
                return {"kind": "branch", "condition": self._dim(condition), **blocks}
            case Loop(condition, body):
                return {"kind": "loop", "condition": self._dim(condition), "body": self.block(body)}
            case HostCall(origin, _, _, arguments, results):
                return {
                    "kind": "call",
                    "origin": asdict(origin),
                    "request": to_bytes(encode(instruction)).decode(),
                    "arguments": [each and self.operand(each) for each in arguments],
                    "results": list(map(self.operand, results)),
                }
            case Refusal(exception, text):
                return {"kind": "refusal", "exception": exception, "message": text}
        assert_never(instruction)

    def _segment(self, segment: Segment) -> Json:
        choices = [(variant.grid, variant.limits) for step in segment.steps for variant in step.variants]
        return {
            "kind": "segment",
            "steps": list(map(self._step, segment.steps)),
            "sizes": self._dims(segment.sizes),
            "symbols": list(dict.fromkeys(each.name for each in find((*choices, *segment.needs.values()), Symbol))),
            "needs": [[slot, self._dims(sizes)] for slot, sizes in segment.needs.items()],
            "faults": dict(segment.faults),
        }

    def _step(self, step: Step) -> Json:
        variants = [
            {
                "kernel": variant.program.key,
                "grid": self._dims(variant.grid),
                "limits": [[self._dim(dim), int(limit)] for dim, limit in variant.limits],
            }
            for variant in step.variants
        ]
        return {
            "name": step.name,
            "variants": variants,
            "buffers": step.buffers,
            "origin": asdict(step.origins[0]) if step.origins else None,
            "fuses": [origin.name for origin in step.origins[1:]],
            "flops": self._dim(step.flops),
            "bytes": self._dim(step.bytes),
        }

    def _dims(self, dims: Iterable[Dim]) -> list[int]:
        return list(map(self._dim, dims))

    def _dim(self, dim: Dim) -> int:
        if dim not in self._numbers:
            self.rows.append(self._row(dim))
            self._numbers[dim] = len(self.rows) - 1
        return self._numbers[dim]

    def _row(self, dim: Dim) -> list[object]:
        match dim:
            case Symbol(name, low, high):
                return ["symbol", name, f"{low:d}", f"{high:d}"]
            case Quotient(dividend, divisor):
                return ["quotient", *self._dims((dividend, divisor))]
            case Extremum(greatest, first, second):
                return ["max" if greatest else "min", *self._dims((first, second))]
            case Polynomial(terms):
                return ["sum", [self._dims((coefficient, *factors)) for factors, coefficient in terms]]
        return ["constant", f"{dim:d}"]
