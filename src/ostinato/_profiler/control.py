"""Starting, pausing, reading and ending profiles."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal

from ostinato._errors import InvalidArgument, OstinatoError
from ostinato._profiler.phase import Phase, Settings
from ostinato._profiler.profiles import Profile, registry, save

_SUFFIXES = {"tree": ".hatchet", "trace": ".chrome_trace"}


def start(
    name: str | os.PathLike[str] = "ostinato",
    *,
    context: Literal["shadow", "python"] = "shadow",
    data: Literal["tree", "trace"] = "tree",
    tensor_metrics: Mapping[str, tuple[str, str]] | None = None,
) -> int:
    """Starts a profile of every session's runs, and returns its id.

    `finalize` writes it to `name.hatchet`, or for a trace to `name.chrome_trace`. With the "python" context, a path
    starts with the Python stack. `tensor_metrics` gives each metric a tensor of the model and one of "sum", "mean",
    "min" and "max".
    """
    _check_choice("context", context, ("shadow", "python"))
    _check_choice("data", data, tuple(_SUFFIXES))
    tensors = {metric: _tensor_metric(metric, value) for metric, value in (tensor_metrics or {}).items()}
    path = os.path.abspath(name) + _SUFFIXES[data]
    with registry.lock:
        if any(profile.name == path for profile in registry.profiles.values()):
            raise InvalidArgument(f"a profile for {path} is already started. Finalize it, or choose another name.")
        return registry.add(Profile(path, Settings(context == "python", data == "trace", tensors)))


def activate(profile: int | None = None) -> None:
    """Resumes a profile, or all."""
    _set_active(profile, True)


def deactivate(profile: int | None = None) -> None:
    """Pauses a profile, or all. It still gets the runs that have begun."""
    _set_active(profile, False)


def finalize(profile: int | None = None) -> None:
    """Stops a profile, or all, and writes the phases that were not cleared. One that cannot be written is kept."""
    errors = []
    for identifier, stopped in _set_active(profile, False).items():
        try:
            _finalize(identifier, stopped)
        except OstinatoError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def advance_phase(profile: int) -> int:
    """Sends the runs that begin from now on to a new phase, and returns its number. The first is 0."""
    with registry.lock:
        found = registry.find(profile)
        found.phases[found.number + 1] = Phase(found.settings)
        found.number += 1
        registry.refresh()
        return found.number


def is_phase_complete(profile: int, phase: int) -> bool:
    """Whether the phase is over, and every run that began in it has ended."""
    with registry.lock:
        found = registry.find(profile)
        return 0 <= phase < found.number and not (phase in found.phases and registry.is_awaited(found.phases[phase]))


def get(profile: int, phase: int | None = None) -> Any:
    """What `finalize` would write, as JSON's lists and dicts: of one phase, or of all that are not cleared."""
    with registry.lock:
        found = registry.find(profile)
        if phase is not None and phase not in found.phases:
            raise InvalidArgument(f"profile {profile} has no phase {phase!r}. Those it holds are {list(found.phases)}.")
        phases = list(found.phases.values()) if phase is None else [found.phases[phase]]
    return found.read(phases)


def clear(profile: int, phase: int, clear_up_to_phase: bool = False) -> None:
    """Drops a phase's data, and that of the phases before it if asked."""
    with registry.lock:
        found = registry.find(profile)
        if not 0 <= phase <= found.number:
            raise InvalidArgument(f"profile {profile} has no phase {phase!r}. Its current one is {found.number}.")
        kept = {n: data for n, data in found.phases.items() if n > phase or (n < phase and not clear_up_to_phase)}
        found.phases = kept if found.number in kept else kept | {found.number: Phase(found.settings)}
        registry.refresh()


def _set_active(identifier: int | None, is_active: bool) -> dict[int, Profile]:
    with registry.lock:
        chosen = dict(registry.profiles) if identifier is None else {identifier: registry.find(identifier)}
        for profile in chosen.values():
            profile.is_active = is_active
        registry.refresh()
        return chosen


def _finalize(identifier: int, profile: Profile) -> None:
    phases = list(profile.phases.values())
    registry.wait_for(phases)
    save(profile.name, profile.read(phases))
    with registry.lock:
        registry.profiles.pop(identifier, None)
    if complaint := profile.settings.complaint():
        raise InvalidArgument(f"{complaint} The rest of the profile is in {profile.name}.")


def _check_choice(subject: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidArgument(f"{subject} is {value!r}, but it takes one of {list(choices)}.")


def _tensor_metric(metric: str, value: object) -> tuple[str, str]:
    match value:
        case (str(tensor), str(kind)):
            _check_choice(f"the reduction of metric {metric!r}", kind, ("sum", "mean", "min", "max"))
            return tensor, kind
    raise InvalidArgument(f'tensor metric {metric!r} is {value!r}, but it takes a pair such as ("mask", "sum").')
