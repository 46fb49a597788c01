"""Times each kernel inside a replay, and attributes it to the caller's scopes and the model's modules."""

from ostinato._profiler.control import (
    activate,
    advance_phase,
    clear,
    deactivate,
    finalize,
    get,
    is_phase_complete,
    start,
)
from ostinato._profiler.scope import scope

__all__ = ["activate", "advance_phase", "clear", "deactivate", "finalize", "get", "is_phase_complete", "scope", "start"]
