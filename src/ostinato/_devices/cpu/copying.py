"""Copies between two places in the host's memory, on the thread pool. One core alone is far slower than a GPU's bus."""

from __future__ import annotations

import ctypes
from functools import cache

from ostinato._devices.cpu.pool import Replay, pool_of
from ostinato._devices.cpu.routines import Routines
from ostinato._devices.device import NEVER_SET

_LEAST_PART_BYTES = 64 << 10

# A kernel whose table is the destination, the source and the number of bytes. Its stores bypass the caches:
# a card that has to fetch dirty lines from several cores' caches runs the bus at two thirds of its speed.
_SOURCE = """
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)

define void @copy(ptr %table, i64 %part, i64 %parts) nounwind {
entry:
  %source_at = getelementptr i64, ptr %table, i64 1
  %nbytes_at = getelementptr i64, ptr %table, i64 2
  %destination = load ptr, ptr %table
  %source = load ptr, ptr %source_at
  %nbytes = load i64, ptr %nbytes_at
  %share = udiv i64 %nbytes, %parts
  %rounded = or i64 %share, 63
  %stretch = add i64 %rounded, 1
  %offset = mul i64 %stretch, %part
  %start = call i64 @llvm.umin.i64(i64 %offset, i64 %nbytes)
  %rest = sub i64 %nbytes, %start
  %length = call i64 @llvm.umin.i64(i64 %stretch, i64 %rest)
  %to = getelementptr i8, ptr %destination, i64 %start
  %from = getelementptr i8, ptr %source, i64 %start
  %address = ptrtoint ptr %to to i64
  %negated = sub i64 0, %address
  %to_line = and i64 %negated, 63
  %head = call i64 @llvm.umin.i64(i64 %to_line, i64 %length)
  call ptr @memcpy(ptr %to, ptr %from, i64 %head)
  br label %next
next:
  %done = phi i64 [%head, %entry], [%more, %line]
  %more = add i64 %done, 64
  %line_to = getelementptr i8, ptr %to, i64 %done
  %line_from = getelementptr i8, ptr %from, i64 %done
  %is_whole = icmp ule i64 %more, %length
  br i1 %is_whole, label %line, label %tail
line:
  %words = load <8 x i64>, ptr %line_from, align 1
  store <8 x i64> %words, ptr %line_to, align 64, !nontemporal !0
  br label %next
tail:
  %left = sub i64 %length, %done
  call ptr @memcpy(ptr %line_to, ptr %line_from, i64 %left)
  fence seq_cst
  ret void
}

!0 = !{i32 1}
"""


class Copier:
    """Any thread may use it, but one at a time."""

    def __init__(self, threads: int) -> None:
        self._pool = pool_of(threads)
        self._table = (ctypes.c_uint64 * 3)()
        self._step = (ctypes.c_uint64 * 3)(_kernel(), ctypes.addressof(self._table))
        self._replay = ctypes.byref(Replay(self._pool.address, ctypes.addressof(self._step), 1))

    def copy(self, source: int, destination: int, nbytes: int) -> None:
        self._table[:] = [destination, source, nbytes]
        self._step[2] = min(nbytes // _LEAST_PART_BYTES + 1, self._pool.size)
        self._pool.run(self._replay, NEVER_SET)


@cache
def _kernel() -> int:
    return Routines(_SOURCE, ["copy"], {})["copy"]
