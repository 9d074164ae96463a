"""Shares one tolerance, on a whole model's results, among its subgraphs.

Each subgraph's rounding adds its own variance to the results, times their sensitivity to it. Subgraphs are
narrowed one at a time, first those that save the most time for the error they add. Runs of the sample measure
the sensitivities and judge the outcome. Nothing is timed, so a model and sample always give the same plans.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.cache import digest
from ffncc.compiler.built import Built
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.hosts.candidates import Candidates, compile_alone
from ffncc.hosts.quality import Quality, Results, errors, judge
from ffncc.hosts.sensitivity import Sensitivity, measure_sensitivity
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Array
from ffncc.ir.record import to_record
from ffncc.support.errors import AccuracyError, InputError
from ffncc.support.progress import progress_bar

# Runs the sample with these kernels in the model. The other subgraphs compute exactly, in any way.
Run = Callable[[Mapping[Subgraph, Built]], Results]

# Other inputs hold worse tokens than the sample does, so it must pass with at least this much to spare.
MARGIN = 2
# A host's float32 results have rounding errors of their own.
HOST_ROUNDING = 1e-4
_FIRST_SHARE = 1 / 6  # of the tolerance, for each subgraph's typical error before any sensitivity is known
_AIM = 0.93  # of the limit
_WORTHWHILE = 0.03  # of the time, which another round must promise
_NEGLIGIBLE = 0.01  # A plan that saves less of a mean subgraph's time than this is worth no error.
_ROUNDS = 6
# Sensitivities are measured anew if a round has this many times the error that they predicted.
_SURPRISE, _MOST_MEASUREMENTS = 4, 2
# To measure sensitivities, the sample is run for about this many tokens, within these bounds on the runs.
_TOKENS_TO_MEASURE, _RUNS_TO_MEASURE = 16_384, (10, 24)


@dataclass(frozen=True)
class Outcome:
    """The kernel for each subgraph, and their quality. `limits` says why any is not narrower."""

    blocks: dict[Subgraph, Built]
    limits: dict[Subgraph, str]
    quality: Quality


@dataclass(frozen=True)
class _Round:
    choices: list[int]
    blocks: dict[Subgraph, Built]
    time: float
    quality: Quality


def compile_each(subgraphs: Sequence[Subgraph]) -> Outcome:
    """Compiles each subgraph by itself, where there is no sample and the tolerance is for each."""
    blocks = {}
    with progress_bar("Compiling", len(subgraphs)) as show:
        for done, subgraph in enumerate(subgraphs):
            show(done, subgraph.graph.name)
            blocks[subgraph] = compile_alone(subgraph, subgraph.options)
    return Outcome(blocks, {}, Quality())


def spend(subgraphs: Sequence[Subgraph], expected: Results, run: Run) -> Outcome:
    """Chooses and builds the fastest kernels with which the sample holds the tolerance.

    `expected` is from the model's float32 maths, in a run during which each subgraph recorded its inputs.
    """
    if not expected.has_numbers:
        raise InputError("sample: the model gives no finite hidden states for it")
    if not any(subgraph.rows() for subgraph in subgraphs):
        raise InputError(
            f"sample: no block sees {MIN_TOKENS} tokens of it, at least half of them different; "
            "give more, from real inputs"
        )
    tolerance, candidates = subgraphs[0].options.tolerance, []
    with progress_bar("Studying the layers", len(subgraphs)) as show:
        for done, subgraph in enumerate(subgraphs):
            show(done, subgraph.graph.name)
            candidates.append(Candidates(subgraph, tolerance / MARGIN / math.sqrt(len(subgraphs))))
    best = _Allocator(candidates, expected, run, tolerance).best()
    limits = {
        each.subgraph: why
        for each, at in zip(candidates, best.choices, strict=True)
        if (why := _limit(each, at))
    }
    return Outcome(best.blocks, limits, best.quality)


def _limit(own: Candidates, choice: int) -> str | None:
    if not own.subgraph.tokens:
        return "the sample never reaches it"
    if not own.rows:
        return f"it sees under {MIN_TOKENS} tokens of the sample, or too few that differ"
    if choice and own.search.frontier:
        return "narrower formats lose more than its share of the tolerance, for what they save"
    return None


def _next_variance(points: list[tuple[float, float]], limit: float) -> float:
    """The predicted variance to try next. Each point has one that was tried, and what was then measured."""
    aim = (_AIM * limit) ** 2
    passed = max((point for point in points if point[1] <= limit**2), default=None)
    failures = [point for point in points if point[1] > limit**2 and point > (passed or (0, 0))]
    if passed and failures:
        (low, low_error), (high, high_error) = passed, min(failures)
        return low + (high - low) * float(np.clip((aim - low_error) / (high_error - low_error), 0.3, 0.7))
    if passed:
        return passed[0] * aim / max(passed[1], 1e-6 * aim)
    # Each failure aims lower, so that some round passes.
    return min((tried * aim / error for tried, error in failures), default=aim) * _AIM ** (2 * len(failures))


class _Allocator:
    """Searches for the fastest choice of plans that passes, in a few rounds of running the sample."""

    def __init__(self, candidates: list[Candidates], expected: Results, run: Run, tolerance: float) -> None:
        self.candidates, self.expected, self.run, self.tolerance = candidates, expected, run, tolerance
        self.limit = tolerance / MARGIN
        self.sensitivity = Sensitivity(*np.ones((2, len(candidates))))
        self.least_saving = _NEGLIGIBLE * np.mean([own.exact_time for own in candidates])

    def best(self) -> _Round:
        exact = [own.exact for own in self.candidates]
        best, measurements = None, 0
        # The variance that the sensitivities gave each round, and its worst token's squared error.
        points: list[tuple[float, float]] = []
        choices = list(map(self._first_guess, self.candidates))
        for number in range(1, _ROUNDS + 1):
            if choices == exact:
                break
            tried, found = self._try(f"Planning, round {number}", choices)
            if not measurements:
                self.sensitivity = Sensitivity.alike(len(choices), found)
            worst = min(float(found.max()), 1) * self.sensitivity.caution(self._variances(tried.choices))
            if worst <= self.limit:
                best = tried if not best or tried.time < best.time else best
            for own, *kept in zip(self.candidates, tried.choices, (best or tried).choices, strict=True):
                own.keep(*kept)
            points.append((predicted := self._predicted(tried.choices), worst**2))
            # Better sensitivities are worth about as much as a limit twice as large.
            if not self._promises(self._allocate(4 * _next_variance(points, self.limit)), best):
                break
            is_surprise = not best and worst**2 > _SURPRISE**2 * predicted
            if not measurements or (is_surprise and measurements < _MOST_MEASUREMENTS):
                self.sensitivity, measurements = self._measure_sensitivity(tried, found), measurements + 1
                points = []
            if not self._promises(choices := self._allocate(_next_variance(points, self.limit)), best):
                break
        return best or self._unrounded(exact)

    def _first_guess(self, own: Candidates) -> int:
        fine = (self.tolerance * _FIRST_SHARE) ** 2
        times = {choice: cost.time for choice, cost in own.costs.items() if cost.variance <= fine}
        choice = min(times, key=times.__getitem__)
        return choice if times[choice] < own.exact_time - self.least_saving else own.exact

    def _promises(self, choices: list[int], best: _Round | None) -> bool:
        return not best or self._time(choices) < (1 - _WORTHWHILE) * best.time

    def _unrounded(self, exact: list[int]) -> _Round:
        tried, _ = self._try("Compiling", exact)
        if not (tried.quality.error or 0) <= max(self.tolerance, HOST_ROUNDING):
            raise AccuracyError(
                f"the error in {self.expected.name} is {tried.quality.error:.2e} even with float32 blocks, "
                f"which is past the tolerance of {self.tolerance:g}"
            )
        return tried

    def _try(self, title: str, wanted: list[int]) -> tuple[_Round, Array]:
        choices: list[int] = []
        blocks = {}
        with progress_bar(title, len(wanted) + 1) as show:
            for own, choice in zip(self.candidates, wanted, strict=True):
                show(len(choices), own.subgraph.graph.name)
                choice, blocks[own.subgraph] = own.build(choice)
                choices.append(choice)
            show(len(choices), "running the sample")
            results = self.run(blocks)
        tried = _Round(choices, blocks, self._time(choices), judge(results, self.expected))
        return tried, errors(results, self.expected)

    def _measure_sensitivity(self, tried: _Round, found: Array) -> Sensitivity:
        subgraphs = [own.subgraph for own in self.candidates]

        def with_only(chosen: Sequence[int]) -> Array:
            return errors(
                self.run({subgraphs[at]: tried.blocks[subgraphs[at]] for at in chosen}), self.expected
            )

        kinds = [digest(to_record(subgraph.graph)) for subgraph in subgraphs]
        runs = int(
            np.clip(_TOKENS_TO_MEASURE // max(subgraph.tokens for subgraph in subgraphs), *_RUNS_TO_MEASURE)
        )
        times = np.array([own.exact_time for own in self.candidates])
        return measure_sensitivity(
            kinds, self._variances(tried.choices), times, found, with_only, self.limit, runs
        )

    def _predicted(self, choices: list[int]) -> float:
        return float(self.sensitivity.cautious @ self._variances(choices))

    def _variances(self, choices: list[int]) -> Array:
        return np.array([each.costs[at].variance for each, at in zip(self.candidates, choices, strict=True)])

    def _time(self, choices: list[int]) -> float:
        return math.fsum(each.costs[at].time for each, at in zip(self.candidates, choices, strict=True))

    def _allocate(self, room: float) -> list[int]:
        """Takes the steps that add the least variance for the time that they save, while they fit."""
        choices = [own.exact for own in self.candidates]

        def steps(index: int) -> list[tuple[float, int, int, float]]:
            costs = self.candidates[index].costs
            here = costs[choices[index]]
            faster = {at: cost for at, cost in costs.items() if cost.time < here.time - self.least_saving}
            added = {
                at: self.sensitivity.cautious[index] * (cost.variance - here.variance)
                for at, cost in faster.items()
            }
            return [(added[at] / (here.time - faster[at].time), index, at, added[at]) for at in faster]

        heap = sorted(step for index in range(len(choices)) for step in steps(index))
        while heap:
            _, index, choice, _ = step = heapq.heappop(heap)
            if step in steps(index) and step[-1] <= room:
                choices[index], room = choice, room - step[-1]
                for further in steps(index):
                    heapq.heappush(heap, further)
        return choices
