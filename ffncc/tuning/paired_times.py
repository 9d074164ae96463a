"""Decides between two schedules, by a sign test on times that were taken in turns.

A machine's speed drifts, so only the ratio within a pair of neighbouring times means anything. Bounds on
the median ratio come from order statistics (the sign test), which assume nothing about the noise.
"""

import math
from dataclasses import dataclass, field
from statistics import median

MIN_SPEEDUP = 1.015  # Smaller gains do not survive a change of process or of page placement.
MAX_PAIRS = 45
# In standard deviations. A false win is kept for good, while a false loss costs one candidate.
_TO_WIN, _TO_HOLD, _TO_LOSE = 2.6, 1.3, 0.6


@dataclass
class PairedTimes:
    """The times of two schedules in turns. Each pair is the incumbent's seconds, then the other's."""

    pairs: list[tuple[float, float]] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        return median(self._ratios())

    @property
    def won(self) -> bool:
        rank = self._rank(_TO_WIN)
        return rank >= 0 and self._ratios()[rank] > MIN_SPEEDUP

    @property
    def held(self) -> bool:
        """Whether a schedule that has already won is probably faster this time too."""
        return self._ratios()[self._rank(_TO_HOLD)] > 1

    @property
    def lost(self) -> bool:
        if len(self.pairs) < 2:
            return False
        return len(self.pairs) >= MAX_PAIRS or self._ratios()[-1 - self._rank(_TO_LOSE)] <= MIN_SPEEDUP

    def _ratios(self) -> list[float]:
        return sorted(incumbent / challenger for incumbent, challenger in self.pairs)

    def _rank(self, deviations: float) -> int:
        """How many ratios may lie outside a bound on the median; negative while there are too few."""
        count = len(self.pairs)
        return math.floor((count - deviations * math.sqrt(count)) / 2) if count else -1
