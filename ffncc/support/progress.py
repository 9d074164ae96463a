"""A progress bar. It is plain text, since a saved model runs with none of the compiler's packages."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ffncc.support.text import printable

Show = Callable[[float, str], None]

_REDRAW_SECONDS = 0.1
_CELLS = 30


@contextmanager
def progress_bar(title: str, total: float, wanted: bool | None = None) -> Iterator[Show]:
    """Gives `show(done, status)`, which draws the bar if it is `wanted`: by default, on a terminal.

    A thread that redrew it would take a core from the work.
    """
    if not (sys.stderr and (sys.stderr.isatty() if wanted is None else wanted)):
        yield lambda done, status: None
        return
    drawn_at, length = 0.0, 0

    def show(done: float, status: str) -> None:
        nonlocal drawn_at, length
        if time.monotonic() - drawn_at > _REDRAW_SECONDS:
            share = min(1, done / total) if total else 0
            line = printable(f"{title} [{'#' * round(share * _CELLS):{_CELLS}}] {share:4.0%} {status}")
            line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{length}}", end="", file=sys.stderr, flush=True)
            drawn_at, length = time.monotonic(), len(line)

    try:
        show(0, "")
        yield show
    finally:
        print(f"\r{' ' * length}\r", end="", file=sys.stderr, flush=True)
