"""Rounds weights a column at a time, and pushes each column's error into the columns still to come.

This is GPTQ's rule (Frantar et al. 2022, arXiv:2210.17323). It moves the error to directions in which
tokens like the sample's are small.
"""

import numpy as np

from ffncc.ir import Array, Format
from ffncc.ir.numbers import Int8, Integer
from ffncc.ir.weights import Encoder

# A sample has fewer tokens than channels, so every direction counts as if it had this share of the mean
# energy too. That also keeps the error small for a token that is unlike the sample.
_DAMPING = 1.0
_BLOCK = 64  # columns whose errors are passed on to the rest in one product
_MOST_COLUMNS = 2048  # Wider matrices go in independent parts, since the work grows with the cube.
_MOST_LANE_NORM = 181  # with which a 16-bit sum cannot overflow; see `Int8`


def compensated(format: Format, tokens: Array, shares: Array | None = None) -> Encoder:
    """A function that encodes rows of weights, so as to keep their products with `tokens`.

    `shares` say how much each token counts. Without them, all count the same.
    """
    number = format.number
    assert isinstance(number, Integer)
    # A token's size does not count, or the first token of a text would decide everything.
    tokens = tokens / np.maximum(np.linalg.norm(tokens, axis=-1, keepdims=True), np.finfo(np.float32).tiny)
    tokens = tokens if shares is None else tokens * np.sqrt(shares[:, None], dtype=np.float32)
    parts = np.array_split(np.arange(tokens.shape[-1]), -(-tokens.shape[-1] // _MOST_COLUMNS))
    spreads = [_spread(tokens[:, part]) for part in parts]

    def encode(rows: Array) -> tuple[Array, Array]:
        steps = format.steps(rows, weights=True)
        columns = np.ascontiguousarray((rows / steps).T)
        for part, spread in zip(parts, spreads, strict=True):
            _round(columns[part[0] : part[-1] + 1], spread, -number.offset, number.largest)
        integers = columns.T.astype(number.dtype, order="C")
        if isinstance(number, Int8):  # Its steps leave room only for rounding to the nearest integer.
            grown = number.weight_steps(columns.T)[:, 0] * number.LANE_NORM > _MOST_LANE_NORM
            if grown.any():
                integers[grown] = format.encode(rows[grown], weights=True)[0]
        return integers, steps

    return encode


def _spread(tokens: Array) -> Array:
    """Returns a matrix whose entry (k, j), for j < k, is the share of column j's error that k takes back."""
    energy = tokens.T @ tokens
    energy[np.diag_indices_from(energy)] += _DAMPING * np.trace(energy) / len(energy) + 1e-20
    # energy = U D Uᵀ with U upper triangular: Cholesky's factor of the matrix read backwards.
    upper = np.linalg.cholesky(energy[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)


def _round(columns: Array, spread: Array, least: int, most: int) -> None:
    """Rounds `columns` in place. It has a row for each column of weights."""
    errors = np.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = columns[block] + spread[block, :start] @ errors[:start]
        for column, target in enumerate(wanted, start):
            rounded = np.rint(target + spread[column, start:column] @ errors[start:column]).clip(least, most)
            errors[column], columns[column] = columns[column] - rounded, rounded
