import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto

import ffncc
from ffncc.onnxruntime import attention
from tests.onnxruntime.models import WIDTH, Builder, assert_same, encoder, plain, text


@pytest.fixture(scope="module")
def session():
    return ffncc.accelerate(encoder(), threads=2)


def test_a_session_has_the_models_inputs_and_outputs(session):
    original = plain(encoder())
    assert isinstance(session, ort.InferenceSession)
    assert list(map(str, session.get_inputs())) == list(map(str, original.get_inputs()))
    assert list(map(str, session.get_outputs())) == list(map(str, original.get_outputs()))
    assert session.get_session_options().intra_op_num_threads == 2
    for batch, length in [(1, 1), (2, 7), (40, 130)]:
        assert_same(session, original, text(batch, length))


def test_a_plain_model_that_the_runtime_saved_beside_an_accelerated_one_is_still_plain(session, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(path := tmp_path / "saved.onnx")
    ort.InferenceSession(encoder().SerializeToString(), options)
    assert_same(ffncc.accelerate(path), plain(encoder()), text(2, 7))


def test_two_models_run_at_once_from_many_threads(session):
    sessions = [session, ffncc.accelerate(encoder(seed=1), threads=1)]
    assert_same(sessions[1], plain(encoder(seed=1)), text(2, 9))
    calls = [(each, text(1 + n % 7, 1 + 17 * n % 150, n)) for n in range(40) for each in sessions]
    alone = [each.run(None, feeds)[0] for each, feeds in calls]
    with ThreadPoolExecutor(6) as pool:
        together = pool.map(lambda call: call[0].run(None, call[1])[0], calls)
    assert all(map(np.array_equal, together, alone))


def test_a_session_with_fewer_threads_than_the_machine_gives_the_same_bits(session, tmp_path, monkeypatch):
    # The library is built against a C library that reports 64 cores and no quota.
    lines = ["#define _GNU_SOURCE", "#include <sched.h>", "#include <stdio.h>", "#undef CPU_COUNT"]
    lines += ["#define CPU_COUNT(set) 64", "#define fopen(path, mode) NULL"]
    (header := tmp_path / "large_machine.h").write_text("\n".join(lines) + "\n")
    monkeypatch.setenv("CC", f"cc -include {header}")
    feeds = text(30, 130)
    for threads in (1, 3):
        other = ffncc.accelerate(encoder(), threads=threads)
        assert all((other.run(None, feeds)[0] == session.run(None, feeds)[0]).all() for _ in range(4))


def test_a_tolerance_is_spent_and_held_and_its_plan_gives_the_same_bits(tmp_path):
    onnx.save(encoder(), path := tmp_path / "model.onnx", save_as_external_data=True)
    session = ffncc.accelerate(str(path), tolerance=0.1, sample=[text(4, 64), text(2, 30)], tokens=128)
    report, feeds = session.ffncc_report, text(5, 100, seed=1)
    assert 1e-4 < report.error < 0.05 and 0.99 < report.least_cosine < 1
    assert report.tokens == text(4, 64)["attention_mask"].sum() + text(2, 30)["attention_mask"].sum()
    assert_same(session, plain(path), feeds, tolerance=0.1)
    ffncc.save_plan(session, plan := tmp_path / "plan.ffnplan")
    np.savez(tmp_path / "case.npz", expected=session.run(None, feeds)[0], **feeds)
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["tvm"] = sys.modules["ffncc_backends"] = None
        import ffncc, numpy
        case = dict(numpy.load("case.npz"))
        expected = case.pop("expected")
        assert (ffncc.accelerate("model.onnx", plan="plan.ffnplan").run(None, case)[0] == expected).all()
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(ffncc.InputError, match="other weights"):
        ffncc.accelerate(encoder(seed=1), plan=plan)
    changed = onnx.load(path)
    next(node for node in changed.graph.node if node.op_type == "Div").op_type = "Mul"
    with pytest.raises(ffncc.InputError, match="list of nodes"):
        ffncc.accelerate(changed, plan=plan)


def test_a_wrong_rewrite_is_never_returned(monkeypatch):
    monkeypatch.setattr(attention, "math", SimpleNamespace(prod=lambda factors: 1.01))
    with pytest.raises(ffncc.AccuracyError, match=r"past the tolerance.*nothing in the model"):
        ffncc.accelerate(encoder())


def halves():
    b = Builder()
    x = b.input("x", "tokens", WIDTH, kind=TensorProto.FLOAT16)
    return b.model(b("MatMul", x, np.ones((WIDTH, WIDTH), np.float16)))


def unguessable():
    b = Builder()
    return b.model(b.dense(b("Reshape", b.input("x", "count"), [7, WIDTH])))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (halves, {}, "no product .* gives float16"),
        (unguessable, {}, "made-up inputs.*give a sample"),
        (onnx.ModelProto, {}, "opset"),
        (lambda: "missing.onnx", {}, "cannot read missing.onnx"),
        (encoder, {"sample": {"input_ids": [[1]]}}, "lacks the model's input 'attention_mask'"),
        (encoder, {"sample": text(2, 300)}, "sample: the model does not run on it"),
        (encoder, {"sample": text(2, 9) | {"input_ids": [[0.5]]}}, "input_ids is no array of int64"),
        (encoder, {"sample": np.ones(3)}, "expected a dict"),
        (encoder, {"sample": text(2, 9), "tolerance": 0.1}, "128 tokens"),
        (encoder, {"backend": "numpy"}, "leave out backend"),
        (encoder, {"ffn_only": True}, "unknown option"),
    ],
)
def test_what_cannot_be_done_says_why(model, options, message):
    with pytest.raises(ffncc.Error, match=message):
        ffncc.accelerate(model(), **options)
