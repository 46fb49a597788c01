"""Sessions that share a cache."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from ostinato._storage.cache import Cache, key_of
from tests.support import assert_close, build, mlp, normal, session


def test_sessions_that_open_at_once_compile_once(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(mlp())
    with ThreadPoolExecutor(3) as pool:
        assert sum(opened.stats()["compiles"] for opened in pool.map(session, [path] * 3)) == 1


def test_a_plan_that_another_session_has_added_is_not_compiled_again(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(build("g (float[A] a, float[B] b) => (float[C] y) { y = Add(a, b) }"))
    first, second, feed = session(path), session(path), {"a": normal(5), "b": normal(1)}
    for opened in (first, second):
        assert_close(opened.run(None, feed), [feed["a"] + feed["b"]])
    assert (first.stats()["compiles"], second.stats()["compiles"]) == (2, 0)


def test_a_lock_is_waited_for_until_its_holder_is_killed():
    program = """
import sys
from ostinato._storage.cache import Cache, key_of
with Cache.of_user().lock(key_of()):
    print(flush=True)
    sys.stdin.read()
"""
    acquired = threading.Event()

    def acquire():
        with Cache.of_user().lock(key_of()):
            acquired.set()

    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        (waiter := threading.Thread(target=acquire, daemon=True)).start()
        assert not acquired.wait(0.2)
        holder.kill()
    waiter.join(30)
    assert acquired.is_set() and not list(Cache.of_user().folder.iterdir())
