"""The standard logger `ostinato`, filtered by onnxruntime's severities."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ostinato._dataclasses import dataclass

# By severity, from 0 (verbose) to 4 (fatal).
LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL

_logger = logging.getLogger("ostinato")

default_severity = -1


@dataclass(frozen=True)
class Log:
    """A session's messages. Its severity, or else the default one, overrides the logger's level unless it is -1."""

    name: str = ""
    severity: int = -1

    def info(self, message: str) -> None:
        self._write(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._write(logging.WARNING, message)

    def allows(self, level: int) -> bool:
        run = run_log.get() or self
        severity = next((each for each in (run.severity, self.severity) if each >= 0), default_severity)
        return level >= (LEVELS[severity] if severity >= 0 else _logger.getEffectiveLevel())

    def _write(self, level: int, message: str) -> None:
        if not self.allows(level):
            return
        run = run_log.get()
        line = ": ".join(filter(None, (self.name, run.name if run else "", message)))
        # A name from a model must not be able to forge a line.
        line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
        if not _logger.hasHandlers():
            # Python's last resort would drop all but warnings.
            print(f"ostinato: {line}", file=sys.stderr)
        elif level > _logger.manager.disable:
            _logger.handle(_logger.makeRecord(_logger.name, level, __file__, 0, line, (), None))


# That of the run in progress, if its options have a severity or a name. The severity overrides the session's.
run_log: ContextVar[Log | None] = ContextVar("run_log", default=None)


@contextmanager
def logging_run(log: Log) -> Iterator[None]:
    token = run_log.set(log)
    try:
        yield
    finally:
        run_log.reset(token)
