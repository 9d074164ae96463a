"""Measures how far a model's results are from those of its float32 maths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ffncc.compiler.check import token_errors
from ffncc.ir import Array
from ffncc.support.limits import AnswerLimit

NARROW = 16  # A row of fewer numbers, such as a classifier's, may all be near zero by chance.
_LEAST_SIZE = 0.1  # of such a row, as a share of the sample's typical one
_LOGITS_AT_ONCE = 1 << 18  # so that the passes over them stay in cache
_MOST_EXPONENT = 80  # that float32 can take


@dataclass(frozen=True)
class Results:
    """The outputs of a model for some inputs, without padding. Each array's last axis is one answer's row.

    `tolerance` holds on `states`, which `name` describes, on the `later` outputs that are made from them, and
    on a language model's `logits`. So does `max_kl` on those, `min_cosine` on `embeddings`, and
    `max_logit_error` on a classifier's `scores`. `labels` must match exactly.
    `suited_limit` names the limit for this kind of model, if a host can tell.
    """

    name: str
    states: Sequence[Array] = ()
    logits: Sequence[Array] = ()
    embeddings: Sequence[Array] = ()
    later: Sequence[Array] = ()
    labels: Sequence[Array] = ()
    scores: Sequence[Array] = ()
    suited_limit: str | None = None

    @property
    def arrays(self) -> list[Array]:
        return [*self.states, *self.logits, *self.embeddings, *self.later, *self.labels, *self.scores]

    @property
    def has_numbers(self) -> bool:
        """Whether there is anything to judge."""
        return bool(self.labels) or any(np.isfinite(array).any() for array in self.arrays)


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


class Comparison:
    """Every measure of how some results differ from the expected ones, row by row.

    It takes them piece by piece, as pairs of found and expected, and keeps no wide row.
    """

    def __init__(self, pairs: Iterable[tuple[Results, Results]] = ()) -> None:
        self.name, self.tokens = "", 0
        self._values: dict[str, list[Array]] = {}
        self._narrow: dict[tuple[int, int], list[Array]] = {}  # found and expected, by output and width
        for found, expected in pairs:
            self._add(found, expected)

    def __add__(self, other: "Comparison") -> "Comparison":
        both = Comparison()
        both.name, both.tokens = self.name or other.name, self.tokens + other.tokens
        for each in self, other:
            for name, values in each._values.items():
                both._keep(name, *values)
            for key, rows in each._narrow.items():
                both._narrow.setdefault(key, []).extend(rows)
        return both

    def values(self, name: str) -> Array:
        """Each row's value in the measure of the limit with that name. `top1` says if a token's agrees."""
        if name == "tolerance":
            return np.concatenate([self._row_errors, self.values("centred")])
        return np.concatenate(self._values.get(name) or [np.zeros(0)])

    def summary(self, limit: AnswerLimit) -> float:
        return limit.summary(self.values(limit.name))

    def quality(self) -> Quality:
        """The figures for a host's report."""
        cosines, divergences, agreements = map(self.values, ("min_cosine", "max_kl", "top1"))
        return Quality(
            float(self._row_errors.max(initial=0)),
            self.tokens,
            self.name,
            float(cosines.min()) if len(cosines) else None,
            float(divergences.mean()) if len(divergences) else None,
            float(agreements.mean()) if len(agreements) else None,
        )

    @cached_property
    def _row_errors(self) -> Array:
        narrow = (_narrow_errors(*np.concatenate(rows, axis=1)) for rows in self._narrow.values())
        return np.concatenate([self.values("wide"), *narrow])

    def _keep(self, name: str, *values: Array) -> None:
        self._values.setdefault(name, []).extend(values)

    def _add(self, found: Results, expected: Results) -> None:
        self.name = expected.name
        self.tokens += sum(len(_rows(state)) for state in expected.states) or sum(map(len, expected.labels))
        if [a.shape for a in found.arrays] != [a.shape for a in expected.arrays]:
            for name in ("wide", "max_logit_error", "max_kl"):
                self._keep(name, np.full(1, np.inf))
            self._keep("min_cosine", np.zeros(1))
            self._keep("top1", np.zeros(1))
            return
        pairs = zip((*found.states, *found.later), (*expected.states, *expected.later), strict=True)
        for place, (ours, theirs) in enumerate(_comparable(*pair) for pair in pairs):
            if (width := theirs.shape[-1]) < NARROW:
                self._narrow.setdefault((place, width), []).append(np.stack([ours, theirs]))
            else:
                self._keep("wide", token_errors(ours, theirs))
        self._keep("wide", *(1.0 * (a != b) for a, b in zip(found.labels, expected.labels, strict=True)))
        self._keep("min_cosine", *map(_cosines, found.embeddings, expected.embeddings))
        self._keep("max_logit_error", *map(_largest_changes, found.scores, expected.scores))
        for ours, theirs in zip(map(_rows, found.logits), map(_rows, expected.logits), strict=True):
            self._add_logits(ours, theirs)

    @np.errstate(all="ignore")
    def _add_logits(self, found: Array, expected: Array) -> None:
        """Leaves out the words that the model bars with an infinity."""
        if not (words := np.isfinite(expected).all(axis=0)).all():
            found, expected = found[:, words], expected[:, words]
        count = -(-_LOGITS_AT_ONCE // words.size)
        for start in range(0, len(expected) * words.any(), count):
            ours, theirs = found[start : start + count], expected[start : start + count]
            self._keep("max_kl", _divergences(ours, theirs))
            self._keep("top1", ours.argmax(-1) == theirs.argmax(-1))
            # Softmax ignores the logits' mean.
            change, size = (np.std(rows, axis=-1) for rows in (ours - theirs, theirs))
            self._keep("centred", np.where(change == 0, 0, np.nan_to_num(change / size, nan=np.inf)))


def judge(found: Results, expected: Results) -> Quality:
    return Comparison([(found, expected)]).quality()


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _comparable(found: Array, expected: Array) -> tuple[Array, Array]:
    """Gives both as rows in float64, with zeros where neither is finite, as under a mask."""
    a, b = _rows(found).astype(np.float64), _rows(expected).astype(np.float64)
    masked = ~(np.isfinite(a) | np.isfinite(b))
    a[masked] = b[masked] = 0
    return a, b


def _narrow_errors(found: Array, expected: Array) -> Array:
    """Judges rows of a few numbers, whose own size may be near zero by chance.

    A lone logit is judged against the root mean square of the sample's. A few logits are judged against
    their own size, down to `_LEAST_SIZE` of that.
    """
    errors, width = token_errors(found, expected), expected.shape[-1]
    finite = np.isfinite(found).all(-1) & np.isfinite(expected).all(-1)
    if (sizes := np.linalg.norm(expected[finite], axis=-1)).any():
        typical = np.sqrt(np.mean(sizes**2))
        distances = np.linalg.norm(found[finite] - expected[finite], axis=-1)
        errors[finite] = distances / (typical if width == 1 else np.maximum(sizes, _LEAST_SIZE * typical))
    return errors


def _divergences(found: Array, expected: Array) -> Array:
    """Each row's KL(p ‖ q), for p = softmax(expected) and q = softmax(found).

    It is log E[exp(d)], where d is the logits' change less its mean, both under p. That form does not cancel,
    so float32 is enough.
    """
    p = np.exp(expected - expected.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    change = found - expected
    change = np.minimum(change - np.vecdot(p, change)[:, None], _MOST_EXPONENT)
    divergences = np.log1p(np.vecdot(p, np.expm1(change) - change), dtype=np.float64)
    return np.asarray(np.nan_to_num(divergences, nan=np.inf, posinf=np.inf))


def _largest_changes(found: Array, expected: Array) -> Array:
    a, b = _comparable(found, expected)
    return np.asarray(np.abs(a - b).max(axis=-1))


def _cosines(found: Array, expected: Array) -> Array:
    """Each row's cosine. It is NaN if only one of the two has a NaN, which breaks any limit."""
    a, b = _comparable(found, expected)
    sizes = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.asarray(np.divide((a * b).sum(-1), sizes, out=(a == b).all(-1) * 1.0, where=sizes != 0))
