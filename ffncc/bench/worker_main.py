"""The inside of a `Worker`: it answers pickled requests from the process that started it."""

import gc
import os
import pickle
import textwrap
import time
from collections.abc import Callable
from operator import methodcaller
from pkgutil import resolve_name
from typing import Any

from ffncc.support.errors import AccuracyError, Error

_IDLE_WINDOW_SECONDS = 0.012  # Longer than the scheduler's tick, at which other threads' time is counted.
_LONGEST_SPIN_SECONDS = 1.0
_LONGEST_MESSAGE = 500


def wait_until_idle() -> None:
    """Pause until this process's thread pools stop spinning, so that they take nothing from the next."""
    give_up = time.monotonic() + _LONGEST_SPIN_SECONDS
    while time.monotonic() < give_up:
        used = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - used < _IDLE_WINDOW_SECONDS / 10:
            return


def time_passes(
    run: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Times calls of `run` for `seconds`. The first wakes the threads, so it counts only if alone."""
    times: list[float] = []
    start = now = clock()
    while not times or now - start < seconds:
        run()
        before, now = now, clock()
        times.append(now - before)
    return times[1:] or times


def reason_for(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed; install ffncc with its extra `bench`"
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return textwrap.shorten(kind + str(error), _LONGEST_MESSAGE)


class RequestHandler:
    """The requests that a worker answers, one method for each."""

    runner: Any = None

    def load(self, runner: str, *arguments: object) -> None:
        self.runner = resolve_name(runner)(*arguments)

    def call(self, method: str, *arguments: object) -> object:
        return methodcaller(method, *arguments)(self.runner)

    def evaluate(self, function: Callable[..., object], *arguments: object) -> object:
        return function(*arguments)

    def turn(self, seconds: float) -> list[float]:
        gc.disable()
        try:
            return time_passes(self.runner.run, seconds)
        finally:
            gc.enable()


def serve() -> None:
    handler = RequestHandler()
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Runtimes print, and that must stay out of the replies.
        while requests.peek(1):
            verb, *arguments = pickle.load(requests)
            reply: tuple[str | None, object]  # A failure comes with whether it is one of accuracy.
            try:
                reply = None, methodcaller(verb, *arguments)(handler)
            except Exception as error:
                reply = reason_for(error), isinstance(error, AccuracyError)
            del arguments
            wait_until_idle()
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    serve()
