"""Runs the compiler's stages on the oracle, for targets whose hardware need not be present."""

from dataclasses import replace
from functools import partial

from ostinato._compiler.context import Context
from ostinato._compiler.pipeline import stages
from ostinato._debug.subject import specialize
from ostinato._devices import cpu, cuda, webgpu
from ostinato._ir.verifier import verify
from ostinato._onnx.reader import read_model
from tests.support import assert_close, reference

TARGETS = {"cpu": cpu.target_for("avx2", {}), "cuda": cuda.target_for("sm_90", {}), "webgpu": webgpu.target_for("", {})}


def subject_of(model, device, feed):
    shapes = {name: getattr(value, "shape", None) for name, value in feed.items()}
    return specialize(read_model(model), TARGETS[device], feed, shapes)


def programs(model, device, feed):
    """By the name of the pass that made each."""
    subject = subject_of(model, device, feed)
    return dict(stages(subject.lowered, Context(subject.target)))


def agree_at_every_stage(model, device, feed, tolerance=2e-4, expected=None):
    """Holds each to what is expected, by default by onnxruntime, and returns the last program."""
    subject, expected = subject_of(model, device, feed), expected or reference(model).run(None, feed)
    previous = None
    for stage in stages(subject.lowered, Context(subject.target)):
        if stage.program is not previous:
            verify(stage.program, after=stage.name)
            assert_close(list(subject.interpret(subject.runnable(stage)).values()), expected, tolerance)
        previous = stage.program
    if (hurried := previous.map_segments(partial(_latest_first, previous))) is not previous:
        assert_close(list(subject.interpret(hurried).values()), expected, tolerance)
    return previous


def _latest_first(program, segment):
    """The order furthest from the program's own that its dependencies allow, as a device with branches may take."""
    waiting, order = dict(enumerate(program.dependencies(segment))), []
    while waiting:
        number = next(each for each in reversed(waiting) if waiting.keys().isdisjoint(waiting[each]))
        order.append(segment.nodes[number])
        del waiting[number]
    return segment if tuple(order) == segment.nodes else replace(segment, nodes=tuple(order))
