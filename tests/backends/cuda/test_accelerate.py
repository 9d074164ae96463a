"""`accelerate` on a GPU: CPU tensors on the emulator, with a clock that the test sets."""

import copy
import logging

import pytest
import torch
from torch import nn

import ffncc
from ffncc.pytorch import restore
from ffncc.pytorch.planning import gpu
from ffncc.pytorch.running.launcher import Launcher
from tests.backends.cuda import stand_ins


@pytest.fixture
def seen(monkeypatch, emulator, installed):
    stand_ins.pass_for_cuda(monkeypatch, emulator)
    return stand_ins.adopt_cpu_tensors(monkeypatch, emulator, installed)


def pair(dtype=torch.float32, **settings):
    torch.manual_seed(0)
    ffn = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
    original = nn.Sequential(ffn, nn.Softmax(-2), nn.Linear(64, 8)).to(dtype).eval()
    return original, ffncc.accelerate(copy.deepcopy(original), **settings)


def set_clock(monkeypatch, ours):
    """`ours(dispatcher, tokens)` gives a replacement's time, where its module takes 1."""

    def seconds(call, device):
        owner, [inputs] = call.func.__self__, call.args
        return ours(owner, inputs[0].shape[1]) if call.func.__name__ == "attempt" else 1

    monkeypatch.setattr(gpu, "seconds", seconds)


def test_a_16_bit_models_tensors_reach_its_kernels_uncast_and_come_out_no_worse(seen):
    original, model = pair(torch.bfloat16, tune=0.01)
    x = torch.randn(2, 20, 64).bfloat16()
    seen.clear()
    with torch.no_grad():
        y, exact = model[0](x), copy.deepcopy(original).double()[0](x.double())
        assert seen[0] is x and any(tensor is y for tensor in seen)
        assert (y - exact).norm() <= (original[0](x) - exact).norm()
    assert str(model.ffncc_report.replaced["0"]) == "matmul bias gelu matmul bias; bfloat16"


def test_a_block_that_loses_at_any_size_is_left_and_the_report_says_why(seen, monkeypatch, caplog):
    set_clock(monkeypatch, lambda block, n: 1.25 if block.runner.launcher.name == "2" and n > 1 else 0.5)
    with caplog.at_level(logging.WARNING, "ffncc"):
        original, model = pair()
    assert list(model.ffncc_report.replaced) == ["0"] and type(model[2].weight) is nn.Parameter
    assert "ours takes 1.25 times as long at 9 tokens" in model.ffncc_report.left["2"]
    assert "1 of 2 blocks stay as they are" in caplog.text
    x = torch.randn(5, 64)
    torch.testing.assert_close(model(x), original(x), atol=1e-6, rtol=1e-5)
    assert list(pair(tokens=1)[1].ffncc_report.replaced) == ["0", "2"]


def test_a_model_in_which_nothing_wins_stays_as_it_was(seen, monkeypatch):
    set_clock(monkeypatch, lambda runner, tokens: 1)
    original, model = pair()
    assert not model.ffncc_report.replaced and repr(model.ffncc_report).count("is as fast on this GPU") == 2
    x = torch.randn(5, 64)
    assert torch.equal(model(x), original(x)) and torch.equal(restore(model)(x), original(x))


def test_a_block_that_is_less_accurate_than_its_16_bit_module_is_left(seen, monkeypatch):
    def slightly_off(launcher, inputs, dtypes, launch=Launcher.launch):
        return [y if y.dtype == torch.float32 else y * 1.008 for y in launch(launcher, inputs, dtypes)]

    monkeypatch.setattr(Launcher, "launch", slightly_off)
    assert "is less accurate than its own code" in pair(torch.bfloat16)[1].ffncc_report.left["0"]
