"""Contenders in processes of their own."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ffncc.bench import worker_main
from ffncc.bench.race import Contender, WarmContender
from ffncc.bench.results import Verdict
from ffncc.bench.stack import Setup
from ffncc.support.errors import AccuracyError, Error


class Worker(ExitStack):
    """A fresh Python process, which ends with the `with` block. Requests and results go by pickle."""

    def __init__(self, threads: int, environment: Mapping[str, str] = {}, fresh_cache: bool = False) -> None:
        super().__init__()
        variables = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "MKL", "OPENBLAS")}
        if fresh_cache:
            variables["FFNCC_CACHE_DIR"] = self.enter_context(tempfile.TemporaryDirectory())
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker_main.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables, **environment},
        )
        self.callback(self._end)

    def call(self, method: str, *arguments: object) -> Any:
        """The result of a method of the runner that it holds."""
        return self._ask("call", method, *arguments)

    def evaluate(self, function: Callable[..., object], *arguments: object) -> Any:
        return self._ask("evaluate", function, *arguments)

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Error(f"its process ended with status {status}. {last_words}".strip()) from None
        if failure:
            raise (AccuracyError if result else Error)(failure)
        return result

    def kill(self) -> None:
        """Ends the process, from another thread. A request that is under way then fails."""
        self._process.kill()

    def _end(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


class ContenderWorker(Worker):
    """A worker that holds one contender's runner.

    A runner is made from its work and a `Setup`. Its `warm_up` gives an output to judge, and facts for the
    results. Its `run` makes one pass, of as many calls as the fact `calls` says, or else of one.
    """

    def __init__(self, contender: Contender, threads: int) -> None:
        self.contender, self.threads = contender, contender.threads or threads
        super().__init__(self.threads, contender.environment, contender.fresh_cache)

    def load(self, work: object, **more: Any) -> None:
        held = self.contender
        setup = Setup(self.threads, form=held.form, options=held.options, checkout=held.checkout)
        self._ask("load", held.runner, work, dataclasses.replace(setup, **more))

    def enter(self, turn_seconds: float, judge: Callable[[Any], Verdict], *inputs: object) -> WarmContender:
        output, facts = self.call("warm_up", *inputs)

        def turn() -> list[float]:
            return [seconds / facts.get("calls", 1) for seconds in self._ask("turn", turn_seconds)]

        return WarmContender(turn, lambda: judge(output), facts)
