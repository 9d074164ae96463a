"""Tunes a whole model: first the block that does most of its work, then the knobs that span its steps."""

import time

import numpy as np

from ffncc.backend import TunableModel
from ffncc.compiler.variants import Shippable
from ffncc.ir.probes import probes
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.interface import Interface
from ffncc.support.machine import default_threads
from ffncc.support.options import Options
from ffncc.tuning import tune

_BLOCK_SHARE = 0.5  # of the seconds
_CHECKED_LENGTHS = (3, 17, 110)  # The last takes more than one of any block of queries.
_SHORT_LENGTH, _TOKENS_PER_THREAD = 17, 128  # With so many tokens, each thread takes whole groups.
_MOST_ANSWERS = 1 << 26  # numbers for the short texts, since a language model gives a vocabulary per token


def tune_model(kernel: TunableModel, interface: Interface, options: Options, label: str) -> str:
    """Searches for `options.tune` seconds, and gives the table of results. A schedule must change no bit."""
    if not kernel.runs_here:
        raise InputError(f"tune: this machine cannot run {options.target} code; tune on one that can")
    deadline = time.monotonic() + options.tune
    batches = _checked_batches(interface, options.threads or default_threads())
    answers, block = [kernel(batch) for batch in batches], kernel.blocks[0]
    assert isinstance(block, Shippable)
    rows = probes(block.build.ports)
    outputs = block(*rows)

    def block_is_right(count: int) -> bool:
        tokens = np.arange(count) % len(rows[0])
        found = block(*(each[tokens] for each in rows))
        return all(
            np.array_equal(y, first[tokens], equal_nan=True) for y, first in zip(found, outputs, strict=True)
        )

    def model_is_right(_: int) -> bool:
        return all(np.array_equal(kernel(batch), y) for batch, y in zip(batches, answers, strict=True))

    layer = tune(
        block, options.tune * _BLOCK_SHARE, block_is_right, tokens=options.tokens, label=f"a layer of {label}"
    )
    kernel.set_schedule(kernel.token_ranges[0], {})
    whole = tune(kernel, deadline - time.monotonic(), model_is_right, label=label)
    return f"one layer:\n{layer}\nthe first layers, on sentences, passages and a document:\n{whole}"


def _checked_batches(interface: Interface, threads: int) -> list[Batch]:
    """Random ids: a batch whose steps the threads share, and one that is long enough to divide among them."""
    rng, short = np.random.default_rng(0), min(_SHORT_LENGTH, interface.max_length)
    tokens = _TOKENS_PER_THREAD * threads
    if interface.answers_tokens:
        tokens = min(tokens, _MOST_ANSWERS // interface.width)
    few = [min(length, interface.max_length) for length in _CHECKED_LENGTHS]
    return [
        Batch.of([rng.integers(interface.vocabulary, size=length).tolist() for length in lengths])
        for lengths in (few, few + [short] * (tokens // short))
    ]
