"""The results of a run of the tuner, and the table that shows them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ffncc.support.units import format_seconds


@dataclass(frozen=True)
class RangeResult:
    """The search's result for the range named `tokens`. Times are None if the budget never reached it.

    `wrong` counts the candidates whose output failed the check, and `disturbed` the trials that were thrown
    away. `peak_share` is of the machine's arithmetic or bandwidth, whichever limits the kernel.
    """

    tokens: int
    timed_tokens: int
    before: dict[str, int]
    after: dict[str, int]
    before_seconds: float | None
    after_seconds: float | None
    tried: int
    wrong: int
    disturbed: int = 0
    peak_share: float | None = None

    @property
    def speedup(self) -> float:
        return self.before_seconds / self.after_seconds if self.before_seconds and self.after_seconds else 1.0

    def describe_change(self) -> str:
        changes = [f"{k} {self.before[k]} -> {v}" for k, v in self.after.items() if v != self.before[k]]
        verdict = ", ".join(changes) or ("kept" if self.tried else "not searched")
        if self.disturbed and not self.tried:
            return "the machine was busy with other work, so nothing was recorded"
        verdict += f" ({self.disturbed} disturbed trials thrown away)" * bool(self.disturbed)
        return f"{verdict} ({self.wrong} gave wrong output)" if self.wrong else verdict


@dataclass(frozen=True)
class Tuning:
    """The result of one run of the tuner. It prints as a before-and-after table."""

    seconds: float
    ranges: tuple[RangeResult, ...]

    def against(self, least_seconds: Mapping[int, float]) -> "Tuning":
        """Adds each range's share of the peak, from the machine's least time for each token count."""
        shares = (
            r.after_seconds and least_seconds.get(r.timed_tokens, 0) / r.after_seconds for r in self.ranges
        )
        ranges = (replace(r, peak_share=share or None) for r, share in zip(self.ranges, shares, strict=True))
        return replace(self, ranges=tuple(ranges))

    def __str__(self) -> str:
        line = "{:>6}  {:>9}  {:>9}  {:>7}  {:>7}  {:>5}  {}".format
        rows = [line("tokens", "before", "after", "speedup", "of peak", "tried", "schedule")]
        for result in self.ranges:
            times = (format_seconds(t) if t else "-" for t in (result.before_seconds, result.after_seconds))
            share = "-" if result.peak_share is None else f"{result.peak_share:.0%}"
            speedup = f"{result.speedup:.2f}x"
            rows.append(
                line(result.timed_tokens, *times, speedup, share, result.tried, result.describe_change())
            )
        return "\n".join(rows)
