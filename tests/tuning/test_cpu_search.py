"""The tuner with real CPU kernels. Times are made up, so that nothing here depends on the machine's load."""

import json
import subprocess
import sys
import time

import pytest

import ffncc
from ffncc import cache
from ffncc.support import machine
from ffncc.tuning import tune, tuner
from ffncc.tuning.load_monitor import LoadMonitor
from ffncc_backends.tvm.cpu.schedule import is_valid
from tests.backends.cpu.kernels import D_FF, D_MODEL, kernel_for
from tests.blocks import make_graph, make_inputs

# Where release 0.1.0 kept each block's record, for avx2 and two threads on "a CPU".
RELEASED = {
    "transformer": "9898e7afc216dce638c13ad504d06fc7.ffncc.json",
    "llama": "3427875aa6cff9c8edd903dc4c6c296d.ffncc.json",
    "gpt_oss": "bfa802519637fe72670017f5884ed0d2.ffncc.json",
}


@pytest.fixture(autouse=True)
def own_records(monkeypatch, tmp_path):
    """Builds stay shared, and records are this test's own."""
    builds = cache.directory() / "builds"
    builds.mkdir(parents=True, exist_ok=True)
    (tmp_path / "builds").symlink_to(builds)
    monkeypatch.setenv("FFNCC_CACHE_DIR", str(tmp_path))


def searched(kernel, cost, trials):
    """Tunes one token on a clock that each timing advances by one."""
    now = [0]

    def timer(_):
        now[0] += 1
        return cost(kernel.schedule(1))

    return tune(kernel, trials, lambda _: True, tokens=1, timer=timer, clock=lambda: now[0]).ranges[0]


def test_a_tile_that_wins_is_built_kept_saved_and_changes_no_bit(tmp_path):
    graph = make_graph("transformer", D_MODEL, D_FF)
    f, x = ffncc.compile(graph, threads=1), make_inputs(graph, 1)[0]
    before, code = f(x), f.kernel.build.image.code
    result = searched(f.kernel, lambda schedule: 2 - (schedule["1.distance"] == 256), 120)
    assert result.after["1.distance"] == 256 and result.speedup == 2
    later = ffncc.compile(graph, threads=1)
    later.save(tmp_path / "tuned.ffn")
    loaded = ffncc.load_compiled(tmp_path / "tuned.ffn")
    assert loaded.kernel.build.image.code == f.kernel.build.image.code != code
    assert loaded(x).tobytes() == before.tobytes()


def test_the_search_starts_from_the_nearest_shapes_record_and_from_the_default():
    odd = {"0.tasks_per_thread": 7, "1.tasks_per_thread": 5}

    def cost(schedule):
        return 2 - (odd.items() <= schedule.items())

    near = kernel_for(make_graph("bare"))
    near.set_schedule(1, odd)
    searched(near, cost, 10)
    assert searched(kernel_for(make_graph("transformer", D_MODEL, D_FF)), cost, 30).speedup == 2
    usual = kernel_for(make_graph("bare")).schedule(1)
    assert searched(near, lambda schedule: 2 - (schedule == usual), 50).after == usual


@pytest.mark.parametrize("tokens", [1, 16, 192, 1024])
def test_every_move_fits_in_registers_and_memory(tokens):
    kernel = kernel_for(make_graph("gpt_oss", D_MODEL, D_FF))
    present = kernel.schedule(tokens)
    moves = kernel.moves(tokens, present)
    assert len(moves) > 20
    assert all(is_valid(kernel.program, present | move, kernel.program.operands) for move in moves)


def test_nothing_is_recorded_on_a_disturbed_machine_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(tuner.LoadMonitor, "was_calm", lambda _: False)
    graph = make_graph("bare")
    usual = ffncc.compile(graph).kernel.schedule(1)
    f = ffncc.compile(graph, tune=3, tokens=1)
    assert "busy with other work, so nothing was recorded" in str(f.report)
    assert f.kernel.schedule(1) == usual and not cache.entries("tuning")


def test_the_monitor_sees_a_process_that_takes_a_core_which_the_kernel_needs():
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            busy.stdout.readline()
            monitor = LoadMonitor(10**6)
            time.sleep(0.3)
            assert not monitor.was_calm()
        finally:
            busy.kill()


@pytest.mark.parametrize("form", RELEASED)
def test_a_record_of_the_first_release_still_applies(form, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "identity", lambda: ["a CPU"])
    schedule = {"threads": 1, "tasks_per_thread": 4, "prefetch": 1, "tile_rows": 6, "block_rows": 64}
    record = {"version": 1, "label": form, "ranges": {"192": {"schedule": schedule}}}
    (tmp_path / "tuning").mkdir()
    cache.write_entry(tmp_path / "tuning" / RELEASED[form], json.dumps(record).encode())
    found = ffncc.compile(make_graph(form, D_MODEL, D_FF), threads=2, target="avx2").kernel.schedule(192)
    assert [found[knob] for knob in ("threads", "0.block_rows", "1.tasks_per_thread", "1.tile_rows")] == [
        1,
        64,
        4,
        6,
    ]
