import numpy as np
import pytest

from tests.generation.models import END, PAD, expected_logits, finish, generator, greedy, opened, prompt_of


def searched(style, prompt, length, beams, end=END):
    """The best texts, by their mean log probability, when the search stops at the first `beams` that end."""
    alive, ended = [(0.0, prompt)], []
    while len(alive[0][1]) < length and len(ended) < beams:
        longer = []
        for score, text in alive:
            logits = expected_logits(style, text)[-1].astype(float)
            longer += [(score + x, [*text, t]) for t, x in enumerate(logits - np.logaddexp.reduce(logits))]
        longer.sort(reverse=True)
        ended += [(score, text[:-1]) for score, text in longer[:beams] if text[-1] == end]
        alive = [each for each in longer if each[1][-1] != end][:beams]
    found = ended if len(ended) >= beams else ended + alive
    return [text for _, text in sorted(found, key=lambda each: -each[0] / len(each[1]))]


def test_beams_on_each_device(provider):
    made = generator(opened("grouped", provider), prompt_of(5), max_length=18, num_beams=3, num_return_sequences=3)
    assert finish(made).shape == (3, 13)
    assert [made.get_sequence(i).tolist() for i in range(3)] == searched("grouped", prompt_of(5), 18, 3)


def test_beams_carry_a_recurrent_state():
    made = generator(opened("recurrent"), prompt_of(5), max_length=14, num_beams=3)
    finish(made)
    assert made.get_sequence(0).tolist() == searched("recurrent", prompt_of(5), 14, 3)[0]


@pytest.mark.parametrize("place", [6, 9])
def test_beams_that_end_are_ranked(place):
    end = greedy("grouped", prompt_of(5), 10)[place]
    made = generator(opened(ends=(end,)), prompt_of(5), max_length=25, num_beams=3, num_return_sequences=2)
    finish(made)
    expected = searched("grouped", prompt_of(5), 25, 3, end)[:2]
    assert [made.get_sequence(i).tolist() for i in range(2)] == expected and len(expected[0]) < 25


@pytest.mark.parametrize("style", ["grouped", "masked"])
def test_beams_of_unequal_prompts(style):
    short, long = prompt_of(2), prompt_of(5)
    made = generator(opened(style), [short + [PAD] * 3, long], batch_size=2, max_length=12, num_beams=2)
    finish(made)
    assert made.get_sequence(0).tolist() == short + [PAD] * 3 + searched(style, short, 9, 2)[0][2:]
    assert made.get_sequence(1).tolist() == searched(style, long, 12, 2)[0]
