"""Detects other work on the machine, which makes a schedule's times meaningless."""

import hashlib
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ffncc.support.machine import given_cores

_REFERENCE = bytes(1 << 20)  # Hashing it takes a millisecond or two, and lets go of the GIL.
_SLOWER = 1.5  # than the reference's best
_LOST_SHARE = 0.2  # of the reference's time, spent off its core
_SPARE_CORES = 0.35  # that others may use of those which the kernel needs
_SHORTEST_WINDOW = 0.1  # seconds. Linux counts busy time in hundredths.


@dataclass(frozen=True)
class _Reading:
    wall: float
    own: float
    busy: float


class LoadMonitor:
    """Tells whether other work disturbed a trial of a kernel on `threads` of this machine's cores."""

    def __init__(self, threads: int) -> None:
        self.cores = given_cores()
        self.threads = min(threads, len(self.cores))
        self.best = math.inf
        self.first = self._read()

    def begin(self) -> None:
        """Starts a trial. What ran before it, such as a build, does not count."""
        self.first = self._read()

    def was_calm(self) -> bool:
        """Whether the kernel has had its cores to itself since `begin`."""
        return self._others_cores() <= len(self.cores) - self.threads + _SPARE_CORES and any(
            self._reference_is_usual() for _ in range(3)
        )

    def _others_cores(self) -> float:
        """The number of cores that other processes, or other virtual machines, kept busy."""
        first = self.first
        time.sleep(max(0, first.wall + _SHORTEST_WINDOW - time.monotonic()))
        last = self._read()
        return (last.busy - first.busy - (last.own - first.own)) / (last.wall - first.wall)

    def _read(self) -> _Reading:
        ticks = 0
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name[3:].isdigit() and name.startswith("cpu") and int(name[3:]) in self.cores:
                user, nice, system, _, _, *interrupts_and_steal = map(int, counts[:8])
                ticks += user + nice + system + sum(interrupts_and_steal)
        return _Reading(time.monotonic(), time.process_time(), ticks / os.sysconf("SC_CLK_TCK"))

    def _reference_is_usual(self) -> bool:
        with ThreadPoolExecutor(self.threads) as pool:
            wall, lost = map(max, zip(*pool.map(_reference, range(self.threads)), strict=True))
        self.best = min(self.best, wall)
        return bool(wall <= _SLOWER * self.best and lost <= _LOST_SHARE)


def _reference(_: int) -> tuple[float, float]:
    """Times a fixed job, and gives its seconds and the share of them in which its thread did not run."""
    start, own = time.perf_counter(), time.thread_time()
    hashlib.sha256(_REFERENCE)
    wall = time.perf_counter() - start
    return wall, 1 - (time.thread_time() - own) / wall
