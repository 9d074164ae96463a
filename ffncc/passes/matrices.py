"""Measures how a matrix amplifies noise, and how much its rounding adds, reading a slab at a time."""

import functools
from collections.abc import Sequence

import numpy as np

from ffncc.ir import Array, Weight
from ffncc.passes.quantize import Rounding

_POWER_STEPS = 5  # enough to find a direction that stands out


def sums_of_squares(matrix: Weight, weights: Array | None) -> Array:
    """Sums the squares of each row or, with `weights` for the rows, of each column; for each expert."""
    totals = np.zeros((*matrix.shape[:-2], matrix.shape[-2 if weights is None else -1]))
    for slab in matrix.slabs():
        assert isinstance(slab, tuple)
        squares = np.square(matrix.dense(np.float64, slab))
        if weights is None:
            totals[slab] = squares.sum(axis=-1)
        else:
            totals[slab[:-1]] += weights[slab[-1]] @ squares
    return totals


def most_gain(matrices: Sequence[Weight], weights: Array) -> Array:
    """Estimates the largest squared singular value of a chain of `matrices`, with weighted outputs."""
    direction = np.random.default_rng(0).standard_normal((*matrices[0].shape[:-2], matrices[0].shape[-1]))
    for _ in range(_POWER_STEPS):
        direction /= np.linalg.norm(direction, axis=-1, keepdims=True) + 1e-300
        direction = weights * functools.reduce(_forward, matrices, direction)
        direction = functools.reduce(_backward, matrices[::-1], direction)
    return np.asarray(np.linalg.norm(direction, axis=-1, keepdims=True))


def _forward(vector: Array, matrix: Weight) -> Array:
    result = np.zeros(matrix.shape[:-1])
    for slab in matrix.slabs():
        assert isinstance(slab, tuple)
        result[slab] = matrix.dense(np.float64, slab) @ vector[slab[:-1]]
    return result


def _backward(vector: Array, matrix: Weight) -> Array:
    result = np.zeros((*matrix.shape[:-2], matrix.shape[-1]))
    for slab in matrix.slabs():
        assert isinstance(slab, tuple)
        result[slab[:-1]] += vector[slab] @ matrix.dense(np.float64, slab)
    return result


def rounding_errors(exact: Weight, rounded: Weight, rounding: Rounding) -> Array:
    """Returns the mean squared rounding error of each row."""
    errors = np.zeros(exact.shape[:-1])
    for slab in exact.slabs():
        difference = rounding.rotated_weights(exact.dense(np.float32, slab)) - rounded.dense(np.float32, slab)
        errors[slab] = np.square(difference, dtype=np.float64).mean(axis=-1)
    return errors
