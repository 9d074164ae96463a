"""The search for one range's schedule: a climb from the incumbent, likeliest candidates first."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from ffncc.backend import Schedulable, Schedule, Searchable
from ffncc.support.errors import UnsupportedError
from ffncc.tuning.load_monitor import LoadMonitor
from ffncc.tuning.paired_times import MAX_PAIRS, PairedTimes
from ffncc.tuning.result import RangeResult

_RANDOM_DRAWS = 200  # When this many draws find nothing new, the space is as good as exhausted.
_LEAST_CONFIRMING_PAIRS = 5  # Fewer say too little to overrule the trials.
_BUILT_AHEAD = 4  # candidates
_DRIFT = 2  # An incumbent this much slower than it has been shows a disturbance, on any device.
_FEWER_PAIRS, _LEAST_AT_FEWER = 9, 0.985  # the pairs timed at `fewer` tokens, and the least speedup there


@dataclass(frozen=True)
class Instruments:
    """The functions with which a search checks and times a kernel. Tests give it fakes."""

    check: Callable[[int], bool]
    timer: Callable[[int], float]
    clock: Callable[[], float]
    monitor: LoadMonitor | None = None


class RangeSearch:
    """The search for the best schedule of one range of token counts.

    `start` is a schedule to try first. A winner may not be slower at `fewer` tokens.
    """

    def __init__(
        self,
        kernel: Schedulable,
        tokens: int,
        timed_tokens: int,
        instruments: Instruments,
        start: Schedule | None = None,
        fewer: int | None = None,
    ) -> None:
        self.kernel, self.tokens, self.timed_tokens = kernel, tokens, timed_tokens
        self.instruments, self.start, self.fewer = instruments, start, fewer
        self.choices = kernel.choices(tokens)
        self.first = self.best = dict(kernel.schedule(tokens))
        self.seen = {frozenset(self.first.items())}
        self.changes: set[frozenset[tuple[str, int]]] = set()  # those tried, from any incumbent
        self.random = random.Random(tokens)
        self.speedup = 1.0
        self.best_times: list[float] = []
        self.tried = self.wrong = self.disturbed = 0
        # Seconds taken by this whole search, by the last pair of timings, and by the last build and check.
        self.spent = self.pair_cost = self.setup_cost = 0.0

    @property
    def is_trusted(self) -> bool:
        """Whether most trials were undisturbed. If not, the rest were probably only lucky."""
        return self.disturbed <= self.tried

    def step(self, deadline: float) -> bool:
        """Try one candidate. False if none is left, or there is no time for one."""
        clock = self.instruments.clock
        start = clock()
        unseen = (each for each in self._candidates() if frozenset(each.items()) not in self.seen)
        queue = list(itertools.islice(unseen, _BUILT_AHEAD if isinstance(self.kernel, Searchable) else 1))
        if not queue or start + self.setup_cost + 2 * self.pair_cost >= deadline:
            return False
        if isinstance(self.kernel, Searchable):
            self.kernel.prepare(queue)
        candidate, admitted = queue[0], self._admit(queue[0])
        self.setup_cost = clock() - start if admitted else self.setup_cost
        change = frozenset(candidate.items() - self.best.items())
        if not admitted or self._challenge(candidate, deadline):
            self.seen.add(frozenset(candidate.items()))
            self.changes.add(change)
        self.spent += clock() - start
        return True

    def confirm(self, deadline: float) -> None:
        """Races the winner against the first schedule again: the best of many looks too good."""
        paired = self._compare(
            self.first, self.best, deadline, lambda paired: paired.won or len(paired.pairs) >= MAX_PAIRS
        )
        if paired and len(paired.pairs) >= _LEAST_CONFIRMING_PAIRS:
            self.best, self.speedup = (self.best, paired.speedup) if paired.held else (self.first, 1.0)
            self.best_times = [pair[paired.held] for pair in paired.pairs]

    def result(self) -> RangeResult:
        started = partial(RangeResult, self.tokens, self.timed_tokens, self.first, disturbed=self.disturbed)
        if not self.is_trusted:
            return started(self.first, None, None, tried=0, wrong=0)
        after = median(self.best_times) if self.best_times else None
        return started(self.best, after and after * self.speedup, after, self.tried, self.wrong)

    def _candidates(self) -> Iterator[dict[str, int]]:
        """Changes that are new, then those that lost to another incumbent, then random ones."""
        yield self.best | dict(self.start or {})
        if isinstance(self.kernel, Searchable):
            moves = list(self.kernel.moves(self.tokens, self.best))
            is_new = [frozenset(move.items() - self.best.items()) not in self.changes for move in moves]
            yield from (self.best | dict(move) for move in itertools.compress(moves, is_new))
        else:
            moves = self._single_moves()
        yield from (self.best | dict(move) for move in moves)
        free = [knob for knob, values in self.choices.items() if len(values) > 1]
        for _ in range(_RANDOM_DRAWS if len(free) > 1 else 0):
            knobs = self.random.sample(free, self.random.randint(2, min(len(free), 4)))
            yield self.best | {knob: self.random.choice(self.choices[knob]) for knob in knobs}

    def _single_moves(self) -> list[Schedule]:
        """Every change of one knob, smallest steps first."""
        moves = []
        for knob, values in self.choices.items():
            ordered = sorted({*values, self.best[knob]})
            here = ordered.index(self.best[knob])
            moves += [(abs(place - here), knob, value) for place, value in enumerate(ordered)]
        return [{knob: value} for _, knob, value in sorted(moves, key=lambda move: move[0])]

    def _admit(self, candidate: dict[str, int]) -> bool:
        try:
            self.kernel.set_schedule(self.tokens, candidate)
        except UnsupportedError:
            return False
        right = self.instruments.check(self.timed_tokens)
        self.tried += not right
        self.wrong += not right
        return right

    def _challenge(self, candidate: dict[str, int], deadline: float) -> bool:
        """Races a candidate against the incumbent. Gives False if the trial was thrown away."""
        paired = self._compare(self.best, candidate, deadline, lambda paired: paired.won or paired.lost)
        incumbent = [seconds for seconds, _ in paired.pairs] if paired else []
        if paired is None or (
            incumbent and self.best_times and min(incumbent) > _DRIFT * median(self.best_times)
        ):
            self.disturbed += 1
            return False
        self.tried += 1
        self.best_times += incumbent
        if paired.won and self._serves_fewer(candidate, deadline):
            self.best, self.speedup = candidate, self.speedup * paired.speedup
            self.best_times = [challenger for _, challenger in paired.pairs]
        return True

    def _serves_fewer(self, candidate: Schedule, deadline: float) -> bool:
        if not self.fewer:
            return True
        cost = self.pair_cost
        paired = self._compare(
            self.first, candidate, deadline, lambda paired: len(paired.pairs) >= _FEWER_PAIRS, self.fewer
        )
        self.pair_cost = cost
        return bool(paired and paired.pairs and paired.speedup >= _LEAST_AT_FEWER)

    def _compare(
        self,
        incumbent: Schedule,
        challenger: Schedule,
        deadline: float,
        is_over: Callable[[PairedTimes], bool],
        tokens: int = 0,
    ) -> PairedTimes | None:
        """Times two schedules in alternating order. Gives None if the machine was disturbed."""
        paired, clock, monitor = PairedTimes(), self.instruments.clock, self.instruments.monitor
        if monitor:
            monitor.begin()
        while not is_over(paired) and (start := clock()) + self.pair_cost < deadline:
            order, times = -1 if len(paired.pairs) % 2 else 1, []
            for schedule in (incumbent, challenger)[::order]:
                self.kernel.set_schedule(self.tokens, schedule)
                times.append(self.instruments.timer(tokens or self.timed_tokens))
            incumbent_seconds, challenger_seconds = times[::order]
            paired.pairs.append((incumbent_seconds, challenger_seconds))
            self.pair_cost = clock() - start
        return paired if not monitor or monitor.was_calm() else None
