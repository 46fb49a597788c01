"""How many threads a session has."""

import os
import re

from ostinato._errors import InvalidArgument
from ostinato._processors import usable_cores

_VARIABLE = "ORT_INTRA_OP_NUM_THREADS"


def default_threads() -> int:
    """For a session that names no number. As in onnxruntime, the environment may name one."""
    asked = os.environ.get(_VARIABLE, "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,9}", asked):
        raise InvalidArgument(f"{_VARIABLE} is {asked!r}, but it takes a number of threads, or 0 for one per core.")
    return int(asked) or usable_cores()
