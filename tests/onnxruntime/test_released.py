"""A plan that an earlier release saved still fits its model.

released/model.ffnplan was written by commit 82913db, for the `generic` x86-64 target. Never write it anew.
The model has unnamed nodes, a Gemm on flattened rows, a mask that selects, and a last bias with -inf in it,
for whose layer that release made no kernel.
"""

import platform
from pathlib import Path

import numpy as np
import pytest

import ffncc
from tests.onnxruntime.models import assert_same, plain

RELEASED = Path(__file__).with_name("released")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the plan holds x86-64 code")
def test_a_released_plan_opens():
    session = ffncc.accelerate(RELEASED / "model.onnx", plan=RELEASED / "model.ffnplan")
    assert list(session.ffncc_report.replaced) == ["ffncc.4", "MatMul18", "MatMul36"]
    rng = np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((3, 7, 8), np.float32), "keep": rng.random((3, 1, 1, 7)) < 0.7}
    assert_same(session, plain(RELEASED / "model.onnx"), feeds)
