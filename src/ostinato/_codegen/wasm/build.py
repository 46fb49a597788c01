"""Assembles programs into a module. It parses only the flat subset of WebAssembly text that the printer emits."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ostinato._codegen.wasm.library import DEFINED, IMPORTED
from ostinato._codegen.wasm.opcodes import TYPES, encode, unsigned
from ostinato._plan.plan import Program, Target
from ostinato._plan.wasm import RELAXED, RESERVED_BYTES

_DECLARATION = re.compile(r"\((param|local|result) (?:(\S+) )?(\w+)\)")
_INSTRUCTION = re.compile(r"[a-z][\w.]*(?: (?:[-$\d]\S*|offset=\d+|(?:i32x4|nan|inf)(?=\s)))*")
_PAGE_BYTES = 1 << 16
_CUSTOM, _TYPE, _IMPORT, _FUNCTION, _EXPORT, _CODE = 0, 1, 2, 3, 7, 10

# For engines without relaxed SIMD.
_STRICT = {
    "f32x4.relaxed_madd": "local.set $addend f32x4.mul local.get $addend f32x4.add",
    "i32x4.relaxed_laneselect": "v128.bitselect",
    "i32x4.relaxed_trunc_f32x4_s": "i32x4.trunc_sat_f32x4_s",
    "i32x4.relaxed_trunc_f32x4_u": "i32x4.trunc_sat_f32x4_u",
}


IS_PARALLEL = False


def new_builder(target: Target) -> Callable[[Program], bytes]:
    return lambda program: assemble([program], target == RELAXED)


def assemble(programs: Iterable[Program], relaxed: bool) -> bytes:
    """A module that exports each program under its key, and imports `env.memory` and functions of `Math`."""
    kernels = {program.key: program for program in programs}
    sources = [program.source for program in kernels.values()]
    defined = _called(DEFINED, sources)
    sources = [*(DEFINED[name] for name in defined), *sources]
    imported = _called(IMPORTED, sources)
    numbers = {f"${name}": number for number, name in enumerate([*imported, *defined])}
    functions = [_function(source, numbers, relaxed) for source in sources]
    signatures = [_signature(["f64"] * IMPORTED[name], ["f64"]) for name in imported]
    types = list(dict.fromkeys([*signatures, *(signature for signature, _ in functions)]))
    imports = [_name("env") + _name("memory") + b"\2\0" + unsigned(RESERVED_BYTES // _PAGE_BYTES)]
    imports += [_name("Math") + _name(name) + bytes([0, types.index(each)]) for name, each in zip(imported, signatures)]
    exports = [_name(key) + b"\0" + unsigned(number) for number, key in enumerate(kernels, len(numbers))]
    # Profilers and stack traces show these.
    names = [unsigned(number) + _name(each.name) for number, each in enumerate(kernels.values(), len(numbers))]
    sections = {
        _TYPE: _vector(types),
        _IMPORT: _vector(imports),
        _FUNCTION: _vector([unsigned(types.index(signature)) for signature, _ in functions]),
        _EXPORT: _vector(exports),
        _CODE: _vector([_sized(code) for _, code in functions]),
        _CUSTOM: _name("name") + b"\1" + _sized(_vector(names)),
    }
    return b"\0asm\1\0\0\0" + b"".join(bytes([number]) + _sized(section) for number, section in sections.items())


def _called(names: Iterable[str], sources: Sequence[str]) -> list[str]:
    called = {name for source in sources for name in re.findall(r"call \$(\w+)", source)}
    return [name for name in names if name in called]


def _function(source: str, functions: Mapping[str, int], relaxed: bool) -> tuple[bytes, bytes]:
    """Its signature and its code."""
    text = source.removesuffix(")\n")
    start = text.rindex(")") + 1
    head, body = text[:start], text[start:]
    if not relaxed:
        head += "(local $addend v128)"
        for instruction, replacement in _STRICT.items():
            body = body.replace(instruction, replacement)
    declared = _DECLARATION.findall(head)
    parameters, results, locals = (
        {name: type for each, name, type in declared if each == kind} for kind in ("param", "result", "local")
    )
    numbers = {name: number for number, name in enumerate([*parameters, *locals])}
    instructions = _INSTRUCTION.findall(body)
    encoded = {}
    for instruction in set(instructions):
        name, *words = instruction.split()
        scope = functions if name == "call" else numbers
        encoded[instruction] = encode(name, [str(scope[word]) if word[0] == "$" else word for word in words])
    runs = [unsigned(len(list(run))) + TYPES[type] for type, run in itertools.groupby(locals.values())]
    code = _vector(runs) + b"".join(map(encoded.__getitem__, instructions)) + encode("end", [])
    return _signature(parameters.values(), results.values()), code


def _signature(parameters: Iterable[str], results: Iterable[str]) -> bytes:
    return b"\x60" + _vector([TYPES[type] for type in parameters]) + _vector([TYPES[type] for type in results])


def _vector(items: Sequence[bytes]) -> bytes:
    return unsigned(len(items)) + b"".join(items)


def _sized(contents: bytes) -> bytes:
    return unsigned(len(contents)) + contents


def _name(text: str) -> bytes:
    return _sized(text.encode())
