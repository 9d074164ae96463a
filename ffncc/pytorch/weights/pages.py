"""Drops the pages of mapped files from resident memory, without changing their values."""

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

# Bits of an entry in /proc/self/pagemap; Documentation/admin-guide/mm/pagemap.rst in Linux.
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def unmap_file_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Drops these tensors' pages. transformers maps a checkpoint whole, and any one tensor keeps it."""
    for tensor in tensors:
        if tensor.is_cpu and not (storage := tensor.untyped_storage()).resizable():
            unmap_pages(storage.data_ptr(), storage.nbytes())


def unmap_pages(address: int, size: int) -> None:
    """Drops a range's pages, if its file can supply every one of them again.

    MADV_DONTNEED would lose a write to a private mapping, and only the page map tells of one. MADV_PAGEOUT
    loses nothing, but it empties the page cache too, and skips files that the process may not write.
    """
    first = -(-address // mmap.PAGESIZE)
    count = max(0, (address + size) // mmap.PAGESIZE - first)
    with suppress(FileNotFoundError, PermissionError), Path("/proc/self/pagemap").open("rb") as table:
        table.seek(8 * first)
        entries = np.frombuffer(table.read(8 * count), np.uint64)
        held = entries[entries & (_PRESENT | _SWAPPED) != 0]
        if len(held) and (held & _FROM_FILE).all():
            span = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
