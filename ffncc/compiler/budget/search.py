"""Finds the fastest choices with which a whole model holds its limit, and checks them on held-out inputs.

It starts with everything in 8 bits. If that fails, or leaves room for fewer bits, it measures how much each
decision moves the answers, and shares the limit among them. Nothing is timed, so the same model and sample
always give the same plan.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from ffncc.compiler.budget.decisions import Choices, Decision, allocate, saving_of
from ffncc.compiler.budget.quality import Comparison, Results
from ffncc.compiler.budget.sample import Piece, Split
from ffncc.compiler.budget.sensitivity import measure_gains
from ffncc.support.errors import AccuracyError
from ffncc.support.limits import AnswerLimit, Promise
from ffncc.support.options import MODEL_TOLERANCE
from ffncc.support.progress import progress_bar

Built = TypeVar("Built")
Taken = TypeVar("Taken", contravariant=True)  # a `Piece`

# Other inputs hold worse answers than the steering ones, and more so the fewer those are. By their count,
# a plan must pass on them with this margin.
_MARGINS = {8: 2.0, 100: 1.1}
# A mean over tokens varies far less, but is too low on those that the roundings were fitted to.
_MEAN_MARGIN, _FITTED_MEAN_MARGIN = 1.08, 1.25
_AIM = 0.96  # of what the margin leaves
_WORTHWHILE = 0.02  # of the time, which another round must promise
_ROUNDS = 4
# Gains measured at 8 bits can be far too low for 4. So a round that fails with fewer than these bars them.
_TRUSTED_BITS = 6
# The plans that follow a failed check. Each is (its share of the first plan's variance, the depth up to which
# it has the finest formats). The gains cannot see a rare input on which the later layers magnify an early
# error many times, as when a token is on the edge of becoming an attention sink. A mean hardly notices those.
_WIDENINGS = (0.6, 0), (0.6, 1 / 3), (0.6, 1)
_MEAN_WIDENINGS = (0.8, 0), (0.55, 0), (0.55, 1)
_SPLITS = 4  # of the layers, to measure their gains
_POWER = 3  # A mean of such powers follows the worst answers, with less of their luck.
_MEAN_SHARE = 0.3  # of the steering inputs, which show a mean over tokens well enough to compare layers
_LOST = 10  # An answer that is this many times past the limit says nothing more.
_KEPT_BYTES = 1 << 30  # of expected results. Any more, as a language model has, are computed again.


class Plannable(Protocol[Taken, Built]):
    """A model whose decisions the planner makes: a `Model` of the IR, or one inside a host."""

    @property
    def decisions(self) -> Sequence[Decision]: ...

    @property
    def exact_time(self) -> float:
        """The time of its float32 plan, in the units of `Alternative.saving`."""

    def expected(self, piece: Taken) -> Results:
        """The results of its float32 maths."""

    def build(self, choices: Choices, is_probe: bool) -> Built:
        """Builds it. A probe is never kept, so what does not round in it may be computed in any exact way."""

    def run(self, built: Built, piece: Taken) -> Results: ...


@dataclass(frozen=True)
class Spent(Generic[Built]):
    """The plan that passed, and its comparison on the steering and held-out inputs."""

    choices: Choices
    built: Built
    promise: Promise
    comparison: Comparison


@dataclass(frozen=True)
class _Round(Generic[Built]):
    """A plan that was run on the steering inputs. It passed if its `share` of the limit is at most 1."""

    choices: Choices
    built: Built
    comparison: Comparison
    share: float


def spend(model: Plannable[Piece, Built], sample: Split[Piece], limit: AnswerLimit) -> Spent[Built]:
    """Raises AccuracyError if even float32 does not hold the limit."""
    return _Search(model, sample, limit).checked()


class _Search(Generic[Piece, Built]):
    def __init__(self, model: Plannable[Piece, Built], sample: Split[Piece], limit: AnswerLimit) -> None:
        self.model, self.sample, self.limit = model, sample, limit
        self.steering = sample.steering or sample.calibration
        count = math.log(sample.counts[1] or sample.counts[0])
        self.margin = float(np.interp(count, np.log(list(_MARGINS)), list(_MARGINS.values())))
        if limit.is_mean:
            self.margin = _MEAN_MARGIN if sample.steering else _FITTED_MEAN_MARGIN
        # If the check would let a rare input be past the limit, one such does not decide the plan either.
        self._allows_outliers = (
            not limit.is_mean and Promise(limit, limit.value, 1, sample.counts[2], 0, 1, "").holds
        )
        self.start = self._eight_bits()
        self._expected: dict[int, Results] = {}
        self._least_bits = 0
        self._room_to_keep = _KEPT_BYTES

    def checked(self) -> Spent[Built]:
        """Checks plans on the held-out inputs until one passes. Those inputs decide nothing else."""
        for checks, tried in enumerate(self._plans(), 1):
            held_out = self._compare("Checking on held-out inputs", tried.built, self.sample.held_out)
            values = (held_out if self.sample.held_out else tried.comparison).values(self.limit.name)
            measured, past = self.limit.summary(values), self.limit.past(values)
            if not tried.choices and self.limit.name == "tolerance" and measured <= MODEL_TOLERANCE:
                past = 0  # It is float32's own rounding.
            *planning, unseen = self.sample.counts
            steered = tried.comparison.summary(self.limit)
            promise = Promise(
                self.limit, measured, past, unseen, sum(planning), checks, self.sample.source, steered
            )
            if promise.holds:
                return Spent(tried.choices, tried.built, promise, tried.comparison + held_out)
        raise AccuracyError(
            f"{tried.comparison.name}: the {self.limit.describe(measured)} is past {self.limit} "
            "even with float32 blocks"
        )

    def _plans(self) -> Iterator[_Round[Built]]:
        """Yields the best plan for the steering inputs, then ever safer ones, and last float32."""
        if best := self._best():
            yield best
            last, variance = best.choices, self._predicted(best.choices)
            for share, depth in _MEAN_WIDENINGS if self.limit.is_mean else _WIDENINGS:
                choices = self._finest_front(allocate(self.gains, share * variance, self._least_bits), depth)
                if choices and choices != last:
                    yield self._try("Widening", last := choices)
        yield self._try("Compiling", {})

    def _finest_front(self, choices: Choices, depth: float) -> Choices:
        """The choices, but with the finest alternative for those in the first `depth` of the layers.

        One whose finest has 8 bits, as an encoder's attention does, stays exact there.
        """
        layers = sorted({decision.layer for decision in self.start})
        front = layers[: math.ceil(depth * len(layers))]
        finest = {d: d.alternatives[0] for d in choices if d.layer in front and d.alternatives[0].bits > 8}
        return {d: each for d, each in choices.items() if d.layer not in front} | finest

    def _best(self) -> _Round[Built] | None:
        if not self.start:
            return None
        tried, best = self._try("Planning, round 1", self.start), None
        fastest = {decision: decision.alternatives[-1] for decision in self.model.decisions}
        points: list[tuple[float, float]] = []  # each round's predicted variance, and its squared share
        for number in range(2, _ROUNDS + 2):
            if tried.share <= 1 and (not best or saving_of(tried.choices) > saving_of(best.choices)):
                best = tried
            if not self._promises(fastest, best) or (number > _ROUNDS and best):
                break
            if (
                points
                and tried.share > 1
                and any(each.bits < _TRUSTED_BITS for each in tried.choices.values())
            ):
                self._least_bits = _TRUSTED_BITS
            else:
                points.append((self._predicted(tried.choices), min(tried.share, _LOST) ** 2))
            choices = allocate(self.gains, _next_variance(points), self._least_bits)
            if not choices or not self._promises(choices, best):
                break
            tried = self._try(f"Planning, round {number}", choices)
        return best or (tried if tried.share <= 1 else None)

    def _eight_bits(self) -> Choices:
        """The fastest choices of 8 bits or more, but none whose own error is already past the limit."""
        most, start = float(self.limit.amplitude(self.limit.value)) ** 2, {}
        for decision in self.model.decisions:
            if fitting := [each for each in decision.alternatives if each.variance <= most]:
                start[decision] = [fitting[0], *(each for each in fitting if each.bits >= 8)][-1]
        return start

    @cached_property
    def gains(self) -> dict[Decision, float]:
        some = self.steering[: math.ceil(len(self.steering) * (_MEAN_SHARE if self.limit.is_mean else 1))]
        power = 2 if self.limit.is_mean else _POWER

        def variance_with(choices: Choices) -> float:
            values = self._comparison(self.model.build(choices, True), some).values(self.limit.name)
            shares = self.limit.shares(values)
            return float(np.mean(np.minimum(shares, _LOST**2) ** power) ** (2 / power))

        return measure_gains(self.start, variance_with, _SPLITS)

    def _predicted(self, choices: Choices) -> float:
        return math.fsum(self.gains[decision] * each.variance for decision, each in choices.items())

    def _promises(self, choices: Choices, best: _Round[Built] | None) -> bool:
        if not best:
            return True
        saving = saving_of(best.choices)
        return saving_of(choices) - saving > _WORTHWHILE * (self.model.exact_time - saving)

    def _try(self, title: str, choices: Choices) -> _Round[Built]:
        with progress_bar(title, 1) as show:
            show(0, "building")
            built = self.model.build(choices, False)
        comparison = self._compare(title, built, self.steering)
        share = float(self.limit.shares(comparison.summary(self.limit)))
        if self._allows_outliers:
            share = float(np.sort(self.limit.shares(comparison.values(self.limit.name)))[-2:][0])
        return _Round(choices, built, comparison, share * self.margin)

    def _compare(self, title: str, built: Built, pieces: Sequence[Piece]) -> Comparison:
        with progress_bar(title, len(pieces)) as show:
            return self._comparison(built, pieces, lambda done: show(done, ""))

    def _comparison(
        self, built: Built, pieces: Sequence[Piece], show: Callable[[int], None] = lambda done: None
    ) -> Comparison:
        def pairs() -> Iterator[tuple[Results, Results]]:
            for done, piece in enumerate(pieces):
                show(done)
                yield self.model.run(built, piece), self._expected_for(piece)

        return Comparison(pairs())

    def _expected_for(self, piece: Piece) -> Results:
        if not (results := self._expected.get(id(piece))):
            results = self.model.expected(piece)
            if (size := sum(array.nbytes for array in results.arrays)) <= self._room_to_keep:
                self._expected[id(piece)] = results
                self._room_to_keep -= size
        return results


def _next_variance(points: list[tuple[float, float]]) -> float:
    """The predicted variance to try next. Each point has one that was tried, and what was then measured."""
    aim = _AIM**2
    passed = max((point for point in points if point[1] <= 1), default=None)
    failures = [point for point in points if point[1] > 1 and point > (passed or (0, 0))]
    if passed and failures:
        (low, low_error), (high, high_error) = passed, min(failures)
        return low + (high - low) * float(np.clip((aim - low_error) / (high_error - low_error), 0.2, 0.8))
    if passed:
        return passed[0] * aim / max(passed[1], 1e-6 * aim)
    # Each failure aims lower, so that some round passes.
    return min(tried * aim / error for tried, error in failures) * 0.85 ** (len(failures) - 1)
