"""`verify` on whole models."""

import dataclasses

import pytest

import ffncc
from ffncc.compiler.model_check import ModelReference
from ffncc.ir import model_reference
from ffncc.ir.model import Attend
from ffncc_backends import numpy as numpy_backend
from tests import tiny_checkpoints as tiny


@pytest.mark.parametrize(
    ("texts", "named", "label"),
    [
        (None, {}, "4 probe texts"),
        (tiny.TEXTS[0], {}, "1 given text"),
        (tiny.PAIRS, {}, "3 given texts"),
        ([[2, 7, 3], [9]], {"token_types": [[0, 1, 1], [0]]}, "2 given texts"),
    ],
)
def test_texts_pairs_and_ids_are_judged(checkpoint, texts, named, label):
    result = ffncc.verify(ffncc.load_model(checkpoint("bert", "reranker")), texts, backend="numpy", **named)
    assert result
    assert (result.measured_on, result.tolerance) == (label, 1e-4)
    assert 0 < result.results[0].error < 1e-5
    assert "worst text" in str(result)


def test_every_backend_is_judged(checkpoint):
    result = ffncc.verify(ffncc.load_model(checkpoint("mistral", "language model")), tiny.TEXTS)
    assert [(each.backend, each.ok) for each in result.results] == [
        ("numpy", True),
        ("onnx", True),
        ("tvm", True),
    ]


def test_a_failure_names_the_first_step_that_is_wrong(checkpoint, monkeypatch):
    model = ffncc.load_model(checkpoint("bert", "base"))
    culprit = [step for step in model.steps if isinstance(step, Attend)][1]

    def build_wrong(lowered, options):
        steps = tuple(dataclasses.replace(s, scale=1) if s is culprit else s for s in lowered.steps)
        return numpy_backend.NumpyModel(dataclasses.replace(lowered, steps=steps))

    monkeypatch.setattr(numpy_backend, "build_model", build_wrong)
    result = ffncc.verify(model, backend="numpy")
    assert not result
    assert result.results[0].cause.endswith(f"the first to diverge is step {culprit}")


def test_a_wrong_cache_fails_the_check(checkpoint, monkeypatch):
    def attend_to_new_tokens(step, q, *others):
        return model_reference.attend(step, q, *(rows[-len(q) :] for rows in others))

    monkeypatch.setattr(numpy_backend, "attend", attend_to_new_tokens)
    result = ffncc.verify(ffncc.load_model(checkpoint("gpt2", "language model")), backend="numpy")
    assert "the cache" in result.results[0].cause


@pytest.mark.parametrize(
    ("case", "wrong_runs", "ok"), [("mixtral", 1, True), ("mixtral", 2, False), ("llama", 1, False)]
)
def test_only_a_mixture_gets_a_second_set_of_probes(checkpoint, case, wrong_runs, ok):
    model = ffncc.load_model(checkpoint(case, "language model"))
    faults = iter([1.1] * wrong_runs + [1])
    result = ModelReference(model).check(
        lambda batch: model_reference.answers_of(model, batch) * next(faults), 1e-4
    )
    assert result.ok == ok


def test_a_compiled_model_is_judged_against_its_checkpoint(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", "bert")
    f = ffncc.compile(ffncc.load_model(folder, pooling="first"), backend="numpy")
    assert ffncc.verify(f, tiny.TEXTS)
    with pytest.raises(ffncc.InputError, match="is already compiled, so backend does not apply"):
        ffncc.verify(f, backend="onnx")
    tiny.write_checkpoint(folder, "bert", seed=1)
    assert not ffncc.verify(f, tiny.TEXTS)
    folder.rename(tmp_path / "moved")
    with pytest.raises(ffncc.InputError, match="verifying needs the checkpoint that it came from"):
        ffncc.verify(f)
