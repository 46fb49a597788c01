"""The calling convention of a WebAssembly Program. docs/wasm.md describes it in full."""

from ostinato._plan.plan import Target

TARGET = Target("wasm")
# For engines with relaxed SIMD. It has the same Programs, and only their binaries differ.
RELAXED = Target("wasm", features=("relaxed",))

# The start of memory is the kernels' own. Buffers and tables lie above it.
RESERVED_BYTES = 2 << 20
# What each thread has for a call's local memory.
LOCAL_BYTES = 1 << 20
