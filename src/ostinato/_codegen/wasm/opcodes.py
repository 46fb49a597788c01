"""The binary encoding of the instructions that are printed."""

from __future__ import annotations

import struct
from collections.abc import Sequence

TYPES = {"i32": b"\x7f", "i64": b"\x7e", "f32": b"\x7d", "f64": b"\x7c", "v128": b"\x7b"}

_INTEGER_TESTS = "eq ne lt_s lt_u gt_s gt_u le_s le_u ge_s ge_u"
_FLOAT_TESTS = "eq ne lt gt le ge"
_INTEGER_ARITHMETIC = "add sub mul div_s div_u rem_s rem_u and or xor shl shr_s shr_u"
_FLOAT_ARITHMETIC = "abs neg ceil floor trunc nearest sqrt add sub mul div min max copysign"

# By prefix, runs of instructions with consecutive numbers: the first number, and their names. A name without a dot
# has the type of the one before it.
_RUNS = {
    b"": {
        0x02: "block loop if",
        0x0B: "end br br_if",
        0x0F: "return call",
        0x1B: "select",
        0x20: "local.get set tee",
        0x28: "i32.load i64.load f32.load f64.load i32.load8_s load8_u load16_s load16_u",
        0x36: "i32.store i64.store f32.store f64.store i32.store8 store16",
        0x41: "i32.const i64.const f32.const f64.const",
        0x45: f"i32.eqz {_INTEGER_TESTS} i64.eqz {_INTEGER_TESTS} f32.{_FLOAT_TESTS} f64.{_FLOAT_TESTS}",
        0x6A: f"i32.{_INTEGER_ARITHMETIC}",
        0x7C: f"i64.{_INTEGER_ARITHMETIC}",
        0x8B: f"f32.{_FLOAT_ARITHMETIC} f64.{_FLOAT_ARITHMETIC} i32.wrap_i64",
        0xAC: "i64.extend_i32_s extend_i32_u",
        0xB2: "f32.convert_i32_s convert_i32_u convert_i64_s convert_i64_u demote_f64",
        0xB7: "f64.convert_i32_s convert_i32_u convert_i64_s convert_i64_u promote_f32",
        0xBC: "i32.reinterpret_f32 i64.reinterpret_f64 f32.reinterpret_i32 f64.reinterpret_i64",
    },
    b"\xfc": {
        0x00: "i32.trunc_sat_f32_s trunc_sat_f32_u trunc_sat_f64_s trunc_sat_f64_u",
        0x04: "i64.trunc_sat_f32_s trunc_sat_f32_u trunc_sat_f64_s trunc_sat_f64_u",
    },
    b"\xfd": {
        0x00: "v128.load load8x8_s load8x8_u load16x4_s load16x4_u",
        0x09: "v128.load32_splat load64_splat store const i8x16.shuffle",
        0x10: "i16x8.splat i32x4.splat i64x2.splat f32x4.splat",
        0x1B: "i32x4.extract_lane replace_lane",
        0x1F: "f32x4.extract_lane replace_lane",
        0x37: f"i32x4.{_INTEGER_TESTS} f32x4.{_FLOAT_TESTS}",
        0x4E: "v128.and andnot or xor bitselect any_true",
        0x5A: "v128.store32_lane store64_lane load32_zero",
        0x67: "f32x4.ceil floor trunc nearest",
        0x87: "i16x8.extend_low_i8x16_s extend_high_i8x16_s extend_low_i8x16_u extend_high_i8x16_u shl shr_s shr_u",
        0xA0: "i32x4.abs neg",
        0xA3: "i32x4.all_true",
        0xA7: "i32x4.extend_low_i16x8_s extend_high_i16x8_s extend_low_i16x8_u extend_high_i16x8_u shl shr_s shr_u add",
        0xB1: "i32x4.sub",
        0xB5: "i32x4.mul min_s min_u max_s max_u dot_i16x8_s",
        0xE0: "f32x4.abs neg",
        0xE3: "f32x4.sqrt add sub mul div min max pmin pmax",
        0xF8: "i32x4.trunc_sat_f32x4_s trunc_sat_f32x4_u f32x4.convert_i32x4_s convert_i32x4_u",
        0x101: "i32x4.relaxed_trunc_f32x4_s relaxed_trunc_f32x4_u",
        0x105: "f32x4.relaxed_madd",
        0x10B: "i32x4.relaxed_laneselect",
    },
}


def unsigned(number: int) -> bytes:
    """LEB128."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + unsigned(number >> 7)


def _signed(number: int) -> bytes:
    return bytes([number & 0x7F]) if -0x40 <= number < 0x40 else bytes([number & 0x7F | 0x80]) + _signed(number >> 7)


def _opcodes() -> dict[str, bytes]:
    opcodes = {}
    for prefix, runs in _RUNS.items():
        for first, names in runs.items():
            type = ""
            for number, name in enumerate(names.split(), first):
                own, dot, rest = name.rpartition(".")
                type = own + dot or type
                opcodes[type + rest] = prefix + unsigned(number) if prefix else bytes([number])
    return opcodes


_OPCODES = _opcodes()


def encode(name: str, immediates: Sequence[str]) -> bytes:
    """An instruction whose locals and functions are numbered already."""
    return _OPCODES[name] + _immediates(name, immediates)


def _immediates(name: str, words: Sequence[str]) -> bytes:
    match name:
        case "block" | "loop" | "if":
            return b"\x40"
        case "i32.const" | "i64.const":
            half = 1 << int(name[1:3]) - 1
            return _signed((int(words[0]) + half) % (2 * half) - half)
        case "f32.const" | "f64.const":
            return struct.pack("<f" if name == "f32.const" else "<d", float(words[0]))
        case "v128.const":
            return struct.pack("<4i", *map(int, words[1:]))
    # An access promises no alignment, and then has its offset.
    return b"".join(unsigned(int(number)) for word in words for number in word.replace("offset=", "0 ").split())
