"""What the runtime asks of a device.

Each device's package has four functions, which take a provider's options as a mapping of strings, and raise
InvalidArgument for a bad value:

- `describe() -> list[Description]` lists the hardware present, and never raises.
- `has_hardware() -> bool` tells whether any is real, and starts no driver: a process that has done so cannot fork.
  It raises `Unusable`.
- `open_device(options, threads) -> Device` may raise `Unavailable`. With 0 threads, the device chooses.
- `target_for(architecture, options) -> Target` names a target to compile for, and needs no hardware.

Memory, kernels and records are freed when their last reference goes. A failure raises EPFail and names its cause.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument
from ostinato._plan.plan import Program, Slot, Target

Memory = TypeVar("Memory")
Loaded = TypeVar("Loaded")
Record = TypeVar("Record")

# One thread sets its `value` to stop another's run, whose native code may be polling it.
StopFlag: TypeAlias = ctypes.c_bool
NEVER_SET = StopFlag()
# WebGPU binds a buffer only at multiples of this many bytes.
TABLE_ALIGNMENT = 256

_OBJECT_HEADER, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


class Unavailable(Exception):
    """The device's package, driver or hardware is missing. The message says which."""


class Unusable(Unavailable):
    """The hardware and its package are there, so the user expects it to be used, but it cannot be."""


def address_of(array: Array) -> int:
    """`PyArray_DATA`, whose place NumPy's ABI fixes. `array.ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _OBJECT_HEADER).value


def switch(options: Mapping[str, str], key: str, default: bool = False) -> bool:
    """A provider's option that is on or off."""
    value = options.get(key, str(default))
    if value.lower() not in ("0", "1", "false", "true"):
        raise InvalidArgument(f'the provider option {key} is {value!r}, but it takes "0" or "1".')
    return value.lower() in ("1", "true")


@dataclass(frozen=True)
class Description:
    """`emulated` hardware, such as a software Vulkan adapter, is used only when asked for by name."""

    name: str
    target: Target
    index: int = 0
    emulated: bool = False
    properties: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch(Generic[Memory, Loaded]):
    """A step, bound. It must follow the launches numbered in `after`. No size of its grid is 0.

    It reads `sizes`, if it has any, in place of its Work's table. On a GPU it reads from `sizes_offset` on.
    """

    kernel: Loaded
    grid: tuple[int, ...]
    buffers: tuple[Memory, ...]
    after: tuple[int, ...]
    sizes: Memory | None = None
    sizes_offset: int = 0


@dataclass(frozen=True)
class Work(Generic[Memory, Loaded]):
    """A segment, bound for a class of sizes.

    `sizes` is an int32 table and `fault` one int32. With `stamps`, launch i leaves the device's clock, in
    nanoseconds, at its start and its end in elements 2i and 2i + 1 of that uint64 buffer.
    """

    launches: Sequence[Launch[Memory, Loaded]]
    sizes: Memory
    fault: Memory
    stamps: Memory | None = None


class Queue(Protocol[Memory, Loaded, Record]):
    """Does what it is told in order, by the time that `finish` returns. Any thread may use it, but one at a time."""

    def write(self, memory: Memory, array: Array) -> None:
        """Copies a C-contiguous array to the start of a buffer. The array may change after `finish`."""

    def read(self, memory: Memory, array: Array) -> None:
        """Fills a C-contiguous array from the start of a buffer, which is not written again before `finish`."""

    def copy(self, source: Memory, destination: Memory, nbytes: int) -> None: ...

    def launch(self, work: Work[Memory, Loaded]) -> None:
        """Runs the launches one by one."""

    def record(self, work: Work[Memory, Loaded]) -> Record:
        """Runs nothing. The record keeps alive all that it refers to, and replays on this queue alone."""

    def replay(self, record: Record) -> None: ...

    def flush(self) -> None:
        """Has the device start on all that is queued, and does not wait."""

    def finish(self) -> None: ...


@runtime_checkable
class AddressedQueue(Protocol):
    """A queue whose memory has an `address`, so that a record can be pointed at other memory than it was made with.

    In each launch or replay, kernels take `redirects[address]` for a buffer whose address is among its keys.
    """

    redirects: dict[int, int]

    def view(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        """The start of a buffer as an array, if it lies in the host's memory."""

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array for the caller to keep, in the memory that this device fills quickest."""


@runtime_checkable
class DeferredReadQueue(Protocol):
    """A queue on which a read would make `finish` wait longer."""

    def read_later(self, memory: Any, array: Array) -> Callable[[], None]:
        """As `read`, but the array is full only once, after `finish`, any thread has called the function returned."""


@runtime_checkable
class SynchronousQueue(Protocol):
    """A queue whose work is done when its call returns. It can stop between two kernels, and run a loop by itself."""

    def run(self, record: Any, stop: StopFlag) -> bool:
        """Replays as far as the first kernel that finds `stop` set. Returns whether it finished."""

    def repeat(self, record: Any, stop: StopFlag, sizes: Any, position: int, end: int) -> bool:
        """As `run`, but again and again, adding 1 each time to an entry of the table of sizes until that is `end`."""


@runtime_checkable
class PoolingDevice(Protocol):
    """A device that keeps the memory of dropped outputs for later ones."""

    def trim(self) -> None:
        """Frees that memory."""


class CallersStream(Protocol):
    def is_capturing(self) -> bool: ...


class CapturingDevice(Protocol):
    """A device whose work goes on a stream of the caller's, who may be capturing that into a graph."""

    @property
    def callers_stream(self) -> CallersStream: ...

    def beside_capture(self) -> AbstractContextManager[None]:
        """Meanwhile this thread may allocate, and wait for other streams, and the capture stays valid."""

    def capturing_queue(self) -> Queue[Any, Any, Any]:
        """Its launches and copies are captured. Its writes are not, and are all that `finish` waits for."""


class Device(Protocol[Memory, Loaded, Record]):
    """Any thread may use a device at any time."""

    @property
    def description(self) -> Description:
        """Its target reflects the options that the device was opened with."""

    def can_run(self, target: Target) -> bool:
        """Whether code that was made for a target, perhaps a lesser one than its own, is right on this device."""

    def allocate(self, nbytes: int, slot: Slot) -> Memory:
        """At least `nbytes` of zeros, which may be 0. The table of sizes is an input that many steps read."""

    def upload(self, weight: Array) -> Memory:
        """Memory that kernels only read. The array is C-contiguous and never changes, so it need not be copied."""

    def load(self, programs: Sequence[Program], binaries: Sequence[bytes]) -> list[Loaded]: ...

    def queue(self) -> Queue[Memory, Loaded, Record]: ...
