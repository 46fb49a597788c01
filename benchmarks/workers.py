"""Objects that live in processes of their own, so that compiles overlap and a crash takes nothing else with it."""

import multiprocessing
import os
import traceback

from benchmarks.runtimes import Missing


class Failure(Exception):
    """A worker raised, died or ran out of time."""


def serve(connection, environment):
    os.environ.update(environment)
    held = None
    while request := connection.recv():
        function, arguments, keep = request
        try:
            if keep:
                held, result = function(*arguments), None
            else:
                result = function(held, *arguments)
        except Missing as error:
            result = error
        except Exception:
            result = Failure(traceback.format_exc(limit=-8))
        connection.send(result)


class Worker:
    """Holds what `make(*arguments)` returns. Each request may take `timeout` seconds."""

    def __init__(self, make, *arguments, timeout, environment):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.timeout = timeout
        self.process = context.Process(target=serve, args=(theirs, environment))
        self.process.start()
        theirs.close()
        self.request(make, arguments, keep=True)

    def call(self, function, *arguments):
        """Gives `function(held, *arguments)`. After a failure the worker is gone."""
        return self.request(function, arguments, keep=False)

    def request(self, function, arguments, keep):
        try:
            self.connection.send((function, arguments, keep))
            in_time = self.connection.poll(self.timeout)
            result = self.connection.recv() if in_time else Failure(f"no answer within {self.timeout:g} s")
        except (EOFError, OSError):
            self.process.join(1)
            result = Failure(f"its process ended with status {self.process.exitcode}")
        if isinstance(result, Exception):
            self.close()
            raise result
        return result

    def close(self):
        self.process.kill()
        self.process.join()
