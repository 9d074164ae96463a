"""Kernels built straight from the backend, with a chosen precision and no check in between."""

import ctypes
import mmap

import numpy as np
import pytest

from ffncc.ir import Format, Precision
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.quantize import Rounding
from ffncc.runtime.memory import address_of, libc
from ffncc.runtime.targets import TARGETS, find_target
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from tests.backends.cpu import emulation

RUNNABLE = [name for name, target in TARGETS.items() if target.runs_here]
# Wider x86 targets are tested on AVX2, with their own instructions done in software.
TESTABLE = [name for name, target in TARGETS.items() if target.runs_here or emulation.can_run(target)]
INT16, INT8 = (Precision(Format(kind), Format(kind)) for kind in ("int16", "int8"))
INT4 = Precision(Format("int8"), Format("int4"))

# Prime, past one group of every format, and large enough for AMX.
D_MODEL, D_FF = 101, 557


def guarded(size, at_end):
    """Bytes that touch an unreadable page at one end, and come near one at the other."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, pages + mmap.PAGESIZE):
        assert libc().mprotect(ctypes.c_void_p(address_of(memory) + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - size) * at_end
    return memory[start : start + size]


def planned(graph, precision=None):
    names = {matmul.w.name for matmul in graph.matmuls}
    groups = [tuple(name for name in ("gate", "up") if name in names), ("down",)]
    return run_passes(
        graph, pipeline(roundings=[Rounding(group, precision) for group in groups if group and precision])
    )[-1].graph


def runnable(target):
    found = find_target(target)
    if found.name not in TESTABLE:
        pytest.skip(f"this CPU does not run {target}")
    return found if found.runs_here else emulation.emulated(found)


def kernel_for(graph, target="native", precision=None, threads=2):
    return CpuKernel(planned(graph, precision), runnable(target), threads)
