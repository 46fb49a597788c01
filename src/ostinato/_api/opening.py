"""Opens a session's model on the first provider that can serve it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ostinato._api import environment
from ostinato._api.options import SessionOptions, integer
from ostinato._api.providers import PROVIDERS, Provider, Request, available
from ostinato._dataclasses import dataclass
from ostinato._errors import BuildFailure, Fail, InvalidArgument, Unsupported
from ostinato._ir.instructions import instructions
from ostinato._plan.plan import HostCall
from ostinato._runtime.compiled.model import CompiledModel
from ostinato._runtime.compiled.opening import WrongHardware, open_compiled_model

# What says that one provider cannot serve a model, though the next may.
REFUSALS = (WrongHardware, Unsupported, BuildFailure)
_CPU = PROVIDERS["cpu"]
_NO_CPU = "session.disable_cpu_ep_fallback"
_SPINNING = "session.intra_op.allow_spinning"


@dataclass(frozen=True)
class Opened:
    """`refusals` has why each earlier provider was passed over, by its name."""

    provider: Provider
    compiled_model: CompiledModel
    refusals: Mapping[str, Exception]


def open_model(
    source: Path | bytes,
    options: SessionOptions,
    requests: Sequence[Request],
    writes_context: bool = False,
    refused: Mapping[str, Exception] | None = None,
) -> Opened:
    """Skips the providers that have `refused` already. If none can serve the model, the first refusal is raised."""
    refusals, forbids_cpu = dict(refused or {}), options._entries.get(_NO_CPU) == "1"
    log = options._log(source)
    if forbids_cpu and _CPU in dict(requests):
        raise InvalidArgument(f"the providers include {_CPU}, but {_NO_CPU} forbids it. Leave one of them out.")
    threads = integer("intra_op_num_threads", options.intra_op_num_threads, least=0)
    if not options.use_per_session_threads:
        threads = environment.threads or threads
    for provider in available(requests, threads, spins=options._entries.get(_SPINNING) != "0"):
        if provider.name in refusals or (forbids_cpu and provider.name == _CPU):
            continue
        try:
            if writes_context:
                from ostinato._api.model_compiler import write_context

                write_context(source, options, provider.name, provider.options)
            compiled_model = open_compiled_model(
                source,
                provider.device,
                options._dimensions,
                options._folder,
                options._trusts_engines,
                options._optimizes,
                log,
                options._initializers,
                # Only a whole compile shows whether there are host nodes, or whether WebGPU can take the model.
                may_defer=not forbids_cpu and provider.name != PROVIDERS["webgpu"],
            )
        except REFUSALS as refusal:
            refusals[provider.name] = refusal
            continue
        if forbids_cpu:
            _refuse_host_nodes(compiled_model)
        for name, reason in refusals.items():
            log.info(f"falling back from {name}, since {reason}")
        log.info(f"running on {provider.name}, with {provider.device.description.name}")
        return Opened(provider, compiled_model, refusals)
    if refusals:
        raise next(iter(refusals.values()))
    raise Fail(f"no GPU provider is available, and {_NO_CPU} forbids the fallback to the CPU. See `ostinato devices`.")


def _refuse_host_nodes(compiled_model: CompiledModel) -> None:
    calls = (each for plan in compiled_model.plans for each in instructions(plan.body) if isinstance(each, HostCall))
    if call := next(calls, None):
        raise Fail(
            f"the {call.origin.operator} node {call.origin.name!r} can run only on the CPU, and {_NO_CPU} forbids "
            "that fallback. Leave the entry out."
        )
