"""Chooses the next token from a row of logits, as transformers does, but without sorting the vocabulary."""

import math
from collections.abc import Sequence

import numpy as np

from ffncc.runtime.generation.settings import GenerationSettings
from ffncc.support.arrays import Array
from ffncc.support.errors import AccuracyError

_GROUPS = 1024  # of logits, whose maxima bound the kth largest
_FLOOR_STEP = 32  # Top-p sorts only the weights above a floor, which falls by this until they are enough.
_MOST_BEST = 256  # For more, reading only the rows that matter saves nothing.
_BLOCK = 256  # weights that a draw sums at once, since a running sum takes one at a time


class TokenChooser:
    """Chooses one text's tokens. Its random numbers are its own, so other texts cannot change them."""

    def __init__(self, settings: GenerationSettings, prompt: Sequence[int], vocabulary: int) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed) if settings.samples else None
        self._seen = np.unique(prompt) if settings.repetition_penalty != 1 else None
        self._ends = [token for token in settings.eos_token_id if token < vocabulary]
        self._until_ends = settings.min_new_tokens

    @property
    def best(self) -> int:
        """How many of the largest logits the next choice can depend on; 0 if the settings allow any."""
        settings = self._settings
        count = settings.top_k if settings.samples else 1
        if not 0 < count <= _MOST_BEST or settings.repetition_penalty < 1:
            return 0
        return (
            count + (0 if self._seen is None else len(self._seen)) + len(self._ends) * bool(self._until_ends)
        )

    def __call__(self, logits: Array) -> int:
        """The next token. This may change `logits`."""
        if (seen := self._seen) is not None:
            earlier, penalty = logits[seen], self._settings.repetition_penalty
            logits[seen] = np.where(earlier < 0, earlier * penalty, earlier / penalty)
        if self._until_ends:
            logits[self._ends] = -np.inf
            self._until_ends -= 1
        token = int(logits.argmax())  # This finds any NaN too.
        if not math.isfinite(best := logits.item(token)):
            raise AccuracyError(f"the model gave a logit of {best}, so no token can be chosen")
        if self._random:
            tokens, weights = allowed_tokens(logits, best, self._settings)
            place = _draw(weights, self._random.random())
            token = place if tokens is None else int(tokens[place])
        if seen is not None and token not in seen:
            self._seen = np.append(seen, token)
        return token


def allowed_tokens(logits: Array, best: float, settings: GenerationSettings) -> tuple[Array | None, Array]:
    """The tokens that may be drawn, rising, and weights in proportion to their chances. None is all tokens.

    Temperature, top-k, top-p and min-p apply in that order. Tokens that tie at a limit are all kept.
    """
    tokens = _top_k(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - best
    if settings.temperature != 1:
        with np.errstate(over="ignore"):
            weights *= min(1 / settings.temperature, 1e38)
    np.exp(weights, out=weights)
    least = max(settings.min_p, _least_in_top_p(weights, settings.top_p) if settings.top_p < 1 else 0)
    if not least:
        return tokens, weights
    kept = (weights >= least).nonzero()[0]
    return kept if tokens is None else tokens[kept], weights[kept]


def _top_k(logits: Array, k: int) -> Array:
    groups = min(len(logits), max(_GROUPS, 4 * k))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.partition(-k)
    tokens = (logits >= maxima[-k]).nonzero()[0]  # k of the maxima are among them, and few others.
    values = logits[tokens]
    return np.asarray(tokens[values >= np.partition(values, -k)[-k]])


def _least_in_top_p(weights: Array, top_p: float) -> float:
    """The smallest of the fewest weights that make up the share `top_p`. The largest weight is 1."""
    total, floor = float(weights.sum()), 1.0
    lowest = 0.5 * (1 - top_p) * total / len(weights)  # Those below it cannot add up to the rest.
    while True:
        floor /= _FLOOR_STEP
        largest = weights.compress(weights >= floor)
        if floor <= lowest or largest.sum(dtype=np.float64) >= top_p * total:
            largest = np.sort(largest)[::-1]
            place = int(largest.cumsum(dtype=np.float64).searchsorted(top_p * total))
            return float(largest[min(place, len(largest) - 1)])


def _draw(weights: Array, uniform: float) -> int:
    """The place at which the running sum passes the share `uniform` of the total. Its weight is never 0."""
    is_long = len(weights) > _BLOCK
    parts = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)) if is_long else weights
    sums = parts.cumsum(dtype=np.float64)
    target = min(uniform * sums[-1], math.nextafter(sums[-1], 0))
    place = int(sums.searchsorted(target, "right"))
    if not is_long:
        return place
    within = (target - (sums[place - 1] if place else 0)) / float(parts[place])
    return place * _BLOCK + _draw(weights[place * _BLOCK : (place + 1) * _BLOCK], within)
