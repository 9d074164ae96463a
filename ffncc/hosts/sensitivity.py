"""Measures how much each subgraph's rounding moves a model's results, in a few runs however many there are.

A sensitivity has two factors. That of the subgraph's kind shows in ordinary tokens. That of its place in the
model shows in the worst ones, and is found by bisection: in real models, a few layers ruin a few tokens.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ffncc.ir import Array
from ffncc.support.progress import progress_bar

_MOST_KINDS = 4  # that get a run each
# The tolerance is about the worst token. A mean of high powers follows that, with less of its luck.
_POWER = 8
_WORST_PER_MEAN = 2  # roughly, for that mean of a thousand tokens
# Where the worst token is over this many times as wrong as the median one, the model magnifies some tokens'
# errors, and other text holds far worse ones. The margin then grows in step, by up to `_MOST_CAUTION`.
_USUAL_SPREAD, _MOST_CAUTION = 4, 3


class Sensitivity(NamedTuple):
    """How much each subgraph's variance adds to the worst token's squared error, per unit."""

    measured: Array  # in the sample
    cautious: Array  # with caution for what the sample lacks

    @classmethod
    def alike(cls, subgraphs: int, errors: Array) -> "Sensitivity":
        return cls(np.ones(subgraphs), np.full(subgraphs, _caution(errors) ** 2))

    def caution(self, variances: Array) -> float:
        """The extra margin, from each subgraph's own tail, which others' errors could hide."""
        return (
            float(np.sqrt(self.cautious @ variances / total)) if (total := self.measured @ variances) else 1
        )


def measure_sensitivity(
    kinds: Sequence[Hashable],
    variances: Array,
    times: Array,
    errors: Array,
    with_only: Callable[[Sequence[int]], Array],
    limit: float,
    runs: int,
) -> Sensitivity:
    """Measures the sensitivities in at most `runs` runs. The subgraphs are in the model's order.

    `errors` are each token's with all kernels in, and `with_only` gives those with some. `limit` is for the
    worst token. `times` are the subgraphs' costs. One that rounds nothing takes its neighbours' sensitivity.
    """
    if not (variances.any() and errors.any()):
        return Sensitivity.alike(len(kinds), errors)
    with progress_bar("Weighing the layers", runs) as show:
        done = 0

        def measure(places: Array) -> Array:
            nonlocal done
            show(done := done + 1, "")
            return np.minimum(with_only(places.tolist()), 1)  # Past that, a token is simply lost.

        by_kind = _by_kind(kinds, variances, np.minimum(errors, 1), measure)
        prior = by_kind * variances
        found = {range(len(kinds)): np.minimum(errors, 1)}

        def stake(span: range) -> float:
            """Scores a span for splitting. One that easily fits the limit, or is short, scores low."""
            rounded = times[span][prior[span] > 0]
            share = _added(found[span]) * (_caution(found[span]) / limit) ** 2
            return min(share, 1) ** 2 * float(rounded.sum()) * (len(rounded) > 1)

        while done + 2 <= runs and stake(span := max(found, key=stake)):
            rounded = np.flatnonzero(prior[span]) + span.start
            before = np.cumsum(times[rounded])
            middle = int(rounded[1 + np.argmin(np.abs(before[:-1] - before[-1] / 2))])
            del found[span]
            for half in range(span.start, middle), range(middle, span.stop):
                found[half] = measure(np.flatnonzero(prior[half]) + half.start)
    factors = Sensitivity(*np.empty((2, len(kinds))))
    for span, own in found.items():
        factors.measured[span] = by_kind[span] * _added(own) / prior[span].sum()
        factors.cautious[span] = factors.measured[span] * _caution(own) ** 2
    return factors


def _by_kind(
    kinds: Sequence[Hashable], variances: Array, errors: Array, measure: Callable[[Array], Array]
) -> Array:
    members = [np.flatnonzero([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)]
    members = [places[variances[places] > 0] for places in members]
    factors, whole = np.ones(len(kinds)), float(np.median(errors)) ** 2 / variances.sum()
    common = sorted((places for places in members if len(places) > 1), key=len)[-_MOST_KINDS:]
    for places in common if whole and sum(len(places) > 0 for places in members) > 1 else ():
        factor = float(np.median(measure(places))) ** 2 / variances[places].sum() / whole
        factors[[kind == kinds[places[0]] for kind in kinds]] = max(factor, 1e-4)
    return factors


def _added(errors: Array) -> float:
    return float(_WORST_PER_MEAN * np.mean(errors**_POWER) ** (1 / _POWER)) ** 2


def _caution(errors: Array) -> float:
    moved = np.minimum(errors[errors > 0], 1)  # An output layer moves only the logits.
    spread = moved.max() / np.median(moved) if len(moved) else 1
    return float(np.clip(spread / _USUAL_SPREAD, 1, _MOST_CAUTION))
