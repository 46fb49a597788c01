"""The rules that turn logits into a token."""

import numpy as np
import pytest

from tests.generation.models import END, PAD, VOCABULARY, finish, generator, greedy, opened, prompt_of


def penalised(logits, text):
    seen = np.isin(np.arange(VOCABULARY), text)
    return np.where(seen, np.where(logits < 0, logits * 1.7, logits / 1.7), logits)


def unrepeated(size):
    def adjusted(logits, text):
        grams = {tuple(text[i : i + size]) for i in range(len(text) - size + 1)}
        latest = tuple(text[len(text) - size + 1 :]) if len(text) >= size else None
        return np.array([-np.inf if latest is not None and (*latest, t) in grams else x for t, x in enumerate(logits)])

    return adjusted


def test_a_repetition_penalty(provider):
    made = generator(opened("grouped", provider), prompt_of(6), max_length=40, repetition_penalty=1.7)
    assert finish(made)[0].tolist() == greedy("grouped", prompt_of(6), 40, penalised)[6:]


@pytest.mark.parametrize("size", [1, 3])
def test_no_ngram_is_repeated(size):
    made = generator(opened(ends=()), [7], max_length=45, no_repeat_ngram_size=size)
    assert (
        finish(made)[0].tolist() == greedy("grouped", [7], 45, unrepeated(size))[1:] != greedy("grouped", [7], 45)[1:]
    )


def test_padding_is_not_penalised():
    made = generator(opened(), [[7, PAD], [7, 8]], batch_size=2, max_length=5, repetition_penalty=2)
    logits = np.zeros((2, VOCABULARY))
    logits[:, [7, 8, PAD, VOCABULARY - 1]] = [[4, 1, 3, 2.5], [4, 3, 0, 2.5]]
    made.set_logits(logits)
    made.generate_next_token()
    assert made.get_next_tokens().tolist() == [PAD, VOCABULARY - 1]


def test_a_text_does_not_end_before_min_length():
    made = generator(opened(), [7, 8], max_length=20, min_length=5)
    while not made.is_done():
        made.set_logits(np.eye(VOCABULARY)[END] + np.eye(VOCABULARY)[9] / 2)
        made.generate_next_token()
    assert made.get_sequence(0).tolist() == [7, 8, 9, 9, 9]


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(3, 1, 3), (4, 0.8, 3), (0, 1, 6), (0, 0.8, 4), (0, 0.1, 1)])
def test_draws_follow_the_distribution(top_k, top_p, kept, provider):
    tokens, weights, rows = [30, 9, 49, 17, 8, 22], np.array([0.3, 0.25, 0.2, 0.12, 0.08, 0.05]), 50
    logits = np.full((rows, VOCABULARY), -np.inf)
    logits[:, tokens] = np.log(weights) * 0.7 + 5
    options = {"do_sample": True, "top_k": top_k, "top_p": top_p, "temperature": 0.7, "random_seed": 0}
    made = generator(opened("grouped", provider), np.full((rows, 1), 7), batch_size=rows, max_length=81, **options)
    counts = np.zeros(VOCABULARY)
    while not made.is_done():
        made.set_logits(logits)
        made.generate_next_token()
        np.add.at(counts, made.get_next_tokens(), 1)
    assert counts[tokens[:kept]].sum() == 4000
    # Four standard deviations.
    np.testing.assert_allclose(counts[tokens[:kept]] / 4000, weights[:kept] / weights[:kept].sum(), atol=0.032)


def test_a_seed_fixes_the_text_and_rewinding_draws_again(runs_ahead):
    def started(seed):
        return generator(opened(ends=()), [7], max_length=30, do_sample=True, top_k=20, random_seed=seed)

    made, watched = started(1), started(1)
    while not watched.is_done():
        watched.get_logits()
        watched.generate_next_token()
    first = finish(made)[0].tolist()
    assert first == watched.get_sequence(0)[1:].tolist() != finish(started(2))[0].tolist()
    made.rewind_to(1)
    assert finish(made)[0].tolist() != first
    assert finish(started(-1)).tolist() != finish(started(-1)).tolist()


def test_a_temperature_of_zero_is_greedy():
    made = generator(opened(), [7], max_length=10, do_sample=True, temperature=0)
    assert finish(made)[0].tolist() == greedy("grouped", [7], 10)[1:]
