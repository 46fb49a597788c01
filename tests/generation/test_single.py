"""Greedy search, against onnxruntime run on the whole text at each step."""

import gc
import threading

import numpy as np
import pytest

import ostinato.genai as og
from benchmarks.decode.case import Case
from benchmarks.decode.export import export
from ostinato import profiler
from ostinato._generation.lane import Lane
from tests.generation.models import (
    END,
    GRAPHS,
    PAD,
    VOCABULARY,
    expected_logits,
    finish,
    generator,
    greedy,
    opened,
    prompt_of,
)
from tests.support import CPU, WEBGPU


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize("style", ["grouped", "masked"])
def test_each_device_writes_the_same_text_from_one_plan(style, provider):
    model, prompt = opened(style, provider), prompt_of(9)
    made = generator(model, prompt, max_length=40)
    close(made.get_output("logits")[0], expected_logits(style, prompt))
    for prompt in (prompt_of(9), prompt_of(1)):
        made = generator(model, prompt, max_length=40)
        assert prompt + finish(made)[0].tolist() == made.get_sequence(0).tolist() == greedy(style, prompt, 40)
    assert len(model._programs.step(1).compiled_model.plans) == 1


@pytest.mark.parametrize("style", GRAPHS)
def test_rewinding_and_appending_follow_the_text(style, runs_ahead):
    made = generator(opened(style), prompt_of(7), max_length=30, chunk_size=3)
    for _ in range(9):
        made.generate_next_token()
    text = greedy(style, prompt_of(7), 16)
    assert made.get_sequence(0).tolist() == text
    made.append_tokens([7, 8])
    finish(made)
    assert made.get_sequence(0).tolist() == greedy(style, [*text, 7, 8], 30)
    made.rewind_to(10)
    assert (made.token_count(), made.is_done()) == (10, False)
    finish(made)
    assert made.get_sequence(0).tolist() == greedy(style, text[:10], 30)
    made.rewind_to(0)
    made.append_tokens(prompt_of(20))
    close(made.get_logits()[0, 0], expected_logits(style, prompt_of(20))[-1])


def test_logits_are_those_of_the_text_that_the_caller_has_seen(runs_ahead):
    made = generator(opened(), prompt_of(5), max_length=40)
    for _ in range(6):
        made.generate_next_token()
    for forced in (11, 12):
        text = made.get_sequence(0).tolist()
        close(made.get_logits(), expected_logits("grouped", text)[None, -1:])
        made.set_logits(np.eye(VOCABULARY)[forced])
        made.generate_next_token()
    finish(made)
    assert made.get_sequence(0).tolist() == greedy("grouped", [*text, 12], 40)
    assert made.get_output("present.0.key").shape == (1, 1, 40, 16)


@pytest.mark.parametrize("speculation", [None, {"ngram_size": 2}])
@pytest.mark.parametrize("style", ["grouped", "recurrent"])
def test_the_output_has_the_logits_that_chose_the_last_token(style, speculation, runs_ahead):
    text = greedy(style, [7, 8, 9] * 2, 20)
    made, expected = generator(opened(style), text[:6], speculation, max_length=20), expected_logits(style, text)
    for length in range(6, 16):
        made.generate_next_token()
        if length > 11:
            close(made.get_output("logits")[0], expected[length - 1 : length])
    made.set_logits(made.get_logits() * 2)
    close(made.get_output("logits")[0], expected[15:16])
    assert text[:16] + finish(made)[0].tolist() == text


def test_a_batch_gives_the_logits_of_its_prompts():
    prompts = [prompt_of(4, seed) for seed in (0, 1)]
    made = generator(opened(), prompts, max_length=12, batch_size=2)
    close(made.get_output("logits"), [expected_logits("grouped", prompt) for prompt in prompts])


def test_a_padded_batch_gives_its_last_logits(runs_ahead):
    prompts = [prompt_of(2), prompt_of(4)]
    made = generator(opened(), [prompts[0] + [PAD] * 2, prompts[1]], max_length=12, batch_size=2)
    for _ in range(3):
        made.generate_next_token()
    texts = [greedy("grouped", prompt, len(prompt) + 8) for prompt in prompts]
    close(made.get_output("logits")[:, 0], [expected_logits("grouped", text)[-7] for text in texts])
    assert finish(made).tolist() == [text[-5:] for text in texts]


def test_the_end_token_is_reported_but_not_kept(runs_ahead):
    text = greedy("grouped", prompt_of(6), 30)
    place = max(text.index(token, 6) for token in text[6:])
    made = generator(opened(ends=(END, text[place])), prompt_of(6), max_length=60)
    assert finish(made)[0].tolist() == text[6 : place + 1]
    assert made.get_sequence(0).tolist() == text[:place]
    made.append_tokens([9])
    close(made.get_logits()[0, 0], expected_logits("grouped", [*text[:place], 9])[-1])


@pytest.mark.parametrize("style", ["grouped", "masked"])
def test_a_row_of_a_batch_gets_the_text_that_it_would_alone(style, provider):
    # The padding token within a prompt is text.
    prompts = [prompt_of(3), [*prompt_of(5), PAD, *prompt_of(3)], prompt_of(1)]
    batch = [prompts[0] + [PAD] * 6, prompts[1], [PAD] * 8 + prompts[2]]
    made = generator(opened(style, provider), max_length=20, batch_size=3, chunk_size=4)
    for _ in range(2):
        made.rewind_to(0)
        made.append_tokens(batch)
        for row, (prompt, tokens) in enumerate(zip(prompts, finish(made).tolist())):
            assert prompt + tokens == greedy(style, prompt, len(prompt) + 11)
            assert made.get_sequence(row).tolist() == batch[row] + tokens


