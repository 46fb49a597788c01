import pickle
from dataclasses import replace

import pytest

from ostinato._symbolic.dim import Axis, Extremum, Position, Quotient, Symbol
from ostinato._symbolic.term import find, substitute, transform, walk

N = Symbol("N")
ROW = Axis(N, "row")
INDEX = Extremum(True, Quotient(ROW, 3), N)


def test_a_term_is_one_instance_however_its_fields_are_given():
    assert Symbol("N", 0) is Symbol(low=0, name="N") is replace(Symbol("M"), name="N") is N
    with pytest.raises(TypeError, match=r"Symbol.*lowest"):
        Symbol("N", lowest=0)


def test_a_term_that_is_unpickled_is_the_same_instance():
    assert pickle.loads(pickle.dumps(INDEX)) is INDEX


def test_a_search_finds_subclasses_and_unions_children_first():
    assert walk((INDEX, (N,))) == [ROW, Quotient(ROW, 3), N, INDEX]
    assert find(INDEX, Position) == [ROW]
    assert find(INDEX, Symbol | Quotient) == [Quotient(ROW, 3), N]
    assert find(Quotient(ROW, 3), Symbol) == []


def test_replacements_are_made_at_once_and_simplified():
    assert substitute((ROW + 2 * N, "text"), {ROW: N, N: ROW}) == (N + 2 * ROW, "text")
    assert substitute(INDEX, {ROW: 7, N: 1}) == 2
    assert transform(INDEX, lambda term: 0 if isinstance(term, Quotient) else term) is N
