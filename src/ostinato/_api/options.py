"""SessionOptions and RunOptions. Settings that steer only onnxruntime's own machinery are kept, and change nothing."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import StopFlag
from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument, Unsupported
from ostinato._log import LEVELS, Log
from ostinato._storage import trust
from ostinato._storage.initializers import Initializers

_OWN_ENTRIES = ("ostinato.kept_tensors", "ostinato.max_memory", "ostinato.max_records", trust.ENTRY)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _dimensions: dict[str, int] = field(default_factory=dict, init=False)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list, init=False)
    _initializers: Initializers = field(default_factory=Initializers, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _text(key, value)
        if key.startswith("ostinato.") and key not in _OWN_ENTRIES:
            from difflib import get_close_matches

            (nearest,) = get_close_matches(key, _OWN_ENTRIES, n=1, cutoff=0)
            warnings.warn(f"The session entry {key!r} is unknown, and ignored. Did you mean {nearest!r}?", stacklevel=2)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = integer(f"the size of dimension {name!r}", size, least=0)

    def add_provider(self, name: str, options: Mapping[str, Any] | None = None) -> None:
        self._providers.append((name, as_text(options or {})))

    def add_provider_for_devices(self, devices: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Takes some of `get_ep_devices()`. A session runs on one device, so the rest are fallbacks."""
        for device in devices:
            self.add_provider(device.ep_name, {**device.ep_options, **options})

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Any policy but a preference for the CPU gives the fastest device, as by default."""
        if policy == OrtExecutionProviderDevicePolicy.PREFER_CPU:
            self.add_provider("CPUExecutionProvider")

    def add_initializer(self, name: str, value: Any) -> None:
        """An OrtValue is copied now, to replace the weight of this name in any model that has one."""
        self._initializers = self._initializers.adding({name: _copied(value)}, are_required=False)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """As `add_initializer`, but the model must have these weights."""
        if isinstance(names, str) or len(names) != len(values):
            raise InvalidArgument("add_external_initializers takes a list of names, and a list of as many values.")
        arrays = {name: _copied(value) for name, value in zip(names, values)}
        self._initializers = self._initializers.adding(arrays, are_required=True)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def _log(self, source: Path | bytes) -> Log:
        return _log_of(self.logid or (source.name if isinstance(source, Path) else ""), self.log_severity_level)

    @property
    def _folder(self) -> Path | None:
        """Where a model that is given as bytes has its other files."""
        if folder := self._entries.get("session.model_external_initializers_file_folder_path"):
            return Path(folder)
        engine = self._entries.get("ep.context_file_path")
        return Path(engine).parent if engine else None

    @property
    def _trusts_engines(self) -> bool:
        return self._entries.get(trust.ENTRY) == "1" or trust.trusted_by_environment()

    @property
    def _optimizes(self) -> bool:
        return int(self.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f"{path} holds operators written for onnxruntime's C interface, which only it can run.")


class _Terminate:
    """Keeps `RunOptions.terminate` in a flag that native code can poll."""

    def __get__(self, options: RunOptions | None, owner: type) -> bool:
        return options is not None and options._stop.value

    def __set__(self, options: RunOptions, value: bool) -> None:
        options._stop.value = bool(value)


@dataclass(eq=False)
class RunOptions:
    _stop: StopFlag = field(default_factory=StopFlag, init=False, repr=False)
    terminate: _Terminate = _Terminate()

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def __copy__(self) -> RunOptions:
        """A copy has a flag of its own."""
        return copy.deepcopy(self)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _text(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "RunOptions")

    def _log(self) -> Log:
        return _log_of(self.logid, self.log_severity_level)


def _log_of(name: str, severity: int) -> Log:
    if not -1 <= severity < len(LEVELS):
        raise InvalidArgument(f"log_severity_level is {severity}, but it runs from 0 (verbose) to 4 (fatal), or is -1.")
    return Log(name, severity)


def integer(subject: str, value: object, least: int) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,20}", str(value)) or int(str(value)) < least:
        raise InvalidArgument(f"{subject} is {value!r}, but it takes an integer of {least} or more.")
    return int(str(value))


def as_text(options: Mapping[Any, Any]) -> dict[str, str]:
    """A provider's options as onnxruntime holds them."""
    return {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}


def _copied(value: Any) -> Array:
    """Of an OrtValue on any device."""
    array = np.array(value.numpy() if hasattr(value, "numpy") else value, order="C")
    array.flags.writeable = False
    return array


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the entry {key!r} takes a string, not {value!r}. Pass str(value).")
    return value


def _entry(entries: Mapping[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise RuntimeError(f"{owner} does not have configuration with key: {key}")
    return entries[key]
