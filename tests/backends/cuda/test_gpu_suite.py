"""The GPU suite's folder, and its program, rehearsed on the emulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ffncc
from ffncc import emit
from ffncc.bench import gpu_suite
from ffncc.bench.gpu import program
from ffncc.bench.suite import shape_spec
from tests.backends.cuda.rehearsal import steps as fake


def test_it_checks_first_carries_on_past_a_crash_races_and_resumes(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_suite, "CHECKS", {"check": shape_spec("swiglu:8x16:bfloat16")})
    assert gpu_suite.main([str(tmp_path), "--arch", "sm_86", "--shapes", "swiglu:8x16"]) == 0
    environment = {name: value for name, value in os.environ.items() if name != "FFNCC_CACHE_DIR"}
    site = Path(__file__).with_name("rehearsal")
    environment |= {"PYTHONPATH": str(site), "EMULATOR": str(emulator.folder), "TILES": "1"}

    def run(*options, **variables):
        options = ("--tokens", "1", "9", "--tune", "0.1", "--rounds", "2", "--json", "cells.json", *options)
        command = [sys.executable, emit.PROGRAM, *options]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    first = run(CRASH_IN="dlpack")
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    failed = {
        name: step.get("traceback", step["detail"])
        for name, step in steps.items()
        if step["status"] != "passed"
    }
    assert list(failed) == ["check: dlpack"] and first.returncode == 1, (failed, first.stderr)
    assert [name.split(": ")[1] for name in steps] == [
        *["numbers", "dlpack", "streams", "graphs", "host time", "saved", "accelerate", "accelerate"],
        *["numbers", "race at 1 tokens", "race at 9 tokens"] * 2,
    ]
    assert "replaced layers.second: norm" in steps["bfloat16: accelerate"]["detail"]

    cells = json.loads((tmp_path / "cells.json").read_text())
    assert [(c["dtype"], c["tokens"]) for c in cells] == [
        (d, t) for d in ("bfloat16", "float32") for t in (1, 9)
    ]
    for cell in cells:
        assert (
            3 <= round(1 / cell["ratio"]) <= 5
        )  # The clock ticks once for PyTorch, and for each launch of ours.
        assert max(cell["errors"].values()) < (1e-5 if cell["dtype"] == "float32" else 3e-2)
    assert first.stdout.count("torch.compile over ffncc: geometric mean") == 4  # each dtype, median and best

    second = run("--retry")
    assert second.returncode == 0 and second.stdout.count("passed ") == 1, second.stdout + second.stderr
    assert "14 steps passed, 0 failed" in second.stdout and "geometric mean" in second.stdout


def test_the_small_blocks_cover_each_dtype_and_experts():
    graphs = [ffncc.load(spec) for spec in gpu_suite.CHECKS.values()]
    assert {graph.matmuls[-1].w.storage for graph in graphs} == {"float32", "bfloat16", "float16"}
    assert any(graph.matmuls[-1].route for graph in graphs)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The program, with steps that only sleep for their `tokens`."""
    monkeypatch.setattr(program, "perform", fake.sleep)
    monkeypatch.setattr(program, "list_steps", lambda _, tokens, *rest: {f"nap {n}": (n,) for n in tokens})
    return lambda options: (program.main([str(tmp_path), *options.split()]), capsys.readouterr())


def test_a_step_that_hangs_is_stopped_and_the_next_one_runs(run, monkeypatch):
    monkeypatch.setattr(program, "STEP_SECONDS", 4)
    status, printed = run("--tokens 600000 1")
    assert status == 1 and "stopped after 4 s" in printed.out and "passed nap 1:" in printed.out


def test_a_step_that_the_deadline_cuts_short_is_left_for_the_next_run(run):
    status, printed = run("--tokens 1 600000 --minutes 0.06")
    assert status == 3 and "1 steps passed, 0 failed and 1 are still to do" in printed.out


def test_two_blocks_whose_results_would_mix_are_refused(tmp_path, capsys):
    for folder in (folders := [tmp_path / "a" / "out", tmp_path / "b" / "out"]):
        folder.mkdir(parents=True)
        (folder / emit.BLOCK).touch()
    assert program.main(list(map(str, folders))) == 2 and "are named out" in capsys.readouterr().err


def test_a_file_of_someone_elses_is_not_taken_for_results(run, tmp_path):
    (tmp_path / "results.json").write_text("[1]")
    status, printed = run("--tokens 1")
    assert (
        status == 2 and "holds no results" in printed.err and (tmp_path / "results.json").read_text() == "[1]"
    )
