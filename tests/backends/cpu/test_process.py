"""The kernels as guests in someone else's process."""

import ctypes
import gc
import os
import platform
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ffncc
from ffncc.ir.reference import evaluate
from ffncc.runtime.targets import CPUID_BITS, host_features
from ffncc.support import machine
from ffncc.support.machine import cpu_quota
from ffncc_backends.tvm.cpu.program import TOKEN_RANGES
from tests.backends.cpu.kernels import D_FF, D_MODEL, kernel_for
from tests.blocks import make_graph, make_inputs, worst_error

PRELUDE = f"""
import os, sys, time, numpy as np, ffncc
from tests.blocks import make_graph, make_inputs
graph = make_graph("transformer", {D_MODEL}, {D_FF})
x, _ = make_inputs(graph, 300)
tasks = lambda: len(os.listdir("/proc/self/task"))
"""


def run_script(body, **environment):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(body)]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=env, cwd=Path(__file__).parents[3]
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(scope="module")
def block():
    graph = make_graph("transformer", D_MODEL, D_FF)
    return ffncc.compile(graph, threads=2), make_inputs(graph, 300)[0]


def test_a_forked_child_gets_the_same_bits_from_threads_of_its_own():
    out = run_script("""
        f = ffncc.compile(graph, threads=2)
        y = f(x)
        if (child := os.fork()) == 0:
            print(np.array_equal(f(x), y), tasks(), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], np.array_equal(f(x), y))
    """)
    assert out == ["True", "2", "0", "True"]


def test_eight_callers_at_once_get_right_answers_and_no_more_threads(block):
    f, x = block
    expected, before = f(x), thread_count()
    with ThreadPoolExecutor(8) as callers:
        same = callers.map(lambda i: np.array_equal(f(x[i:]), expected[i:]), range(200))
        assert all(same)
        assert thread_count() <= before + 8


def test_threads_fit_the_affinity_mask_and_leave_it_alone():
    out = run_script("""
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        ffncc.compile(graph)(x)
        print(tasks(), os.sched_getaffinity(0) == core)
    """)
    assert out == ["1", "True"]


