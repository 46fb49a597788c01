"""One target's Plans, weights and binaries, as the blobs of a container."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import field, is_dataclass
from functools import cache

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._plan.plan import DeviceOperand, Plan, Program, Step, steps
from ostinato._plan.schema import decode_plan, encode_plan
from ostinato._storage.container import Blobs, malformed_as_invalid, to_json
from ostinato._symbolic.term import Term


@dataclass
class Bundle:
    """Weights and binaries are by key. Once stored and read back, weights are aligned uint8 arrays."""

    plans: list[Plan] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    binaries: dict[str, bytes] = field(default_factory=dict)
    metrics: dict[str, Plan] = field(default_factory=dict)

    @property
    def every_plan(self) -> tuple[Plan, ...]:
        return *self.plans, *self.metrics.values()

    def add(self, other: Bundle) -> None:
        """Adds the weights first, so that a thread which sees a new Plan also sees its weights."""
        self.weights = other.weights | self.weights
        self.binaries |= other.binaries
        self.metrics |= other.metrics
        self.plans += other.plans

    def blobs(self) -> Blobs:
        texts = {program.key: zlib.compress(program.source.encode(), 1) for program in programs(self.every_plan)}
        return {
            **{f"plan/{number}": to_json(encode_plan(plan)) for number, plan in enumerate(self.plans)},
            **{f"gauge/{name}": to_json(encode_plan(plan)) for name, plan in self.metrics.items()},
            **{f"text/{key}": memoryview(text) for key, text in texts.items()},
            **{f"binary/{key}": memoryview(binary) for key, binary in self.binaries.items()},
            **{f"weight/{key}": np.ravel(weight).view(np.uint8).data for key, weight in self.weights.items()},
        }

    @staticmethod
    def from_blobs(blobs: Blobs, version: int) -> Bundle:
        source_of = cache(lambda key: zlib.decompress(blobs[f"text/{key}"]).decode())

        def plan(blob: memoryview) -> Plan:
            return decode_plan(json.loads(bytes(blob)), version, source_of)

        with malformed_as_invalid():
            return Bundle(
                [plan(blob) for blob in within(blobs, "plan").values()],
                {key: np.frombuffer(blob, np.uint8) for key, blob in within(blobs, "weight").items()},
                {key: bytes(blob) for key, blob in within(blobs, "binary").items()},
                {name: plan(blob) for name, blob in within(blobs, "gauge").items()},
            )


def programs(plans: Iterable[Plan]) -> list[Program]:
    """Those of every variant, once each."""
    found = (variant.program for plan in plans for step in steps(plan) for variant in step.variants)
    return list({program.key: program for program in found}.values())


def weight_keys(value: object) -> Iterator[str]:
    """The weights that a Plan, or a part of one, refers to."""
    match value:
        case Step(buffers=buffers):
            yield from (buffer for buffer in buffers if isinstance(buffer, str))
        case DeviceOperand(location=str(key)):
            yield key
        case tuple() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from weight_keys(item)
        case _ if is_dataclass(value) and not isinstance(value, Term):
            yield from weight_keys(vars(value))


def within(blobs: Blobs, folder: str) -> Blobs:
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): blob for name, blob in blobs.items() if name.startswith(prefix)}


def under(folder: str, blobs: Blobs) -> Blobs:
    return {f"{folder}/{name}": blob for name, blob in blobs.items()}
