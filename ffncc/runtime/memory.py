"""Memory straight from the operating system: page-aligned, zeroed, and given back when dropped."""

import contextlib
import ctypes
import functools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt

from ffncc.support.errors import OutOfMemoryError, UnsupportedError

Bytes = npt.NDArray[np.uint8]

HUGE_PAGE = 2 << 20

_WORTH_SPILLING = 1 << 20


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def address_of(array: npt.NDArray[np.generic]) -> int:
    return array.ctypes.data


def allocate(size: int) -> Bytes:
    """Zeroed memory, in huge pages where they fit: those spare a stream of weights most of its TLB misses."""
    try:
        region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"out of memory: cannot allocate {size / 2**30:.1f} GiB more") from error
    whole = np.frombuffer(region, np.uint8)
    start = -address_of(whole) % HUGE_PAGE
    if size >= HUGE_PAGE:
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return whole[start : start + size]


def spilled(data: Bytes) -> Bytes:
    """A read-only copy of `data` that takes memory only while it is read."""
    return spilled_chunks(len(data), lambda: [data])


def spilled_chunks(size: int, chunks: Callable[[], Iterable[Bytes]]) -> Bytes:
    """A read-only copy of `size` bytes in a file with no name, which takes memory only while it is read.

    Where there is no room for such a file, the copy stays in memory.
    """
    if size >= _WORTH_SPILLING:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.writelines(chunk.data for chunk in chunks())
            file.flush()
            # Python's own mmap would keep a descriptor open for each block.
            map_file = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_size_t] * 6)(("mmap", libc()))
            if (address := map_file(0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)) != -1:
                pages = (ctypes.c_uint8 * size).from_address(address)
                unmap = weakref.finalize(
                    pages, libc().munmap, ctypes.c_void_p(address), ctypes.c_size_t(size)
                )
                unmap.atexit = False  # A daemon thread may still be in a call.
                return np.frombuffer(memoryview(pages).toreadonly(), np.uint8)
    memory, filled = allocate(size), 0
    for chunk in chunks():
        memory[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return memory


def executable(code: bytes) -> Bytes:
    """A copy of `code` that can run and cannot be written."""
    pages = np.frombuffer(mmap.mmap(-1, len(code), mmap.MAP_PRIVATE), np.uint8)
    pages[:] = np.frombuffer(code, np.uint8)
    # On Arm, Linux also brings the instruction cache up to date when a page turns executable.
    start, size = ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(code))
    if libc().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise UnsupportedError("this system does not let a process run generated code; use backend='onnx'")
    return pages
