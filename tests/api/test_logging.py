import logging

import pytest

import ostinato
from tests.support import mlp, rows, session


def options(severity, **entries):
    made = ostinato.SessionOptions(log_severity_level=severity, logid="mine")
    for key, value in entries.items():
        made.add_session_config_entry(f"ostinato.{key}", value)
    return made


def test_the_log_tells_what_a_session_does(tmp_path, caplog):
    (path := tmp_path / "model.onnx").write_bytes(mlp())
    opened = session(path, sess_options=options(1, max_records="1"))
    for count in (9, 3):
        opened.run(None, rows(count))
    for words in ("mine: compiling the model", "because the cache does not", "kernels, because", "captured", "evicted"):
        assert words in caplog.text
    caplog.clear()
    opened.run(None, rows(3))
    assert not caplog.records
    session(path, sess_options=options(1)).run(None, rows(3))
    assert "cache hit" in caplog.text and "compil" not in caplog.text


def test_the_sessions_severity_comes_before_the_default_and_the_loggers_level(caplog, monkeypatch):
    def logs(severity):
        caplog.clear()
        session(mlp(), sess_options=options(severity))
        return bool(caplog.records)

    monkeypatch.setattr("ostinato._log.default_severity", -1)
    assert not logs(-1)
    with caplog.at_level(logging.INFO, "ostinato"):
        assert logs(-1) and not logs(2)
    ostinato.set_default_logger_severity(1)
    assert logs(-1) and not logs(3)
    with pytest.raises(ostinato.InvalidArgument, match="log_severity_level"):
        logs(5)


def test_a_cache_that_cannot_be_written_gets_one_warning(tmp_path, monkeypatch, caplog):
    (path := tmp_path / "model.onnx").write_bytes(mlp())
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(path / "cache"))
    for _ in range(2):
        session(path).run(None, rows(2))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "OSTINATO_CACHE_DIR" in record.message


def test_a_misspelt_entry_gets_the_nearest_name():
    with pytest.warns(UserWarning, match="Did you mean 'ostinato.trust_engines'"):
        options(-1, trust_engine="1")


def test_a_runs_severity_comes_before_its_sessions(caplog):
    def run(opened, count, severity):
        caplog.clear()
        opened.run(None, rows(count), ostinato.RunOptions(log_severity_level=severity, logid="request"))
        return caplog.text

    quiet, talkative = (session(mlp(), sess_options=options(severity)) for severity in (3, 1))
    assert "mine: request: captured" in run(quiet, 9, 1) and not run(quiet, 3, -1)
    assert not run(talkative, 9, 2) and "mine: request: captured" in run(talkative, 3, -1)
    with pytest.raises(ostinato.InvalidArgument, match="log_severity_level"):
        run(quiet, 3, 5)


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "severity", "is_shown"),
    [(True, 0, -1, True), (False, 0, -1, False), (True, 1000, -1, False), (True, 0, 3, False)],
)
def test_a_long_compile_shows_on_a_terminal(capsys, monkeypatch, is_terminal, quiet_seconds, severity, is_shown):
    monkeypatch.setattr("ostinato._runtime.compiled.progress._QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    session(mlp(), sess_options=options(severity)).run(None, rows(3))
    written = capsys.readouterr().err
    assert ("Compiling for cpu" in written and "Building kernels" in written and "100%" in written) == is_shown
    assert written.endswith(" \r") if is_shown else not written
