"""Tuning records: one JSON file for each kernel, with the best schedule of each range."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ffncc import cache
from ffncc.backend import Schedulable, Schedule, Searchable, TunableModel
from ffncc.support.errors import UnsupportedError
from ffncc.tuning.result import RangeResult

VERSION = 1
_LOCK_WAIT_SECONDS = 30  # A holder only rewrites one small file.


def read_record(path: Path) -> dict[str, Any] | None:
    """Reads a record, or gives None if the file is not one in this format."""
    with suppress(ValueError, RecursionError):
        match record := json.loads(cache.read_entry(path)):
            case {"version": version, "label": str(), "ranges": dict()} if version == VERSION:
                return dict(record)
    return None


def recall(kernel: Schedulable) -> dict[int, Schedule]:
    """Give the kernel the schedules that earlier tuning found, and return them by range.

    Records may be edited by hand, so a schedule that the kernel does not offer is passed over.
    """
    applied: dict[int, Schedule] = {}
    for record in filter(None, [*_records_of_other_code(kernel), read_record(_path(kernel))]):
        for tokens in kernel.token_ranges:
            match record["ranges"].get(str(tokens)):
                case {"schedule": dict(schedule)} if _is_offered(kernel, tokens, schedule):
                    with suppress(UnsupportedError):
                        kernel.set_schedule(tokens, schedule)
                        applied[tokens] = schedule
    return applied


def _records_of_other_code(kernel: Schedulable) -> list[dict[str, Any]]:
    """The records for the same matmuls on the same device, since an upgrade changes code and so keys."""
    if not isinstance(kernel, Searchable):
        return []
    similarity = kernel.similarity
    records = map(read_record, sorted(cache.entries("tuning").keys() - {_path(kernel)}))
    return [each for each in records if each and (each.get("kin"), each.get("sizes")) == similarity]


def recall_model(kernel: object) -> None:
    """Gives a whole model's kernel, if it can be tuned, the schedules that earlier tuning found."""
    if isinstance(kernel, TunableModel):
        if list(filter(None, map(recall, kernel.blocks))):
            kernel.set_schedule(kernel.token_ranges[0], {})
        recall(kernel)


def nearest(kernel: Searchable) -> dict[int, Schedule]:
    """Gives the schedules, by range, from the record of the kernel that is most like this one."""
    kin, sizes = kernel.similarity
    found = []
    for path in cache.entries("tuning").keys() - {_path(kernel)}:
        with suppress(ValueError, LookupError, TypeError, ZeroDivisionError):  # It may have been edited.
            if (record := read_record(path)) and record["kin"] == kin:
                distance = sum(abs(math.log(a / b)) for a, b in zip(sizes, record["sizes"], strict=True))
                schedules = {
                    int(tokens): dict(entry["schedule"]) for tokens, entry in record["ranges"].items()
                }
                found.append((distance, path.name, schedules))
    schedules = min(found)[2] if found else {}
    return {
        n: each for n, each in schedules.items() if n in kernel.token_ranges and _is_offered(kernel, n, each)
    }


def remember(kernel: Schedulable, label: str, results: Iterable[RangeResult]) -> None:
    """Merges results into the record on disk. A fruitless search leaves another process's finds alone."""
    if searched := [result for result in results if result.tried]:
        cache.update("tuning", lambda: _merge(kernel, label, searched))


def _merge(kernel: Schedulable, label: str, results: list[RangeResult]) -> None:
    from filelock import FileLock  # A saved block runs without it.

    path = _path(kernel)
    with FileLock(path.with_name("ffncc.lock"), _LOCK_WAIT_SECONDS):
        record = read_record(path) or {"version": VERSION, "label": label, "ranges": {}}
        if isinstance(kernel, Searchable):
            record["kin"], record["sizes"] = kernel.similarity
        for result in results:
            if result.after != result.before or str(result.tokens) not in record["ranges"]:
                record["ranges"][str(result.tokens)] = {
                    "schedule": result.after,
                    "timed_tokens": result.timed_tokens,
                    "seconds": result.after_seconds,
                    "speedup": round(result.speedup, 3),
                }
        cache.write_entry(path, json.dumps(record, indent=2).encode() + b"\n")


def _path(kernel: Schedulable) -> Path:
    return cache.entry_path("tuning", kernel.tuning_key)


def _is_offered(kernel: Schedulable, tokens: int, schedule: dict[str, object]) -> bool:
    current, choices = kernel.schedule(tokens), kernel.choices(tokens)
    return schedule.keys() == current.keys() and all(
        type(value) is int
        and (isinstance(kernel, Searchable) or value in (current[knob], *choices.get(knob, ())))
        for knob, value in schedule.items()
    )
