"""Machines unlike the one that these tests run on: other CPUs, older systems, strict temporary folders."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ffncc
from ffncc.onnxruntime import write_accelerated
from ffncc.runtime.targets import TARGETS
from tests.blocks import make_graph
from tests.onnxruntime.models import assert_same, encoder, opened, plain, residual_block, text


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="needs AVX2")
def test_a_cpu_with_another_layout_repacks_the_weights_of_redone_tokens_too(tmp_path):
    model, x = residual_block(128), np.random.default_rng(0).standard_normal((512, 128), np.float32)
    settings = {"tolerance": 0.05, "sample": {"x": x}, "tokens": 1, "target": "generic"}
    report, _ = write_accelerated(model, tmp_path, also=["avx2"], **settings)
    assert report.error > 1e-4
    x[3, 5] = 1e25
    assert_same(opened(tmp_path), plain(model), {"x": x}, tolerance=0.05)
    assert_same(opened(tmp_path), plain(model), {"x": x[3:4]})


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")
def test_libraries_need_no_glibc_past_2_28(tmp_path):
    ffncc.compile(make_graph("bare")).export_c(tmp_path)
    write_accelerated(encoder(), tmp_path)
    for name in ("libffn.so", "libffncc_ops.so"):
        symbols = subprocess.check_output(["readelf", "-W", "--dyn-syms", tmp_path / name], text=True)
        assert max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols))) <= 28
        assert not re.search("scanf|strto", symbols)  # Newer headers rename these.
    assert "libpthread.so.0" in subprocess.check_output(["readelf", "-d", tmp_path / "libffn.so"], text=True)


def test_a_session_runs_no_code_from_the_temporary_folder(tmp_path, monkeypatch):
    """That folder may be mounted noexec."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session = ffncc.accelerate(encoder())
    assert_same(session, plain(encoder()), text(2, 9))
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert not [line for line in maps if str(tmp_path) in line and "x" in line.split()[1]]


def test_the_next_run_removes_what_a_killed_one_left(tmp_path, monkeypatch):
    onnx.save(encoder(), source := tmp_path / "model.onnx")
    (temporary := tmp_path / "tmp").mkdir()
    script = "import sys, ffncc; ffncc.accelerate(sys.argv[1])"
    # The compiler runs once the weights are in the temporary folder. This one kills its parent.
    environment = os.environ | {"TMPDIR": str(temporary), "CC": "sh -c 'kill -9 $PPID'"}
    assert subprocess.run([sys.executable, "-c", script, source], env=environment).returncode == -9
    assert list(temporary.rglob("*.data"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    ffncc.accelerate(source)
    assert not list(temporary.rglob("*.data")) and not list(temporary.glob(".*.partial"))
