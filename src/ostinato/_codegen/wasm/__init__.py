"""The browser's back end: the CPU's vector-loop form, printed as WebAssembly with 128-bit SIMD."""

from dataclasses import replace

from ostinato._codegen.vector.backend import VectorBackend
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.wasm.printer import print_program
from ostinato._plan.plan import COMPACT, Target

# Of x86's 16 registers, engines keep one to themselves, and a product that is not fused takes another.
# NIBBLE_DOT is left out: it takes int8 operands, which change a language model's text from onnxruntime-web's.
MACHINE = Machine(16, 14, has_pair_dot=True)
# The most threads that the player starts by default.
_CORES = 4


def backend_of(target: Target) -> VectorBackend:
    return VectorBackend(replace(MACHINE, downloads_weights=COMPACT in target.features), _CORES, print_program)
