"""A whole model's own knobs, beside those of its blocks, and the calls that they are timed on.

No knob changes a bit of any answer.
"""

from collections.abc import Sequence

import numpy as np

from ffncc.runtime.targets import Target
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc_backends.tvm.cpu.attention_layout import QUERY_BLOCK

TIMED_TOKENS = 3072
_NEVER = 1 << 30


def default_schedule(target: Target) -> dict[str, int]:
    return {
        "group_tokens": 512,
        "solo_tokens": 96,
        "query_rows": QUERY_BLOCK,
        "attention_vectors": target.tile_vectors,
    }


def choices(target: Target, threads: int) -> dict[str, Sequence[int]]:
    return {
        "group_tokens": (128, 256, 512, 1024, 2048),
        "solo_tokens": (96, 384, _NEVER) if threads > 1 else (96,),
        "query_rows": (QUERY_BLOCK, 2 * QUERY_BLOCK, 4 * QUERY_BLOCK),
        "attention_vectors": range(2, target.tile_vectors + 2) if target.features else (target.tile_vectors,),
    }


def timed_batches(interface: Interface, tokens: int) -> list[Batch]:
    """Three calls of random ids with about so many tokens in all: sentences, passages and a document."""
    rng = np.random.default_rng(0)
    lengths = (
        rng.integers(8, 24, max(1, tokens // 6 // 16)),
        rng.integers(30, 300, max(1, 4 * tokens // 6 // 165)),
        np.array([max(1, tokens // 6)]),
    )
    return [
        Batch.of(
            [
                rng.integers(interface.vocabulary, size=n).tolist()
                for n in np.minimum(each, interface.max_length)
            ]
        )
        for each in lengths
    ]
