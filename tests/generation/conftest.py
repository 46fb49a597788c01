import pytest

from ostinato._generation import config, decoder
from tests.generation.models import SHORT


@pytest.fixture(autouse=True)
def short_rope(monkeypatch):
    monkeypatch.setitem(config._SHORT_ROPE, "rescaled", SHORT)


@pytest.fixture(params=[False, True], ids=["in step", "ahead"])
def runs_ahead(request, monkeypatch):
    """Has the CPU queue steps ahead as a GPU does, so that the logic is tested without one."""
    original = decoder.Decoder.configure

    def configure(self, *arguments):
        self.runs_ahead = request.param and self._layout.can_rewind
        original(self, *arguments)

    monkeypatch.setattr(decoder.Decoder, "configure", configure)
    monkeypatch.setattr("ostinato._generation.single._BURST_SECONDS", 10)
