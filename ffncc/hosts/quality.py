"""Measures how far a model's results are from those of its float32 maths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.compiler.check import token_errors
from ffncc.ir import Array

NARROW = 16  # A row of fewer numbers, such as a classifier's, may all be near zero by chance.
_LEAST_SIZE = 0.1  # of such a row, as a share of the sample's typical one
_TOKENS_AT_ONCE = 64  # bounds the memory for a vocabulary in float64


@dataclass(frozen=True)
class Results:
    """The outputs of a model for a sample, without padding. Each array's last axis is one answer's row.

    The tolerance holds on `states`, which `name` describes, on the `later` outputs that are made from them,
    and on a language model's `logits`. `embeddings` are only reported. `labels` must match exactly.
    """

    name: str
    states: Sequence[Array]
    logits: Sequence[Array] = ()
    embeddings: Sequence[Array] = ()
    later: Sequence[Array] = ()
    labels: Sequence[Array] = ()

    @property
    def has_numbers(self) -> bool:
        """Whether there is anything to judge."""
        return bool(self.labels) or any(np.isfinite(state).any() for state in self.states)


@dataclass(frozen=True)
class Quality:
    """The measured accuracy of a whole model. A field is None where it does not apply.

    `error` is that of the worst token or example in `measured`, which has so many real `tokens`.
    `kl` is the mean divergence of the next token's distribution, in nats, and `top1` the share of tokens
    whose likeliest successor is the same. `plain_error` is the `error` of a 16-bit model by itself.
    """

    error: float | None = None
    tokens: int = 0
    measured: str | None = None
    least_cosine: float | None = None
    kl: float | None = None
    top1: float | None = None
    plain_error: float | None = None

    def describe(self) -> str:
        text = f"error {self.error:.2e} on the worst of {self.tokens} tokens of {self.measured}"
        if self.plain_error is not None:
            text += f", against float32 maths; the 16-bit model's own is {self.plain_error:.2e}"
        if self.least_cosine is not None:
            text += f"; least cosine {self.least_cosine:.6f}"
        if self.kl is not None:
            text += f"; KL {self.kl:.2g}, top-1 agreement {self.top1:.1%}"
        return text


def errors(found: Results, expected: Results) -> Array:
    """Gives the error of each row, and then of each token's logits less their mean, which softmax ignores."""
    if not _alike(found, expected):
        return np.full(1, np.inf)
    centred = ([rows - rows.mean(-1, keepdims=True) for rows in pair] for pair in _pieces(found, expected))
    return np.concatenate([_row_errors(found, expected), *(token_errors(*pair) for pair in centred)])


def judge(found: Results, expected: Results) -> Quality:
    """Gives the figures for the report."""
    tokens = sum(len(_rows(state)) for state in expected.states) or sum(map(len, expected.labels))
    if not _alike(found, expected):
        return Quality(np.inf, tokens, expected.name)
    cosines = list(map(_cosines, found.embeddings, expected.embeddings))
    divergences, agreements = [], []
    for ours, theirs in _pieces(found, expected):
        ours, theirs = _log_softmax(ours), _log_softmax(theirs)
        divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1))
        agreements.append(ours.argmax(-1) == theirs.argmax(-1))
    return Quality(
        float(_row_errors(found, expected).max()),
        tokens,
        expected.name,
        float(np.concatenate(cosines).min()) if cosines else None,
        max(0.0, float(np.concatenate(divergences).mean())) if divergences else None,
        float(np.concatenate(agreements).mean()) if agreements else None,
    )


def _alike(found: Results, expected: Results) -> bool:
    ours, theirs = (
        [a.shape for a in (*r.states, *r.logits, *r.embeddings, *r.later, *r.labels)]
        for r in (found, expected)
    )
    return ours == theirs


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _comparable(found: Array, expected: Array) -> tuple[Array, Array]:
    """Gives both as rows in float64, with zeros where neither is finite, as under a mask."""
    a, b = _rows(found).astype(np.float64), _rows(expected).astype(np.float64)
    masked = ~(np.isfinite(a) | np.isfinite(b))
    a[masked] = b[masked] = 0
    return a, b


def _row_errors(found: Results, expected: Results) -> Array:
    pairs = zip((*found.states, *found.later), (*expected.states, *expected.later), strict=True)
    wrong = (ours != theirs for ours, theirs in zip(found.labels, expected.labels, strict=True))
    return np.concatenate([*(_relative_errors(*_comparable(*pair)) for pair in pairs), *wrong], dtype=float)


def _relative_errors(found: Array, expected: Array) -> Array:
    """Judges each row against its own size, unless that may be near zero by chance.

    A lone logit is judged against the root mean square of the sample's. A few logits are judged against
    their own size, down to `_LEAST_SIZE` of that.
    """
    errors, width = token_errors(found, expected), expected.shape[-1]
    finite = np.isfinite(found).all(-1) & np.isfinite(expected).all(-1)
    if width < NARROW and (sizes := np.linalg.norm(expected[finite], axis=-1)).any():
        typical = np.sqrt(np.mean(sizes**2))
        distances = np.linalg.norm(found[finite] - expected[finite], axis=-1)
        errors[finite] = distances / (typical if width == 1 else np.maximum(sizes, _LEAST_SIZE * typical))
    return errors


def _pieces(found: Results, expected: Results) -> Iterator[list[Array]]:
    """Yields both logits, a few tokens at a time, without the words that the model bars with an infinity."""
    for ours, theirs in zip(map(_rows, found.logits), map(_rows, expected.logits), strict=True):
        words = np.isfinite(theirs).all(axis=0)
        for start in range(0, len(ours) if words.any() else 0, _TOKENS_AT_ONCE):
            piece = slice(start, start + _TOKENS_AT_ONCE)
            yield [(a[piece] if words.all() else a[piece, words]).astype(np.float64) for a in (ours, theirs)]


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _cosines(found: Array, expected: Array) -> Array:
    a, b = _comparable(found, expected)
    sizes = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.asarray(np.divide((a * b).sum(-1), sizes, out=(a == b).all(-1) * 1.0, where=sizes > 0))