def test_a_row_that_has_ended_is_padded(runs_ahead):
    first, second = (greedy("grouped", prompt_of(4, seed), 16) for seed in (0, 1))
    place = next(place for place in range(5, 16) if first[place] not in first[4:place] + second[4:])
    made = generator(opened(ends=(first[place],)), [first[:4], second[:4]], max_length=16, batch_size=2)
    expected = [first[: place + 1] + [PAD] * (15 - place), second]
    assert finish(made).tolist() == [row[4:] for row in expected]
    assert [made.get_sequence(row).tolist() for row in range(2)] == expected


def test_the_caches_grow_as_far_as_the_context(monkeypatch, runs_ahead):
    monkeypatch.setattr("ostinato._generation.decoder._MOST_FIRST_CAPACITY", 1)
    (model := opened())._idle.clear()
    made = generator(model, prompt_of(250))
    assert made._search.decoder.caches.capacity == 256
    finish(made)
    text = made.get_sequence(0)
    logits = expected_logits("grouped", text)[249:-1]
    close(logits[np.arange(350), text[250:]], logits.max(1))


def test_nothing_is_built_in_the_middle_of_a_text(provider):
    model = opened("grouped", provider)
    made = generator(model, prompt_of(2), max_length=300)
    made.generate_next_token()
    built = len(binaries := model._programs.step(1).compiled_model.bundle.binaries)
    finish(made)
    assert len(binaries) == built


def test_a_text_does_not_keep_starting_the_collector():
    finish(generator(opened(), prompt_of(2), max_length=600))
    made = generator(opened(), prompt_of(2), max_length=600)
    made.generate_next_token()
    gc.collect()
    before = gc.get_stats()[0]["collections"]
    while not made.is_done():
        made.generate_next_token()
    assert len(made.get_sequence(0)) == 600 and gc.get_stats()[0]["collections"] - before <= 1


def test_a_profile_that_begins_in_the_middle_of_a_text_sees_the_next_step(tmp_path):
    (model := opened())._idle.clear()
    made = generator(model, prompt_of(5), max_length=40)
    for _ in range(4):
        made.generate_next_token()
    profile = profiler.start(str(tmp_path / "steps"))
    made.generate_next_token()
    profiler.finalize(profile)
    assert "matmul" in (tmp_path / "steps.hatchet").read_text()
    finish(made)
    assert made.get_sequence(0).tolist() == greedy("grouped", prompt_of(5), 40)


def test_the_next_generator_takes_over_the_records():
    finish(made := generator(opened(), prompt_of(5), max_length=40))
    captures = (records := made._search.decoder._stepper.records).captures
    del made
    finish(made := generator(opened(), prompt_of(6), max_length=40))
    assert made._search.decoder._stepper.records is records and records.captures == captures


@pytest.mark.parametrize("beams", [1, 2])
def test_webgpu_has_been_given_every_step_that_is_queued(beams, webgpu):
    """Or the device would idle while the caller works, and a dropped generator would leak its buffers."""
    made = generator(opened("grouped", WEBGPU), prompt_of(5), max_length=40, num_beams=beams)
    for _ in range(4):
        made.generate_next_token()
        assert not made._search.decoder.lane.queue._pending


def test_threads_may_share_a_model():
    model, texts = opened("grouped", CPU), {}

    def write(seed):
        texts[seed] = finish(generator(model, prompt_of(4, seed), max_length=30))[0].tolist()

    threads = [threading.Thread(target=write, args=[seed]) for seed in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert texts == {seed: greedy("grouped", prompt_of(4, seed), 30)[4:] for seed in range(4)}


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 2, "random_seed": 3, "temperature": 0.3}])
def test_speculation_leaves_the_text_as_it_is(options, provider):
    model, speculation = opened("grouped", provider), {"ngram_size": 2, "max_draft_tokens": 5}
    plain, speculating = (
        generator(model, prompt_of(8), each, max_length=120, **options) for each in (None, speculation)
    )
    assert finish(speculating).tolist() == finish(plain).tolist()
    stats = speculating.get_speculative_stats()
    assert 0 < stats["draft_tokens_accepted"] < stats["draft_tokens_proposed"]


@pytest.mark.parametrize("style", ["rescaled", "recurrent", "hosted"])
def test_speculation_may_be_asked_of_any_model(style, runs_ahead):
    prompt = [7, 8, 9] * 3
    made = generator(opened(style), prompt, {"ngram_size": 2}, max_length=50)
    for _ in range(20):
        made.generate_next_token()
    made.append_tokens([7])
    finish(made)
    assert made.get_sequence(0).tolist() == greedy(style, [*greedy(style, prompt, 29), 7], 50)


def test_a_draft_has_the_bits_of_single_steps_with_integer_activations(tmp_path):
    """There a last bit can change how an activation is rounded, and so the text."""
    export(case := Case("tiny", True, "fp32", 1, 1, 1, tmp_path))
    (config := og.Config(case.path)).clear_providers()
    model, text = og.Model(config), prompt_of(70)
    together, singly = (generator(model, text[:21], max_length=80) for _ in range(2))
    for start in range(21, 66, 4):
        together.append_tokens(draft := text[start : start + 4])
        expected = [singly.append_tokens([token]) or singly.get_logits()[0, 0] for token in draft]
        np.testing.assert_array_equal(together.get_output("logits")[0], expected)


@pytest.mark.parametrize("style", ["grouped", "recurrent"])
def test_a_text_goes_on_after_an_interrupt(style, monkeypatch):
    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    made, run = generator(opened(style), prompt_of(4), max_length=15), Lane.run
    made.generate_next_token()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Lane, "run", interrupted)
        made.generate_next_token()
    finish(made)
    assert made.get_sequence(0).tolist() == greedy(style, prompt_of(4), 15)
