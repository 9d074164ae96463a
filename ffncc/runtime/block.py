"""A block's machine code and packed weights, and the kernel that calls them."""

import ctypes
import dataclasses
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from ffncc.runtime import abi
from ffncc.runtime.image import Image, LoadedImage
from ffncc.runtime.memory import Bytes, address_of, allocate
from ffncc.runtime.pool import SPARE_SCRATCH, shared_pool, take_scratch
from ffncc.runtime.targets import Target, host_features
from ffncc.support.arrays import FLOAT32, Ports
from ffncc.support.errors import UnsupportedError

# Long enough for a sleeping thread to be running again.
WAKING_SECONDS = 2e-4
# A long call goes in pieces of so many tokens times bytes of weights, under a second, for Ctrl-C's sake.
_WORK_AT_ONCE = 1 << 37
_TOKENS_AT_ONCE = (1024, 1 << 20)

Floats = npt.NDArray[np.float32]
CopyTable = npt.NDArray[np.int64]  # a row for each `abi.Copy`


@dataclass(frozen=True)
class Build:
    """All that a block or a model needs to run on one target: in this process, from a file, or from C."""

    target: Target
    image: Image
    ports: Ports
    weights: Bytes
    cold_weights: Bytes
    shared_scratch: int  # bytes
    thread_scratch: int  # bytes more for each thread
    settings: tuple[int, ...]  # the schedules, as the code reads them
    description: dict[str, str]  # the schedules, as lines for the report


def repacked(build: Build, copies: CopyTable, hot: Bytes, cold: Bytes) -> Build:
    """`build` with new weights in its own layout, which its code fills from the stored `hot` and `cold`."""
    own = allocate(len(build.weights)), allocate(len(build.cold_weights))
    memories, image = struct.pack("4P", *map(address_of, (hot, cold, *own))), LoadedImage(build.image)
    image.function("ffncc_repack", 3)(address_of(copies), len(copies), memories)
    return dataclasses.replace(build, weights=own[0], cold_weights=own[1])


# NumPy's C ABI puts an array's data pointer right after its object header. Reading it there takes a
# tenth of the time of `array.ctypes`, which would be most of a call on a tiny block.
_pointer_at, _DATA_OFFSET = ctypes.c_size_t.from_address, object.__basicsize__


def data_pointer(array: npt.NDArray[np.generic]) -> int:
    return _pointer_at(id(array) + _DATA_OFFSET).value


class NativeCode:
    """A `Build` in this process: its loaded code, its record, and the threads that run it."""

    def __init__(self, build: Build, threads: int) -> None:
        self.threads, self._borrowed = threads, 0
        self._record = np.zeros(abi.BlockField.SETTINGS, np.int64)
        self.use(build)

    def use(self, build: Build) -> None:
        """Switches to other code or settings for the same block. No call may be running."""
        self.build, self._record = (
            build,
            np.array([*self._record[: abi.BlockField.SETTINGS], *build.settings]),
        )
        self._address = address_of(self._record)
        for name in ("loaded", "_entry", "_image"):
            vars(self).pop(name, None)

    @property
    def runs_here(self) -> bool:
        return self.build.target.runs_here

    @property
    def where(self) -> str:
        return f"{self.build.target.name}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def redone(self) -> int:
        return int(self._record[abi.BlockField.REDONE])

    def describe(self) -> dict[str, str]:
        return {"target": self.where} | self.build.description

    def borrow_threads(self, parallel: int) -> None:
        """Run on another runtime's threads, through its function with GOMP_parallel's signature.

        0 goes back to ffncc's own.
        """
        self._record[abi.BlockField.BORROWED] = self._borrowed = parallel

    @cached_property
    def loaded(self) -> LoadedImage:
        build = self.build
        if not build.target.runs_here:
            missing = ", ".join(sorted(set(build.target.features) - host_features()))
            raise UnsupportedError(
                f"this code was built for {build.target.name}, and this CPU lacks "
                f"{missing or build.target.machine}; run it on such a CPU, or compile it with target='native'"
            )
        # Threads that call for the first time at once may each get here. All must use one image.
        image: LoadedImage = vars(self).setdefault("_image", LoadedImage(build.image))
        self._pool = shared_pool()
        self._record[abi.BlockField.WORK] = image.address("ffncc_work")
        self._record[abi.BlockField.POOL] = self._pool.address
        self._record[abi.BlockField.WEIGHTS] = address_of(build.weights)
        self._record[abi.BlockField.COLD_WEIGHTS] = address_of(build.cold_weights)
        return image

    @cached_property
    def _entry(self) -> Callable[..., None]:
        return self.loaded.function("ffncc_run", 5)

    def _enter(self, ports: bytes, count: int, more_scratch: int = 0) -> None:
        """Calls `ffncc_run`. The call gets `more_scratch` bytes beyond what the build states."""
        entry, build, threads = self._entry, self.build, self.threads
        if self._pool.threads < threads and not self._borrowed:
            self._pool.grow(threads, self.loaded)
        scratch = take_scratch(build.shared_scratch + threads * build.thread_scratch + more_scratch)
        entry(self._address, ports, count, threads, scratch[1])
        SPARE_SCRATCH.append(scratch)


class NativeBlock(NativeCode):
    """A kernel that runs a block's `Build` in this process."""

    def __init__(self, build: Build, threads: int) -> None:
        self._widths = (*build.ports.inputs.values(), *build.ports.outputs)
        self._pack = struct.Struct(f"{len(self._widths)}P").pack
        self._piece = int(np.clip(_WORK_AT_ONCE // len(build.weights), *_TOKENS_AT_ONCE))
        super().__init__(build, threads)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a compiled block cannot be pickled or copied; use f.save and load_compiled")

    def run(self, ports: Sequence[int], tokens: int) -> None:
        """Runs on the addresses of contiguous float32 rows: the inputs, then outputs that overlap nothing."""
        if tokens > self._piece:
            for first in range(0, tokens, self._piece):
                starts = [port + 4 * width * first for port, width in zip(ports, self._widths, strict=True)]
                self.run(starts, min(self._piece, tokens - first))
        else:
            self._enter(self._pack(*ports), tokens)

    def __call__(self, *inputs: Floats) -> list[Floats]:
        tokens, outputs, ports = len(inputs[0]), [], []
        for rows in inputs:
            ports.append(_pointer_at(id(rows) + _DATA_OFFSET).value)
        for width in self.build.ports.outputs:
            outputs.append(rows := np.empty((tokens, width), FLOAT32))
            ports.append(_pointer_at(id(rows) + _DATA_OFFSET).value)
        self.run(ports, tokens)
        return outputs

    def time_cold(self, *inputs: Floats) -> float:
        """Seconds for one call as a model makes it: the weights in memory only, and the threads awake."""
        self.loaded.function("ffncc_evict", 2)(address_of(self.build.weights), len(self.build.weights))
        self.loaded.function("ffncc_wake", 1)(self._pool.address)
        start = time.perf_counter() + WAKING_SECONDS
        while time.perf_counter() < start:
            pass
        self(*inputs)
        return time.perf_counter() - start
