"""onnxruntime's process-wide settings. Ostinato keeps no log, reports no usage and loads its own libraries."""


def set_default_logger_severity(severity: int) -> None:
    if not 0 <= severity <= 4:
        raise RuntimeError(f"the logging severity is {severity}, but it runs from 0 (verbose) to 4 (fatal).")


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing."""


def disable_telemetry_events() -> None:
    """Does nothing."""


def enable_telemetry_events() -> None:
    """Does nothing."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing."""
