"""Opening a model, and the errors of the interface."""

import json

import pytest

import ostinato
import ostinato.genai as og
from tests.generation.models import CONTEXT, PAD, VOCABULARY, finish, generator, opened, write


def on_cpu(path, overlay="{}"):
    config = og.Config(path)
    config.clear_providers()
    config.overlay(overlay)
    return og.Model(config)


def test_a_second_start_compiles_nothing(tmp_path):
    models = (on_cpu(write(tmp_path / name)) for name in ("first", "second"))
    (first, text), (second, again) = ((m, finish(generator(m, [7], max_length=9)).tolist()) for m in models)
    compiles = [[each.stats()["compiles"] for each in model._programs._runtimes.values()] for model in (first, second)]
    assert (compiles, text, second.device_type) == ([[1, 1], [0, 0]], again, "CPU")


def test_a_file_may_be_named_below_optimums_settings(tmp_path):
    (write(tmp_path, "masked") / "onnx").mkdir()
    (tmp_path / "model.onnx").rename(tmp_path / "onnx/small.onnx")
    (tmp_path / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 0.5, "eos_token_id": [2, 3.0]}'
    )
    model = on_cpu(tmp_path / "onnx/small.onnx", '{"search": {"top_k": 7}}')
    options = og.GeneratorParams(model).get_search_options()
    assert [options[name] for name in ("do_sample", "temperature", "top_k", "max_length")] == [True, 0.5, 7, CONTEXT]
    assert og.Tokenizer(model).eos_token_ids.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision": {"filename": "v.onnx"}}, "has no images"),
        ({"decoder": {"inputs": {"block_table": "b"}}}, "has no paged attention"),
        ({"context_length": "long"}, "model.context_length of .* is 'long', but must be int"),
        ({"vocab_size": 0}, "model.vocab_size in .* is 0"),
        ({"vocab_size": VOCABULARY + 1}, "See that vocab_size"),
        ({"eos_token_id": ["2"]}, "eos_token_id"),
        ({"decoder": {"filename": "absent.onnx"}}, r"absent\.onnx"),
        ({"decoder": {"filename": "../model.onnx"}}, "lies outside its folder"),
        ({"decoder": {"filename": "/model.onnx"}}, "lies outside its folder"),
        ({"decoder": {"filename": "tokenizer.json"}}, r"cannot load .*tokenizer\.json"),
        ({"decoder": {"session_options": {"intra_op_num_threads": 10**6}}}, "must be from 0 to 1024"),
        ({"context_length": 2**29}, "must be from 1 to 16777216"),
        ({"pad_token_id": 2**40}, "pad_token_id"),
        ({"decoder": {"outputs": {"logits": "scores"}}}, "is not a decoder with a cache"),
        ({"decoder": {"inputs": {"attention_mask": "mask"}}}, "takes the input 'attention_mask'"),
        ({"decoder": {"head_size": 0}}, "the cache 'past_key_values.0.key' has the shape"),
    ],
)
def test_a_bad_setting_is_named(changes, message, tmp_path):
    with pytest.raises(RuntimeError, match=message) as raised:
        generator(on_cpu(write(tmp_path), json.dumps({"model": changes})), [7])
    assert isinstance(raised.value, ostinato.OstinatoError)


def test_a_folder_cannot_give_an_address(tmp_path):
    session = {"provider_options": [{"cuda": {"user_compute_stream": "64"}}]}
    with pytest.raises(RuntimeError, match="an address cannot come from a file"):
        og.Model(write(tmp_path, decoder={"filename": "model.onnx", "session_options": session}))


def test_a_folder_without_a_model_is_refused(tmp_path):
    for path, message in ((tmp_path / "absent", "there is no folder"), (tmp_path, "has neither genai_config.json")):
        with pytest.raises(ostinato.NoSuchFile, match=message):
            og.Model(path)
    (tmp_path / "genai_config.json").write_text("[1")
    with pytest.raises(RuntimeError, match=r"genai_config\.json is not JSON"):
        og.Model(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maxlength": 5}, "no option 'maxlength'"),
        ({"max_length": 2.5}, "takes a whole number"),
        ({"do_sample": 1}, "takes True or False"),
        ({"temperature": float("nan")}, "takes a finite number"),
        ({"max_length": CONTEXT + 1}, f"context holds {CONTEXT}"),
        ({"temperature": 10**400}, "takes a finite number"),
        ({"batch_size": 10**9}, "must be from 1 to 4096"),
        ({"top_p": 1.5}, "top_p is 1.5, but must be from 0 to 1"),
        ({"repetition_penalty": 0}, "must be above 0"),
        ({"num_beams": 2, "do_sample": True}, "cannot sample"),
        ({"num_beams": 40}, "too many"),
        ({"num_return_sequences": 2}, "num_return_sequences is 2"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        generator(opened(), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.append_tokens([]), "at least one token"),
        (lambda g: g.append_tokens([[7], [8]]), "batch_size is 1"),
        (lambda g: g.append_tokens([[7], [8, 9]]), "differ in length"),
        (lambda g: g.append_tokens("text"), "tokens are integers"),
        (lambda g: g.append_tokens([VOCABULARY]), f"no token {VOCABULARY}"),
        (lambda g: g.append_tokens([7] * 9), "would have 11 tokens, but max_length is 10"),
        (lambda g: g.rewind_to(3), "the text has 2"),
        (lambda g: g.get_sequence(1), "no sequence 1"),
        (lambda g: g.set_logits([1, 2]), r"must be \[1, 1, 50\]"),
        (lambda g: g.get_output("hidden"), "'hidden' is neither"),
        (lambda g: g.set_active_adapter(None, "a"), "set_active_adapter is not supported: .* no adapters"),
        (lambda _: og.Images.open("a.png"), "Images is not supported: .* no images"),
        (lambda _: og.Adapters(None), "Adapters is not supported"),
    ],
)
def test_a_bad_call_loses_nothing(call, message):
    made = generator(opened(), [7, 8], max_length=10)
    with pytest.raises(RuntimeError, match=message):
        call(made)
    assert finish(made).tolist() == finish(generator(opened(), [7, 8], max_length=10)).tolist()


def test_a_text_past_the_context_says_so():
    made = generator(opened())
    with pytest.raises(RuntimeError, match="no text yet"):
        made.generate_next_token()
    with pytest.raises(RuntimeError, match=f"{CONTEXT + 1} tokens, but the model's context holds {CONTEXT}"):
        made.append_tokens([7] * (CONTEXT + 1))
    made.append_tokens([7] * CONTEXT)
    with pytest.raises(RuntimeError, match=f"no room for another token, since the model's context holds {CONTEXT}"):
        made.generate_next_token()


def test_padding_never_reaches_a_recurrent_state():
    made = generator(opened("recurrent"), batch_size=2, max_length=5)
    with pytest.raises(ostinato.NotImplemented, match="unequal prompts cannot give text from a model with a recurrent"):
        made.append_tokens([[7, PAD], [7, 8]])
    made.append_tokens([[7, 9], [7, 8]])
    assert finish(made)[1].tolist() == finish(generator(opened("recurrent"), [7, 8], max_length=5))[0].tolist()


def test_a_generator_can_be_stopped():
    made = generator(opened(), [7], max_length=5)
    made.set_runtime_option("terminate_session", "1")
    with pytest.raises(RuntimeError, match="Terminated"):
        made.generate_next_token()
    made.set_runtime_option("terminate_session", "0")
    assert finish(made).size == 4
