"""The Hadamard transform, which spreads an outlier channel evenly over its neighbours."""

import functools

import numpy as np

from ffncc.support.arrays import Array
from ffncc.support.integers import round_up

LEAST_SIZE, MOST_SIZE = 64, 512


def size_for(width: int) -> int:
    """The largest size that needs no more padding than the least one."""
    padded = round_up(width, LEAST_SIZE)
    return min(MOST_SIZE, padded & -padded)


@functools.cache
def hadamard(size: int) -> Array:
    """Sylvester's matrix of ±1. It is symmetric, and its square is `size` times the identity."""
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(np.float32)


def rotate(rows: Array, size: int) -> Array:
    """Pad each row with zeros to whole runs of `size` channels, and multiply each run by `hadamard`."""
    width = round_up(rows.shape[-1], size)
    if width > rows.shape[-1]:
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, width - rows.shape[-1])])
    inner = (rows.reshape(-1, LEAST_SIZE) @ hadamard(LEAST_SIZE)).reshape(-1, size // LEAST_SIZE, LEAST_SIZE)
    whole = hadamard(size // LEAST_SIZE) @ inner if size > LEAST_SIZE else inner
    return np.asarray(whole).reshape(*rows.shape[:-1], width)
