"""Evicts the weights that ONNX Runtime has mapped, so that checking an export holds no third copy."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_INTERVAL_SECONDS = 0.02  # A few hundred megabytes of reading.


def _mappings(files: Sequence[Path]) -> list[tuple[int, int]]:
    names = tuple(bytes(file.resolve()) for file in files)
    lines = (line for line in Path("/proc/self/maps").read_bytes().splitlines() if line.endswith(names))
    ranges = (line.split()[0].split(b"-") for line in lines)
    return [(int(start, 16), int(stop, 16)) for start, stop in ranges]


@contextmanager
def kept_out_of_memory(files: Sequence[Path]) -> Iterator[None]:
    """Keeps giving the mapped pages of `files` back to Linux, which reads them again if they are needed."""
    if not files or sys.platform != "linux" or not hasattr(mmap, "MADV_DONTNEED"):
        yield
        return
    mappings, madvise, done = _mappings(files), ctypes.CDLL(None).madvise, threading.Event()

    def release() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            for start, stop in mappings:
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
