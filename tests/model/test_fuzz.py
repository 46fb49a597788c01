from collections import Counter

from ostinato import OstinatoError
from ostinato._model.reader import parse_model
from tests.model.fuzzing import mutated, varied_model


def outcome(data):
    try:
        parse_model(memoryview(data), "the model", lambda location: memoryview(bytes(12)))
    except OstinatoError as error:
        return type(error).__name__
    return "read"


def test_a_damaged_model_is_read_or_refused():
    model = varied_model()
    outcomes = Counter(outcome(mutated(model, seed)) for seed in range(3000))
    assert outcome(model) == "read"
    assert outcomes.keys() == {"read", "InvalidProtobuf", "InvalidGraph", "NotImplemented"}
