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

from ffncc.bench.gpu.steps import Outcome, Steps, list_steps, perform
from ffncc.bench.results import Cell, RaceResults, Timings, Verdict
from ffncc.bench.worker import Worker
from ffncc.support.errors import Error, InputError, reason
from ffncc.support.json_output import write_json
from ffncc.support.text import printable

TOKENS = (1, 8, 128, 1024, 8192)
STEP_SECONDS = 8 * 60
_FAILED, _BAD_REQUEST, _UNFINISHED = 1, 2, 3


class ResultsFile:
    """The outcome of each step so far, by its name, which is written after every step."""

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

    def status(self, step: str) -> str | None:
        return self.outcomes.get(step, {}).get("status")

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [outcome["cell"] for outcome in self.outcomes.values() if "cell" in outcome]

    def write(self) -> None:
        write_json(self.path, {"steps": self.outcomes})
        if self._cells:
            write_json(self._cells, self.cells)


def _work(steps: Steps, results: ResultsFile, seconds: float) -> None:
    """Runs steps in a worker, which is replaced after a failure: a fault on a GPU spoils its process."""
    end = time.monotonic() + seconds
    with ExitStack() as held:
        worker = None
        for number, (step, arguments) in enumerate(steps.items()):
            start = time.monotonic()
            if (limit := min(STEP_SECONDS, end - start)) <= 0:
                return
            worker = worker or held.enter_context(Worker(os.cpu_count() or 1))
            alarm = threading.Timer(limit, worker.kill)
            alarm.start()
            try:
                outcome = worker.evaluate(perform, *arguments)
            except Error as error:
                is_late = time.monotonic() - start >= limit
                if is_late and limit < STEP_SECONDS and number > 0:
                    return  # The next run gives it more time.
                detail = f"stopped after {limit:.0f} s" if is_late else str(error)
                outcome = {"status": "failed", "detail": detail}
            finally:
                alarm.cancel()
            results.outcomes[step] = outcome | {"seconds": round(time.monotonic() - start, 1)}
            results.write()
            lines = f"{outcome['status']} {step}: {outcome['detail']}".splitlines()
            print(*map(printable, lines), sep="\n", flush=True)
            if outcome["status"] == "failed":
                held.close()
                worker = None


def _print_tables(cells: Sequence[dict[str, Any]]) -> None:
    def timings(entry: dict[str, Any]) -> Timings:
        error = math.nan if entry["error"] is None else entry["error"]
        return Timings([[each] for each in entry["round_seconds"]], Verdict(error), entry)

    def restored(cell: dict[str, Any]) -> Cell:
        entries = {name: timings(entry) for name, entry in cell["entries"].items()}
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
    parser.add_argument("folders", nargs="*", type=Path, default=[here], help="default: this program's")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    parser.add_argument("--tune", type=duration, default=10, help="seconds for each cell")
    parser.add_argument("--rounds", type=positive, default=31, help="timings of each contender in a cell")
    modes = ("max-autotune-no-cudagraphs", "default")
    parser.add_argument("--compile-mode", choices=modes, default=modes[0], help="default compiles sooner")
    parser.add_argument("--check-only", action="store_true")
    parser.add_argument("--minutes", type=duration, default=math.inf, help="stop after so long")
    parser.add_argument("--results", type=Path, help="where to write and resume; default: results.json")
    parser.add_argument("--retry", action="store_true", help="do failed steps again")
    parser.add_argument("--json", type=Path, help="a file for the cells alone, rewritten after each one")
    return parser.parse_args(arguments)


def _run(request: argparse.Namespace) -> int:
    folders = [folder.resolve() for folder in request.folders]
    tokens = () if request.check_only else request.tokens
    steps = list_steps(folders, tokens, request.tune, request.compile_mode, request.rounds)
    # Builds and tuning records stay with the blocks, and the usual place takes a package to find.
    os.environ.setdefault("FFNCC_CACHE_DIR", str(folders[0] / "cache"))
    results = ResultsFile(request.results or folders[0] / "results.json", request.json)
    wanted = (None, "failed") if request.retry else (None,)
    to_do = {step: arguments for step, arguments in steps.items() if results.status(step) in wanted}
    _work(to_do, results, 60 * request.minutes)

    _print_tables(results.cells)
    statuses = list(map(results.status, steps))
    passed, failed, left = map(statuses.count, ("passed", "failed", None))
    print(f"\n{passed} steps passed, {failed} failed and {left} are still to do")
    print(printable(f"results are in {results.path}"))
    for step in (step for step in steps if results.status(step) == "failed"):
        print(printable(f"failed {step}: {results.outcomes[step]['detail']}"))
    return _FAILED if failed else _UNFINISHED if left else 0


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(_parse(arguments))
    except Error as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return _BAD_REQUEST
