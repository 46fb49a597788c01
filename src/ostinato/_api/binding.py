"""IOBinding: inputs and outputs that are named once, for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ostinato._api.value import OrtValue, content, place_named, synchronize, tensor_at
from ostinato._errors import InvalidArgument
from ostinato._runtime.feeds import check_place
from ostinato._runtime.run import Destination
from ostinato._runtime.tensor import DeviceTensor, Place, on_host

if TYPE_CHECKING:
    from ostinato._api.session import InferenceSession


class IOBinding:
    """Bound memory is read and written by each run, so it may be changed or bound anew in between."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._destinations: dict[str, Destination] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._session._runtime.inputs.check_name(name)
        self._inputs[name] = content(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, tensor_at(place_named(device_type, device_id), buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a pointer, each run makes a new tensor on that device."""
        place = place_named(device_type, device_id)
        if buffer_ptr is None:
            self._bind_destination(name, place)
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are to be provided if pre-allocated memory is provided")
        else:
            self.bind_ortvalue_output(name, OrtValue(tensor_at(place, buffer_ptr, shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        tensor = ortvalue._tensor
        if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
            raise InvalidArgument(f"output {name!r} is bound to a read-only array. Bind one that can be written.")
        self._bind_destination(name, tensor)
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order that they were first bound."""
        return [self._outputs[name] for name in self._destinations]

    def copy_outputs_to_cpu(self) -> list[Any]:
        contents = map(content, self.get_outputs())
        return [each.copy() if isinstance(each, np.ndarray) else on_host(each) for each in contents]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._destinations.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        synchronize(self._session._runtime.place)

    def synchronize_outputs(self) -> None:
        """Does nothing: the outputs are complete when a run returns."""

    def _bind_destination(self, name: str, destination: Destination) -> None:
        self._session._check_output_names([name])
        place = destination.place if isinstance(destination, DeviceTensor) else destination
        if isinstance(place, Place):
            check_place(f"output {name!r}", place, self._session._runtime.place)
        self._destinations[name] = destination
        self._outputs[name] = OrtValue(None)

    def _receive(self, results: Sequence[Any]) -> None:
        for name, result in zip(self._destinations, results):
            if result is not self._outputs[name]._content:
                self._outputs[name] = OrtValue(result)