@pytest.mark.parametrize("is_narrowed", [False, True])
def test_openmps_pinning_does_not_cost_the_pool_its_cores(is_narrowed):
    script = f"""
        if {is_narrowed}:
            os.sched_setaffinity(0, {{max(os.sched_getaffinity(0))}})
        given, threads = os.sched_getaffinity(0), ffncc.compile(graph).kernel.threads
        import torch
        if os.fork() == 0:  # A child has only the threads that its own pool starts.
            pinned, f = os.sched_getaffinity(0), ffncc.compile(graph)
            f(x)
            pool = [int(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
            print(f.kernel.threads == threads == len(pool) + 1, os.sched_getaffinity(0) == pinned)
            print(all(os.sched_getaffinity(task) == given for task in pool), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(script, OMP_PROC_BIND="true") == ["True"] * 3


def test_functions_with_different_thread_counts_share_one_pool():
    out = run_script("""
        mask = os.sched_getaffinity(0)
        results = []
        for threads in (1, 4, 2, 4):
            results.append(ffncc.compile(graph, threads=threads)(x).tobytes())
            print(tasks())
        print(len(set(results)), os.sched_getaffinity(0) == mask)
    """)
    assert out == ["1", "4", "4", "4", "1", "True"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000"}, float("inf")),
        (
            "3:cpu,cpuacct:/job\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


def test_idle_threads_stop_using_the_cpu():
    [milliseconds] = run_script("""
        f = ffncc.compile(graph, threads=2)
        f(x)
        before = time.process_time()
        time.sleep(0.5)
        print(1e3 * (time.process_time() - before))
    """)
    assert float(milliseconds) < 20  # CPU time, which a busy machine does not stretch.


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads the x86 floating-point environment")
def test_the_callers_floating_point_state_is_neither_used_nor_changed():
    graph = make_graph("bare")
    kernel, x = kernel_for(graph), make_inputs(graph, 4)[0] * np.float32(1e-39)
    exact = evaluate(graph, x)
    libm, saved, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    state[:] = saved
    state[7] = flushing = 0x9FC0  # MXCSR: subnormals count as zero, and no flag is raised.
    libm.fesetenv(state)
    y = kernel(x)[0]
    libm.fegetenv(state)
    libm.fesetenv(saved)
    assert state[7] == flushing
    assert worst_error(y, exact) < 1e-4


def test_compiling_needs_no_c_compiler_and_keeps_tvm_out_of_the_process(tmp_path):
    out = run_script(
        'ffncc.compile(graph)(x); print({"tvm", "tvm_ffi", "torch", "onnx"} & set(sys.modules))',
        PATH="",
        FFNCC_CACHE_DIR=str(tmp_path),
    )
    assert out == ["set()"]


def test_a_worker_that_went_away_is_started_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FFNCC_CACHE_DIR", str(tmp_path))
    ffncc.compile(make_graph("linear", 3, 4))
    children = [
        pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()
    ]
    workers = [pid for pid in children if b"tvm.cpu.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    assert workers
    for pid in workers:
        os.kill(int(pid), signal.SIGKILL)
    assert ffncc.compile(make_graph("linear", 3, 5)).report.error < 1e-6


def test_many_calls_and_compiles_leave_memory_and_threads_flat():
    graph = make_graph("bare")
    f, token = ffncc.compile(graph), np.ones((1, 24), np.float32)

    def work(calls, compiles):
        for _ in range(calls):
            f(token)
        for _ in range(compiles):
            ffncc.compile(graph)
        gc.collect()
        return resident_bytes(), thread_count()

    (memory, threads), (later_memory, later_threads) = work(1000, 50), work(400_000, 300)
    assert later_threads <= threads
    assert later_memory - memory < 4 << 20


def test_scratch_memory_does_not_grow_with_the_token_count(block):
    f, x = block
    many = np.tile(x, (200, 1))
    f(many[:2048])
    before = resident_bytes()
    y = f(many)
    assert resident_bytes() - before < y.nbytes + (8 << 20)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compares with Linux's x86 flags")
def test_cpuid_agrees_with_linux():
    flags = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    reported = {flag.replace("_", "") for flag in flags.split()}
    assert host_features() == {name for name in CPUID_BITS if name.replace("-", "") in reported}


def test_a_huge_call_returns_to_python_between_pieces_so_that_ctrl_c_is_seen():
    f, launches = ffncc.compile(make_graph("linear", 3, 4), threads=2), []
    many = np.random.default_rng(0).standard_normal((3 << 20, 3), np.float32)
    expected = f(many[-100:])
    f.kernel.set_schedule(TOKEN_RANGES[-1], {"threads": 2})  # Only a team of several threads is borrowed.

    @ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p)
    def parallel(work, job):
        launches.append(job)
        work(job)

    f.kernel.borrow_threads(ctypes.cast(parallel, ctypes.c_void_p).value)
    assert f(many)[-100:].tobytes() == expected.tobytes() and len(launches) > 1


def test_a_borrowed_team_is_asked_for_whole_and_its_spare_threads_do_nothing(block):
    (f, x), asked = block, []
    expected = f(x)

    @ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p, ctypes.c_uint)
    def parallel(work, job, team):
        asked.append(team)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(work, [job] * 16))

    f.kernel.borrow_threads(ctypes.cast(parallel, ctypes.c_void_p).value)
    try:
        assert f(x).tobytes() == expected.tobytes() and asked == [0]
    finally:
        f.kernel.borrow_threads(0)


def test_a_cores_second_hardware_thread_is_not_counted(monkeypatch):
    siblings = {f"cpu{n}": f"{n},{n + 8}" for n in range(9000, 9003)}
    siblings |= {"cpu9008": "9000,9008", "cpu9009": "9001,9009"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {int(name[3:]) for name in siblings})
    monkeypatch.setattr(machine, "cpu_quota", lambda: 64)
    read = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path: siblings.get(path.parent.parent.name) or read(path))
    assert (machine.allowed_threads(), machine.default_threads()) == (5, 3)
