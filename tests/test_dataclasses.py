"""Our dataclass decorator, against the standard one."""

import dataclasses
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
