"""Our dataclass decorator, against the standard one."""

import dataclasses
import inspect
import itertools

import pytest

from ostinato import _dataclasses


def classes(decorator, **options):
    @decorator(**options)
    class Point:
        x: float
        note: str = dataclasses.field(default="", compare=False, repr=False)

    @decorator(**options)
    class Pixel(Point):
        y: int = 0

    return Point, Pixel


def behaviour(decorator, options):
    point, pixel = classes(decorator, **options)
    values = [point(1), point(1, "note"), point(2), pixel(1), pixel(1, y=2), 1]
    pairs = [
        (a == b, a.__hash__ and b.__hash__ and a == b and hash(a) == hash(b))
        for a, b in itertools.product(values, values)
    ]
    return pairs, list(map(repr, values)), dataclasses.replace(values[-2], x=5).y


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "eq": False}, {"slots": True}])
def test_it_compares_hashes_and_prints_alike(options):
    ours, theirs = (behaviour(each, options) for each in (_dataclasses.dataclass, dataclasses.dataclass))
    assert ours == theirs


def constructed(decorator, options):
    @decorator(**options)
    class Job:
        name: str
        owner: str = dataclasses.field(kw_only=True)
        retries: int = 3
        tags: list = dataclasses.field(default_factory=list)
        log: list = dataclasses.field(default_factory=list, init=False)
        state: str = dataclasses.field(default="new", init=False)
        title: str = dataclasses.field(init=False)

        def __post_init__(self):
            self.title = self.name.title()

    jobs = Job(name="a", owner="b"), Job(name="c", owner="d", retries=1, tags=[2]), Job(name="e", owner="f")
    assert jobs[0].tags is not jobs[2].tags
    with pytest.raises(TypeError, match=r"Job.__init__.*owner"):
        Job(name="a")
    parameters = inspect.signature(Job).parameters.values()
    return list(map(dataclasses.astuple, jobs)), [(each.name, each.kind) for each in parameters]


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"kw_only": True}])
def test_it_takes_the_same_arguments(options):
    assert constructed(_dataclasses.dataclass, options) == constructed(dataclasses.dataclass, options)
