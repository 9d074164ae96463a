"""Making the memory of replaced weights leave the process, which dropping them does not do."""

import ctypes
import gc
import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

# Bits of an entry in /proc/self/pagemap; Documentation/admin-guide/mm/pagemap.rst in Linux.
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def unmap_file_pages(tensors: Iterable[torch.Tensor]) -> None:
    """transformers maps a checkpoint whole, so its pages stay while any one tensor lives.

    Only pages that the file can supply again are dropped: the tensors keep their values.
    """
    with suppress(FileNotFoundError, PermissionError), Path("/proc/self/pagemap").open("rb") as table:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if not tensor.is_cpu or storage.resizable():
                continue
            first = -(-storage.data_ptr() // mmap.PAGESIZE)
            count = max(0, (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first)
            table.seek(8 * first)
            entries = np.frombuffer(table.read(8 * count), np.uint64)
            held = entries[entries & (_PRESENT | _SWAPPED) != 0]
            if len(held) and (held & _FROM_FILE).all():
                span = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
                ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed blocks that lie between live ones."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
