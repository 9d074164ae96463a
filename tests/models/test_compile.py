"""Compiling a whole model, and calling it on token ids."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import ffncc
from ffncc.ir import Graph, Input, MatMul, Weight
from ffncc.ir.model import Attend, Call, Lookup, Model, Pool
from ffncc.ir.model_reference import answers_of
from ffncc.runtime.model_report import ModelReport
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc_backends.numpy import NumpyModel


def small_model():
    rng = np.random.default_rng(0)
    tokens, types, q, k, v, head = (
        Weight(f"w{at}", rng.standard_normal((rows, 8), np.float32))
        for at, rows in enumerate((50, 2, 8, 8, 8, 3))
    )
    x, y = Input("x", 8), Input("y", 8)
    steps = (
        Lookup(("tokens",), (), tokens, "id"),
        Lookup(("types",), (), types, "type"),
        Call(("q", "k", "v"), ("tokens", "types"), Graph([MatMul(x, q), MatMul(x, k), MatMul(y, v)])),
        Attend(("mixed",), ("q", "k", "v"), 2, 2, 0.1),
        Call(("logits",), ("mixed",), Graph(MatMul(x, head))),
        Pool(("answer",), ("logits",), "first"),
    )
    return Model("small", steps, Interface("classifier", 3, 50, 16, token_types=2))


@pytest.fixture(scope="module")
def f():
    return ffncc.compile(small_model(), backend="numpy")


def test_ids_in_any_container_give_the_float64_answers(f):
    ids, types = [[1, 2, 49], [0, 7, 7]], [[0, 1, 1], [0, 0, 1]]
    exact = answers_of(small_model(), Batch.of(ids, types))
    for wrap in (list, np.array, iter):
        np.testing.assert_allclose(f(wrap(ids), token_types=wrap(types)), exact, atol=1e-5)
    np.testing.assert_allclose(f(ids[1], types[1]), exact[1], atol=1e-5)
    assert f([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("ids", "types", "message"),
    [
        ([[1], [2, -1]], None, r"ids\[1\]\[1\]: is -1; .* 0 to 49"),
        ([[50]], None, r"ids\[0\]\[0\]: is 50"),
        ([[2**32 + 1]], None, "is 4294967297"),
        ([[1.5]], None, "is 1.5"),
        ([[1], []], None, r"ids\[1\]: has 0 tokens"),
        ([[1] * 17], None, "has 17 tokens; this model takes from 1 to 16"),
        (["a text"], None, "is 'a text'; expected a list of whole numbers"),
        ([[1, 2]], [[0, 2]], r"token_types\[0\]\[1\]: is 2"),
        ([[1, 2]], [[0]], "token_types: differs"),
    ],
)
def test_bad_ids_are_named(f, ids, types, message):
    with pytest.raises(ffncc.InputError, match=message):
        f(ids, types)


def test_the_report_is_plain_data(f):
    assert ModelReport.from_dict(json.loads(json.dumps(f.report.to_dict()))) == f.report
    assert "drop dead tokens: 2 changes" in str(f.report)
    assert 0 < f.report.error < 1e-5


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_kernel_is_refused(monkeypatch, fault):
    right = NumpyModel.__call__
    monkeypatch.setattr(NumpyModel, "__call__", lambda self, batch: right(self, batch) * fault)
    with pytest.raises(ffncc.AccuracyError, match="the numpy kernel has an error of"):
        ffncc.compile(small_model(), backend="numpy")


def test_a_kernel_that_ignores_token_types_is_refused(monkeypatch):
    right = NumpyModel.__call__
    monkeypatch.setattr(
        NumpyModel,
        "__call__",
        lambda self, batch: right(self, dataclasses.replace(batch, types=0 * batch.types)),
    )
    with pytest.raises(ffncc.AccuracyError):
        ffncc.compile(small_model(), backend="numpy")


def test_a_compiled_model_can_be_pickled(f):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(f))([[3, 4]]), f([[3, 4]]))
