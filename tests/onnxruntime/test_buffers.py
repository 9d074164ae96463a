"""Buffers that a caller binds, and files that change under a running session."""

import shutil

import numpy as np
import onnxruntime as ort
import pytest

import ffncc
from tests.onnxruntime.models import WIDTH, Builder, assert_same, encoder, plain, residual_block, text

TOKENS = 1500  # more than one chunk


@pytest.fixture(scope="module", params=["exact", "guarded"])
def pair(request):
    model, sample = residual_block(128), np.random.default_rng(0).standard_normal((512, 128), np.float32)
    settings = {"tolerance": 0.05, "sample": {"x": sample}} if request.param == "guarded" else {}
    return ffncc.accelerate(model, threads=2, **settings), plain(model)


def run_bound(session, x, *outputs):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
    for port, y in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)


@pytest.mark.parametrize("shift", [0, 1, -1, 128, 700 * 128, -700 * 128, TOKENS * 128 - 1, TOKENS * 128])
def test_an_output_may_overlap_an_input(pair, shift):
    (session, original), size = pair, TOKENS * 128
    memory = np.random.default_rng(1).standard_normal(3 * size, np.float32)
    x, y = (memory[start : start + size].reshape(TOKENS, -1) for start in (size, size + shift))
    x[[3, -1], 5] = 3000  # The guard redoes these tokens, after the others are written.
    assert_same(session, original, {"x": x}, tolerance=0.05)
    [expected] = session.run(None, {"x": x})
    run_bound(session, x, y)
    np.testing.assert_array_equal(y, expected)


def test_attentions_output_may_be_any_of_its_inputs():
    b = Builder()
    q, k, v = (b.input(name, "batch", 2, "tokens", 16) for name in "qkv")
    y = b("MatMul", b("Softmax", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2]))), v)
    model, rng = b.model(y, b.dense(b.input("x", "rows", WIDTH))), np.random.default_rng(0)
    session = ffncc.accelerate(model, threads=1)
    for shared in "qkv":
        feeds = {name: rng.standard_normal((1, 2, 200, 16), np.float32) for name in "qkv"}
        feeds["x"] = np.ones((2, WIDTH), np.float32)
        expected, binding = plain(model).run(None, feeds)[0], session.io_binding()
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        binding.bind_ortvalue_output(y, ort.OrtValue.ortvalue_from_numpy(feeds[shared]))
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(feeds[shared], expected, atol=2e-5)


def test_outputs_that_overlap_are_refused():
    b = Builder()
    first = b.dense(b.input("x", "tokens", WIDTH))
    session, (x, y) = ffncc.accelerate(b.model(first, b.dense(first))), np.ones((2, 3, WIDTH), np.float32)
    with pytest.raises(Exception, match="two outputs overlap"):
        run_bound(session, x, y, y)


def test_a_plan_may_be_overwritten_while_it_runs(tmp_path):
    for seed, name in enumerate(["live", "new"]):
        ffncc.save_plan(ffncc.accelerate(encoder(seed)), tmp_path / name)
    session = ffncc.accelerate(encoder(), plan=tmp_path / "live")
    shutil.copyfile(tmp_path / "new", tmp_path / "live")
    assert_same(session, plain(encoder()), text(2, 9))
    (tmp_path / "live").write_bytes(b"")
    assert_same(session, plain(encoder()), text(2, 9))
