"""The profile of `SessionOptions.enable_profiling`, in onnxruntime's format."""

import os
import threading
import time
from datetime import datetime

from ostinato._profiler.phase import Settings
from ostinato._profiler.profiles import Profile, registry, save
from ostinato._profiler.trace import Tracer


class SessionProfile(Profile):
    def __init__(self, prefix: str) -> None:
        now = datetime.now()
        super().__init__(f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond:06}.json", Settings(is_trace=True))
        self.start_time = time.time_ns()
        self._path = os.path.abspath(self.name)
        self._process = os.getpid()
        self._opened = self.origin
        self._thread = threading.get_native_id()

    def mark_opened(self) -> None:
        self._opened = time.perf_counter_ns()

    def write(self) -> str:
        registry.wait_for([self.current])
        tracer = Tracer(self.origin)
        opening = tracer.event("Session", "session_initialization", self._thread, self.origin, self._opened, {})
        with registry.ring.draining:
            registry.ring.drain()
            save(self._path, [opening, *tracer.events([self.current])])
        self.is_active = False
        return self.name

    def write_if_open(self) -> None:
        """As in onnxruntime, a session that goes without `end_profiling` writes its profile all the same."""
        if self.is_active and os.getpid() == self._process:
            self.write()
