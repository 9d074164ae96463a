"""Tunes a whole model: first the block that does most of its work, then the knobs that span its steps."""

import time

import numpy as np

from ffncc.backend import TunableModel
from ffncc.compiler.variants import Shippable
from ffncc.ir.probes import probes
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.interface import Interface
from ffncc.support.options import Options
from ffncc.tuning import tune

_BLOCK_SHARE = 0.5  # of the seconds
_CHECKED_LENGTHS = (3, 17, 110)  # The last takes more than one of any block of queries.


def tune_model(kernel: TunableModel, interface: Interface, options: Options, label: str) -> str:
    """Searches for `options.tune` seconds, and gives the table of results. A schedule must change no bit."""
    if not kernel.runs_here:
        raise InputError(f"tune: this machine cannot run {options.target} code; tune on one that can")
    deadline, rng = time.monotonic() + options.tune, np.random.default_rng(0)
    lengths = (min(length, interface.max_length) for length in _CHECKED_LENGTHS)
    batch = Batch.of([rng.integers(interface.vocabulary, size=length).tolist() for length in lengths])
    answers, block = kernel(batch), kernel.blocks[0]
    assert isinstance(block, Shippable)
    rows = probes(block.build.ports)
    outputs = block(*rows)

    def block_is_right(count: int) -> bool:
        tokens = np.arange(count) % len(rows[0])
        found = block(*(each[tokens] for each in rows))
        return all(
            np.array_equal(y, first[tokens], equal_nan=True) for y, first in zip(found, outputs, strict=True)
        )

    layer = tune(
        block, options.tune * _BLOCK_SHARE, block_is_right, tokens=options.tokens, label=f"a layer of {label}"
    )
    kernel.set_schedule(kernel.token_ranges[0], {})
    whole = tune(
        kernel, deadline - time.monotonic(), lambda _: np.array_equal(kernel(batch), answers), label=label
    )
    return f"one layer:\n{layer}\nthe first layers, on sentences, passages and a document:\n{whole}"
