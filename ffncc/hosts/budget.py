"""Spending one tolerance, on a whole model's results, across its parts.

Each part's rounding adds its own variance to the results, times a gain. A part gets the plan at which a
little more variance saves as much time as it would in any other. Runs of the sample measure the gains, and
judge the outcome. Nothing is timed, so the same model and sample always give the same plans.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.cache import digest
from ffncc.compiler.built import Built
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.hosts.gains import Gains, measure_gains
from ffncc.hosts.ladder import Ladder, compile_alone
from ffncc.hosts.quality import Quality, Results, errors, judge
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Array
from ffncc.ir.record import to_record
from ffncc.support.errors import AccuracyError, InputError
from ffncc.support.progress import progress_bar

# Runs the sample with these kernels in the model. The other parts compute exactly, in any way.
Run = Callable[[Mapping[Subgraph, Built]], Results]

# Other inputs hold worse tokens than the sample does, so it must pass with at least this much to spare.
MARGIN = 2
# A host's float32 results have rounding errors of their own.
HOST_ROUNDING = 1e-4
_FIRST_SHARE = 1 / 6  # of the tolerance, for each part's typical error before any gain is known
_AIM = 0.93  # of the limit
_WORTHWHILE = 0.03  # of the time, which another round must promise
_NEGLIGIBLE = 0.01  # A rung that saves less of a mean part's time than this is worth no error.
_ROUNDS = 6
# The gains are measured anew if a round has this many times the error that they predicted.
_SURPRISE, _WEIGHINGS = 4, 2
# To measure gains, the sample is run until it has come to so many tokens, within these bounds on its runs.
_TOKENS_TO_WEIGH, _RUNS_TO_WEIGH = 16_384, (10, 24)


@dataclass(frozen=True)
class Outcome:
    """`limits` say what held a part back."""

    blocks: dict[Subgraph, Built]
    limits: dict[Subgraph, str]
    quality: Quality


@dataclass(frozen=True)
class _Round:
    places: list[int]
    blocks: dict[Subgraph, Built]
    time: float
    quality: Quality


def compile_each(parts: Sequence[Subgraph]) -> Outcome:
    """Without a sample, the tolerance is for each part."""
    blocks = {}
    with progress_bar("Compiling", len(parts)) as show:
        for done, part in enumerate(parts):
            show(done, part.graph.name)
            blocks[part] = compile_alone(part, part.options)
    return Outcome(blocks, {}, Quality())


def spend(parts: Sequence[Subgraph], expected: Results, run: Run) -> Outcome:
    """`expected` is from the model's float32 maths, in a run during which each part recorded its inputs."""
    if not expected.has_numbers:
        raise InputError("sample: the model gives no finite hidden states for it")
    if not any(part.rows() for part in parts):
        raise InputError(
            f"sample: no block sees {MIN_TOKENS} tokens of it, at least half of them different; "
            "give more, from real inputs"
        )
    tolerance, ladders = parts[0].options.tolerance, []
    with progress_bar("Studying the layers", len(parts)) as show:
        for done, part in enumerate(parts):
            show(done, part.graph.name)
            ladders.append(Ladder(part, tolerance / MARGIN / math.sqrt(len(parts))))
    best = _Spender(ladders, expected, run, tolerance).best()
    limits = {
        each.part: why for each, at in zip(ladders, best.places, strict=True) if (why := _limit(each, at))
    }
    return Outcome(best.blocks, limits, best.quality)


def _limit(ladder: Ladder, place: int) -> str | None:
    if not ladder.part.tokens:
        return "the sample never reaches it"
    if not ladder.rows:
        return f"it sees under {MIN_TOKENS} tokens of the sample, or too few that differ"
    if place and ladder.search.frontier:
        return "narrower formats lose more than its share of the tolerance, for what they save"
    return None


def _room(points: list[tuple[float, float]], limit: float) -> float:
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


