"""Checks this folder's CUDA blocks on the GPU, then tunes them and races them against PyTorch.

Each result is written as it comes. A step that fails is recorded, and the next one goes on in a fresh
process. Run it again to resume. The exit status is 1 if a step failed, and else 3 if some are still to do.
"""

import argparse
import json
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ffncc.bench.gpu.steps import Outcome, Settings, Step, list_steps, perform
from ffncc.bench.results import Cell, RaceResults, Timings, Verdict
from ffncc.bench.worker import Worker
from ffncc.support.errors import Error, InputError, reason
from ffncc.support.json_output import write_json
from ffncc.support.text import printable

TOKENS = (1, 8, 128, 1024, 8192)
STEP_SECONDS = 8 * 60
_FAILED, _BAD_REQUEST, _UNFINISHED = 1, 2, 3


class Journal:
    """The outcome of each step so far, by its name."""

    def __init__(self, path: Path, cells: Path | None) -> None:
        self.path, self._cells = path, cells
        self.outcomes: dict[str, Outcome] = {}
        if path.exists():
            try:
                self.outcomes = json.loads(path.read_bytes())["steps"]
                if not all(each["status"] in ("passed", "failed") for each in self.outcomes.values()):
                    raise ValueError("a step has no status")
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{path}: holds no results of this program ({reason(error)}); name another with --results"
                ) from error
        self.write()  # A file that cannot be written should stop the run before its first step.

    def status(self, step: Step) -> str | None:
        return self.outcomes[step.name]["status"] if step.name in self.outcomes else None

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [outcome["cell"] for outcome in self.outcomes.values() if "cell" in outcome]

    def write(self) -> None:
        write_json(self.path, {"steps": self.outcomes})
        if self._cells:
            write_json(self._cells, self.cells)


def _work(steps: Sequence[Step], journal: Journal, settings: Settings, seconds: float) -> None:
    """A fault on a GPU spoils its process for good, so steps run in another, until one fails."""
    end = time.monotonic() + seconds
    with ExitStack() as held:
        worker = None
        for step in steps:
            start = time.monotonic()
            if (limit := min(STEP_SECONDS, end - start)) <= 0:
                return
            worker = worker or held.enter_context(Worker(os.cpu_count() or 1))
            alarm = threading.Timer(limit, worker.kill)
            alarm.start()
            try:
                outcome = worker.evaluate(perform, step, settings)
            except Error as error:
                is_late = time.monotonic() - start >= limit
                if is_late and limit < STEP_SECONDS and step is not steps[0]:
                    return  # The next run gives it more time.
                outcome = {
                    "status": "failed",
                    "detail": f"stopped after {limit:.0f} s" if is_late else str(error),
                }
            finally:
                alarm.cancel()
            journal.outcomes[step.name] = outcome | {"seconds": round(time.monotonic() - start, 1)}
            journal.write()
            lines = f"{outcome['status']} {step.name}: {outcome['detail']}".splitlines()
            print(*map(printable, lines), sep="\n", flush=True)
            if outcome["status"] == "failed":
                held.close()
                worker = None


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored


def _print_tables(cells: Sequence[dict[str, Any]]) -> None:
    def restored(cell: dict[str, Any]) -> Cell:
        entries = {
            name: Timings(
                [[each] for each in entry["round_seconds"]], Verdict(_number(entry["error"])), entry
            )
            for name, entry in cell["entries"].items()
        }
        return Cell(cell["block"], cell["tokens"], cell["roles"], entries, cell["failures"])

    for dtype in dict.fromkeys(cell["dtype"] for cell in cells):
        alike = [restored(cell) for cell in cells if cell["dtype"] == dtype]
        print("", *RaceResults(alike, {"dtype": dtype}).tables(), sep="\n")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    def duration(text: str) -> float:
        if not 0 <= float(text) < math.inf:
            raise ValueError
        return float(text)

    parser = argparse.ArgumentParser(description=__doc__)
    here = Path(sys.argv[0]).resolve().parent
    parser.add_argument(
        "folders", nargs="*", type=Path, default=[here], help="default: this program's folder"
    )
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    parser.add_argument("--tune", type=duration, default=10, help="seconds for each cell")
    parser.add_argument("--rounds", type=positive, default=31, help="timings of each contender in a cell")
    modes = ("max-autotune-no-cudagraphs", "default")
    parser.add_argument("--compile-mode", choices=modes, default=modes[0], help="default compiles sooner")
    parser.add_argument("--check-only", action="store_true")
    parser.add_argument("--minutes", type=duration, default=math.inf, help="stop after so long")
    parser.add_argument(
        "--results", type=Path, help="the file to write, and resume from; default: results.json"
    )
    parser.add_argument("--retry", action="store_true", help="do failed steps again")
    parser.add_argument("--json", type=Path, help="a file for the cells alone, rewritten after each one")
    return parser.parse_args(arguments)


def _run(request: argparse.Namespace) -> int:
    folders = [folder.resolve() for folder in request.folders]
    steps = list_steps(folders, () if request.check_only else request.tokens)
    # Builds and tuning records stay with the blocks, and the usual place takes a package to find.
    os.environ.setdefault("FFNCC_CACHE_DIR", str(folders[0] / "cache"))
    journal = Journal(request.results or folders[0] / "results.json", request.json)
    wanted = (None, "failed") if request.retry else (None,)
    settings = Settings(request.tune, request.rounds, request.compile_mode)
    _work([step for step in steps if journal.status(step) in wanted], journal, settings, 60 * request.minutes)

    _print_tables(journal.cells)
    statuses = list(map(journal.status, steps))
    passed, failed, left = map(statuses.count, ("passed", "failed", None))
    print(f"\n{passed} steps passed, {failed} failed and {left} are still to do")
    print(printable(f"results are in {journal.path}"))
    for step in (step for step in steps if journal.status(step) == "failed"):
        print(printable(f"failed {step.name}: {journal.outcomes[step.name]['detail']}"))
    return _FAILED if failed else _UNFINISHED if left else 0


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(_parse(arguments))
    except Error as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return _BAD_REQUEST
