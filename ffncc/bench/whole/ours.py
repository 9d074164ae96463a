"""The contenders that are a whole model compiled by ffncc."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffncc.bench.stack import Setup
from ffncc.bench.whole.job import RacedModel
from ffncc.bench.whole.padded import TimedCall
from ffncc.ir import Array
from ffncc.support.batch import Batch

_FIRST_TOKEN = (
    "import sys, ffncc; ffncc.load_compiled(sys.argv[1], threads=int(sys.argv[2]))"
    ".generate('Once upon a time', max_new_tokens=1)"
)


class _Compiled:
    def __init__(self, raced: RacedModel, setup: Setup) -> None:
        ffncc, version = setup.import_ffncc()
        self.threads, start = setup.threads, time.perf_counter()
        model = ffncc.load_model(raced.source, revision=raced.revision)
        self.f = ffncc.compile(model, threads=setup.threads, **setup.options)
        self.facts = {"version": version, "start_seconds": time.perf_counter() - start}


class TextProgram(_Compiled):
    """A compiled model that takes each call's texts as they come, through `encode` or `predict`."""

    def warm_up(self, calls: list[TimedCall]) -> tuple[list[Array], dict[str, Any]]:
        if isinstance(calls[0], dict):
            answer, inputs = self.f, [calls[0]["input_ids"].tolist()]
        else:
            answer, inputs = self.f.encode if self.f.interface.task == "embedder" else self.f.predict, calls
        self.run: Callable[[], list[Any]] = lambda: [answer(each) for each in inputs]
        return [y for answers in self.run() for y in answers], self.facts | {"calls": len(calls)}


class GeneratingProgram(_Compiled):
    """A compiled language model. Its methods time one pass each, in seconds for each token."""

    _prompts_read = 0

    def describe(self) -> dict[str, Any]:
        return self.facts

    def time_prompt(self, prompt: list[int]) -> float:
        """Each pass starts with another token, so that no cache is reused."""
        self._prompts_read += 1
        prompt = [(prompt[0] + self._prompts_read) % self.f.interface.vocabulary, *prompt[1:]]
        start = time.perf_counter()
        self.f.generate(prompt, max_new_tokens=1, do_sample=False)
        return (time.perf_counter() - start) / len(prompt)

    def time_generation(self, prompts: Sequence[list[int]], count: int) -> float:
        """Greedy decoding past any end token. The clock starts at the prompts' first new tokens."""
        lengths = {"min_new_tokens": 1 + count, "max_new_tokens": 1 + count}
        tokens = self.f.generate(prompts, stream=True, do_sample=False, **lengths)
        for _ in prompts:
            next(tokens)
        start = time.perf_counter()
        made = sum(1 for _ in tokens)
        return (time.perf_counter() - start) / made

    def time_start(self, path: Path) -> float:
        """From the start of a new process to its exit, after one token from a saved file."""
        if not path.exists():
            self.f.save(path)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-P", "-c", _FIRST_TOKEN, path, str(self.threads)], check=True)
        return time.perf_counter() - start

    def next_word_logits(self, ids: Array, first: int) -> Array:
        """Every logit after each token from the `first`, computed a token at a time through the cache."""
        kernel = self.f.kernel
        caches = [kernel.new_cache() for _ in ids]
        kernel.next_logits(Batch.of(ids[:, :first].tolist()), caches)
        steps = (Batch.of(ids[:, at, None].tolist()) for at in range(first, ids.shape[1]))
        return np.stack([np.array(kernel.next_logits(step, caches)) for step in steps], axis=1)
