"""Tunes a kernel, sharing a time budget between its ranges of token counts."""

import time
from collections.abc import Callable
from contextlib import suppress

from ffncc.backend import Schedulable, Searchable
from ffncc.support.errors import Error
from ffncc.support.progress import progress_bar
from ffncc.tuning.load_monitor import LoadMonitor
from ffncc.tuning.records import nearest, remember
from ffncc.tuning.result import Tuning
from ffncc.tuning.search import Instruments, RangeSearch

_SEARCH_SHARE = 0.88  # The rest of the budget confirms the winners.
_MOST_TIMED_TOKENS = 4096  # A larger batch only takes longer, and more memory.


def tune(
    kernel: Schedulable,
    seconds: float,
    check: Callable[[int], bool],
    *,
    tokens: int | None = None,
    label: str = "",
    timer: Callable[[int], float] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Tuning:
    """Improve on the kernel's present schedules within `seconds`, and record the best for `recall`.

    `check(count)` says whether the kernel, as now scheduled, is right on that many tokens. With `tokens`,
    only the range that serves that count is searched, at that count up to a limit. An interruption or a
    lost device is raised again once all that was learnt is recorded.
    """
    start = clock()
    monitor, starts = None, {}
    if isinstance(kernel, Searchable):
        monitor = LoadMonitor(kernel.local_threads) if kernel.local_threads and not timer else None
        starts = nearest(kernel)
    instruments = Instruments(check, timer or kernel.time, clock, monitor)
    searches = []
    for most, count in timed_counts(kernel, tokens).items():
        fewer = None if tokens else _low_count(kernel, most)
        searches.append(RangeSearch(kernel, most, count, instruments, starts.get(most), fewer))
    try:
        with progress_bar("Tuning", seconds) as show:
            unfinished = list(searches)
            while unfinished:
                search = min(unfinished, key=lambda search: search.spent)
                show(clock() - start, f"{search.timed_tokens} tokens, {search.speedup:.2f}x")
                if not search.step(start + seconds * _SEARCH_SHARE):
                    unfinished.remove(search)
            changed = sorted(
                (s for s in searches if s.result().after != s.first), key=lambda search: search.pair_cost
            )
            for done, search in enumerate(changed):
                show(clock() - start, "confirming")
                search.confirm(clock() + (start + seconds - clock()) / (len(changed) - done))
    except BaseException:
        with suppress(Error, OSError):  # The device may be gone, and the first error says why.
            _record_and_apply(kernel, label, searches)
        raise
    _record_and_apply(kernel, label, searches)
    return Tuning(clock() - start, tuple(search.result() for search in searches))


def timed_counts(kernel: Schedulable, tokens: int | None) -> dict[int, int]:
    """The ranges to search, each with the count of tokens to time it at."""
    ranges = kernel.token_ranges
    if tokens is None:
        return dict(zip(ranges, ranges, strict=True))
    return {next((most for most in ranges if tokens <= most), ranges[-1]): min(tokens, _MOST_TIMED_TOKENS)}


def _low_count(kernel: Schedulable, most: int) -> int | None:
    """A count low in that range, if it has several."""
    least = max((each for each in kernel.token_ranges if each < most), default=0) + 1
    return max(least, most // 4) if least < most else None


def _record_and_apply(kernel: Schedulable, label: str, searches: list[RangeSearch]) -> None:
    remember(kernel, label, (search.result() for search in searches))
    for search in searches:
        kernel.set_schedule(search.tokens, search.result().after)
