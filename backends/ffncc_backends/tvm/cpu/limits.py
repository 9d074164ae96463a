"""Measures this machine's peak arithmetic rates and memory bandwidth."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ffncc.backend import Limits
from ffncc.runtime.image import LoadedImage
from ffncc.runtime.memory import address_of, allocate
from ffncc.runtime.targets import find_target
from ffncc.support.errors import UnsupportedError
from ffncc.support.machine import default_threads
from ffncc_backends.tvm.cpu.builder import limits_image

_STREAMED_BYTES = 1 << 30  # well past any last-level cache
# On a shared core, many short passes are likelier to include an undisturbed one than a few long ones.
_TURNS = 1 << 20  # a few milliseconds
_PIECES = 8  # A pass reads one piece of the memory, and the next pass the next.
_AMX_FLOPS_A_TURN = 4 * 2 * 16 * 16 * 32


class Meter:
    """Times the peak loops. It keeps the memory that it streams, so repeated measurements are quick."""

    def __init__(self, target: str = "native", threads: int | None = None) -> None:
        self.target, self.threads = find_target(target), threads or default_threads()
        if not self.target.runs_here:
            raise UnsupportedError(
                f"this CPU does not run {self.target.name}, so its limits cannot be measured"
            )
        self.image = LoadedImage(limits_image(self.target))
        self.piece = _STREAMED_BYTES // _PIECES // self.threads // 4096 * 4096
        self.memory = allocate(_PIECES * self.threads * self.piece)
        self.starts = itertools.cycle(range(0, len(self.memory), self.threads * self.piece))
        self.memory[:] = 0x3C  # Ordinary numbers as float32 and as bfloat16, and pages of their own.

    def measure(self, seconds: float) -> Limits:
        """Measures each limit for about `seconds`."""
        target, rate = self.target, partial(self._best_rate, seconds)
        return Limits(
            rate("fma", _TURNS) * 2 * target.lanes * target.tile_rows * target.tile_vectors,
            rate("amx", _TURNS // 4) * _AMX_FLOPS_A_TURN if target.has("amx-tile") else None,
            rate("read", self.piece),
        )

    def _best_rate(self, seconds: float, name: str, amount: int) -> float:
        function, count = self.image.function(name, 2), self.threads
        together = threading.Barrier(count)

        def run(offset: int) -> tuple[float, float]:
            together.wait()
            start = time.perf_counter()
            function(address_of(self.memory) + offset, amount)
            return start, time.perf_counter()

        with ThreadPoolExecutor(count) as pool:
            passes: list[list[tuple[float, float]]] = []
            deadline = time.perf_counter() + seconds
            while not passes or time.perf_counter() < deadline:
                first = next(self.starts) if name == "read" else 0
                passes.append(list(pool.map(run, range(first, first + count * self.piece, self.piece))))
        return count * amount / min(max(end for _, end in p) - min(start for start, _ in p) for p in passes)
