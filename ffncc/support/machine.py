"""This machine's CPU and memory, and how much of them the process may use."""

import ctypes
import functools
import math
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
COMMON_L2_BYTES = 512 << 10  # For a machine that does not say, or is not this one.

Names = tuple[str, ...]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _limits(controller: str, old: Names, new: Names, root: Path, membership: Path) -> Iterator[list[str]]:
    """The words in each enclosing cgroup's files, which have `old` names in version 1 and `new` in 2."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for folder in (root / controllers / level for level in (inner, *inner.parents)):
            yield " ".join(_read(folder / name) for name in (old if controllers else new)).split()


def cpu_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The cores' worth of time that the tightest enclosing cgroup allows."""
    limits = _limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",), root, membership)
    quotas = (int(words[0]) / int(words[1]) for words in limits if len(words) == 2 and words[0].isdigit())
    return min(quotas, default=math.inf)


def given_cores() -> set[int]:
    """The CPUs that the process was given: the calling thread's, unless OpenMP has pinned that thread.

    With OMP_PROC_BIND set, GNU OpenMP splits the process's CPUs into places as PyTorch loads it, and pins
    the importing thread to the first.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own, places = os.sched_getaffinity(0), _openmp_places()
    return own.union(*places) if places[:1] == [own] else own


def _openmp_places() -> list[set[int]]:
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return []
    places = []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


@contextmanager
def on_given_cores() -> Iterator[None]:
    """Lets threads that start inside run on all of `given_cores`, and then restores the caller's mask."""
    if not hasattr(os, "sched_getaffinity") or (own := os.sched_getaffinity(0)) == given_cores():
        yield
        return
    os.sched_setaffinity(0, given_cores())
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def allowed_threads() -> int:
    return max(1, int(min(len(given_cores()), cpu_quota())))


def allowed_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The bytes of memory that the machine and the cgroups allow. Past them Linux kills the process."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    limits = _limits("memory", ("memory.limit_in_bytes",), ("memory.max",), root, membership)
    return min([machine, *(int(word) for words in limits for word in words if word.isdigit())])


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep the blocks that lie between live ones."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def after_fork(in_child: Callable[[], object]) -> None:
    """Registers a function to run in a forked child, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def default_threads() -> int:
    """Counts the physical cores that the process may use. A second thread adds no arithmetic."""
    return min(allowed_threads(), len(set(map(_siblings, given_cores()))))


@functools.cache
def _siblings(cpu: int) -> str:
    return _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


@functools.cache
def identity() -> list[str]:
    """The CPU's make and model, and its cache size."""
    keys = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    first = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    return [*(line for line in first.splitlines() if line.startswith(keys)), str(l2_bytes())]


def cpu_name() -> str:
    """The CPU as its maker names it, to go beside a measurement."""
    named = (line.partition(":")[2].strip() for line in identity() if line.startswith("model name"))
    return next(named, platform.machine())


@functools.cache
def cache_bytes() -> dict[int, int]:
    """The size of each level of cache, as far as the system says. Level 1 is the data cache."""
    return {
        int(_read(cache / "level")): int(size[:-1]) << 10
        for cache in (_CPUS / "cpu0/cache").glob("index*")
        if (size := _read(cache / "size").strip()).endswith("K")
        and "Instruction" not in _read(cache / "type")
    }


def l2_bytes() -> int:
    return cache_bytes().get(2, COMMON_L2_BYTES)
