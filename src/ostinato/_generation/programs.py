"""The compiled models of one decoder on one device. Each is compiled when it is first needed, and cached on disk."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Device
from ostinato._generation.choice import LONGER_TEXT, Rules, choice_model, reordering_model
from ostinato._generation.config import Architecture
from ostinato._generation.errors import NoSuchFile, Unsupported
from ostinato._generation.folders import EXPORTING
from ostinato._generation.step_model import TEXT, Layout, step_example, step_model
from ostinato._generation.stepper import MAX_RECORDS
from ostinato._locks import new_lock
from ostinato._onnx.model import Model
from ostinato._plan.plan import Example, SharedBuffer
from ostinato._plan.signature import Signature
from ostinato._runtime.compiled.compiling import require_builder
from ostinato._runtime.compiled.opening import open_for_target
from ostinato._runtime.runtime import Runtime
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.source import ModelFiles


@dataclass(frozen=True)
class _Derived:
    """The source of a model that is built in memory."""

    identity: str | None
    read: Callable[[], Model]
    finish_reading: Callable[[], None] = lambda: None


class Programs:
    """Any thread may use it."""

    def __init__(self, architecture: Architecture, device: Device[Any, Any, Any]) -> None:
        self.architecture, self.device = architecture, device
        self._cache = Cache.of_user()
        if not architecture.file.exists():
            raise NoSuchFile(f"there is no {architecture.file}. {EXPORTING}")
        self._files = ModelFiles(architecture.file, {}, self._cache, None)
        if self._files.context():
            raise Unsupported(f"{architecture.file} is an engine. Generation needs the model it was compiled from.")
        require_builder(device.description.target)
        self._runtimes: dict[Hashable, Runtime] = {}
        self._lock, self._has_collected = new_lock(), False
        self.layout = Layout.of(self.step(rows=1).compiled_model.signature)

    def step(self, rows: int) -> Runtime:
        """One row has a Plan to itself. All larger batches share another."""
        files, is_batched = self._files, rows > 1
        key = files.identity and key_of(files.identity, repr(replace(self.architecture, file=Path())), is_batched)
        source = _Derived(key, lambda: step_model(files.read(), self.architecture, is_batched), files.finish_reading)
        return self._runtime(is_batched, source, partial(step_example, is_batched=is_batched))

    def choice(self, rules: Rules) -> Runtime:
        example = Example({}, shared={} if rules.candidates else {TEXT: SharedBuffer(LONGER_TEXT, 0)})
        return self._runtime(rules, _Derived(key_of(repr(rules)), partial(choice_model, rules)), lambda _: example)

    def reordering(self, rows: int) -> Runtime:
        source = _Derived(key_of(repr(self.layout), rows), partial(reordering_model, self.layout, rows))
        return self._runtime(("reordering", rows), source, lambda _: Example({}, shared=self.layout.shared))

    def collect_garbage_once(self) -> None:
        """Loading makes so many objects that Python's next full collection is near. It would stall a text for 50 ms."""
        if not self._has_collected and gc.isenabled():
            self._has_collected = True
            gc.collect()

    def _runtime(self, key: Hashable, source: _Derived, example: Callable[[Signature], Example]) -> Runtime:
        with self._lock:
            if key not in self._runtimes:
                compiled = open_for_target(source, self.device.description.target, self._cache, example=example)
                self._runtimes[key] = Runtime(compiled, self.device, MAX_RECORDS)
            return self._runtimes[key]
