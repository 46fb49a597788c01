"""A segment with its kernels loaded and its buffers resolved: what a record is captured from."""

from __future__ import annotations

import math
from dataclasses import field
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Device, Queue, Work
from ostinato._dtypes import Array
from ostinato._plan.plan import Location, Segment, Slot
from ostinato._runtime.aliasing import Aliases
from ostinato._symbolic.dim import MAX_SIZE


class ControlBlock:
    """A segment's table of sizes and its fault word, in one arena. `sizes` is what the table holds now.

    `code` is the fault word itself if that `is_visible` to the host, and otherwise an array to read it into.
    """

    def __init__(self, segment: Segment, device: Device[Any, Any, Any]) -> None:
        self.faults = segment.faults
        # Every block of every step reads the table.
        self.table = device.allocate(4 * len(segment.sizes), Slot("input", readers=MAX_SIZE))
        self.sizes: tuple[int, ...] = ()
        self.fault = device.allocate(4, Slot("output"))
        self.code: Array = np.zeros(1, np.int32)
        self.is_visible = False


@dataclass(eq=False)
class BoundSegment:
    """It refers to an arena's memory and perhaps to the caller's, and is valid until one of its `slots` grows.

    On a GPU, `seconds` bounds the time of one launch. One that is some iterations of a loop has that loop's `body`.
    """

    queue: Queue[Any, Any, Any]
    work: Work[Any, Any]
    control: ControlBlock
    slots: frozenset[Location]
    aliases: Aliases | None
    seconds: float = field(default=math.inf, init=False)
    body: BoundSegment | None = field(default=None, kw_only=True)