class _Spender:
    def __init__(self, ladders: list[Ladder], expected: Results, run: Run, tolerance: float) -> None:
        self.ladders, self.expected, self.run, self.tolerance = ladders, expected, run, tolerance
        self.limit = tolerance / MARGIN
        self.gains = Gains(*np.ones((2, len(ladders))))
        self.least_saving = _NEGLIGIBLE * np.mean([ladder.exact_time for ladder in ladders])

    def best(self) -> _Round:
        exact = [ladder.exact for ladder in self.ladders]
        best, weighings = None, 0
        # The variance that the gains gave each round, and its worst token's squared error.
        points: list[tuple[float, float]] = []
        places = list(map(self._first_guess, self.ladders))
        for number in range(1, _ROUNDS + 1):
            if places == exact:
                break
            tried, found = self._try(f"Planning, round {number}", places)
            if not weighings:
                self.gains = Gains.alike(len(places), found)
            worst = min(float(found.max()), 1) * self.gains.caution(self._variances(tried.places))
            if worst <= self.limit:
                best = tried if not best or tried.time < best.time else best
            for ladder, *kept in zip(self.ladders, tried.places, (best or tried).places, strict=True):
                ladder.keep(*kept)
            points.append((predicted := self._predicted(tried.places), worst**2))
            # Better gains are worth about as much as a limit twice as large.
            if not self._promises(self._allocate(4 * _room(points, self.limit)), best):
                break
            is_surprise = not best and worst**2 > _SURPRISE**2 * predicted
            if not weighings or (is_surprise and weighings < _WEIGHINGS):
                self.gains, weighings = self._measure_gains(tried, found), weighings + 1
                points = []
            if not self._promises(places := self._allocate(_room(points, self.limit)), best):
                break
        return best or self._unrounded(exact)

    def _first_guess(self, ladder: Ladder) -> int:
        fine = (self.tolerance * _FIRST_SHARE) ** 2
        times = {place: rung.time for place, rung in ladder.rungs.items() if rung.variance <= fine}
        place = min(times, key=times.__getitem__)
        return place if times[place] < ladder.exact_time - self.least_saving else ladder.exact

    def _promises(self, places: list[int], best: _Round | None) -> bool:
        return not best or self._time(places) < (1 - _WORTHWHILE) * best.time

    def _unrounded(self, exact: list[int]) -> _Round:
        tried, _ = self._try("Compiling", exact)
        if not (tried.quality.error or 0) <= max(self.tolerance, HOST_ROUNDING):
            raise AccuracyError(
                f"the error in {self.expected.name} is {tried.quality.error:.2e} even with float32 blocks, "
                f"which is past the tolerance of {self.tolerance:g}"
            )
        return tried

    def _try(self, title: str, wanted: list[int]) -> tuple[_Round, Array]:
        places: list[int] = []
        blocks = {}
        with progress_bar(title, len(wanted) + 1) as show:
            for ladder, place in zip(self.ladders, wanted, strict=True):
                show(len(places), ladder.part.graph.name)
                place, blocks[ladder.part] = ladder.build(place)
                places.append(place)
            show(len(places), "running the sample")
            results = self.run(blocks)
        tried = _Round(places, blocks, self._time(places), judge(results, self.expected))
        return tried, errors(results, self.expected)

    def _measure_gains(self, tried: _Round, found: Array) -> Gains:
        parts = [ladder.part for ladder in self.ladders]

        def with_only(chosen: Sequence[int]) -> Array:
            return errors(self.run({parts[at]: tried.blocks[parts[at]] for at in chosen}), self.expected)

        kinds = [digest(to_record(part.graph)) for part in parts]
        runs = int(np.clip(_TOKENS_TO_WEIGH // max(part.tokens for part in parts), *_RUNS_TO_WEIGH))
        times = np.array([ladder.exact_time for ladder in self.ladders])
        return measure_gains(kinds, self._variances(tried.places), times, found, with_only, self.limit, runs)

    def _predicted(self, places: list[int]) -> float:
        return float(self.gains.feared @ self._variances(places))

    def _variances(self, places: list[int]) -> Array:
        return np.array([each.rungs[at].variance for each, at in zip(self.ladders, places, strict=True)])

    def _time(self, places: list[int]) -> float:
        return math.fsum(each.rungs[at].time for each, at in zip(self.ladders, places, strict=True))

    def _allocate(self, room: float) -> list[int]:
        """Takes the steps that add the least variance for the time that they save, while they fit."""
        places = [ladder.exact for ladder in self.ladders]

        def steps(index: int) -> list[tuple[float, int, int, float]]:
            rungs = self.ladders[index].rungs
            here = rungs[places[index]]
            faster = {at: rung for at, rung in rungs.items() if rung.time < here.time - self.least_saving}
            added = {
                at: self.gains.feared[index] * (rung.variance - here.variance) for at, rung in faster.items()
            }
            return [(added[at] / (here.time - faster[at].time), index, at, added[at]) for at in faster]

        heap = sorted(step for index in range(len(places)) for step in steps(index))
        while heap:
            _, index, place, _ = step = heapq.heappop(heap)
            if step in steps(index) and step[-1] <= room:
                places[index], room = place, room - step[-1]
                for further in steps(index):
                    heapq.heappush(heap, further)
        return places
