"""Runs kernels on PyTorch's own OpenMP team, so that two pools never spin against each other."""

import ctypes
from functools import cache

import torch

from ffncc.support.machine import after_fork

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


after_fork(_note_fork)


@cache
def team_address() -> int | None:
    """Finds the `GOMP_parallel` that PyTorch's operations call. Intel's and LLVM's runtimes have one too."""
    if not torch._C.has_openmp:
        return None
    # The linker's order: the global scope, where a preloaded runtime wins, then PyTorch's own libraries.
    for library in (None, torch._C.__file__):
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def team_size(wanted: int | None) -> int:
    """Gives the thread count. A forked child gets one, as GNU OpenMP would wait for ever for the others."""
    return 1 if _forked else wanted or torch.get_num_threads()
