"""Layers that share an input, and those that share a weight."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ffncc
from ffncc.pytorch.running.launcher import Launcher
from tests import tiny_models as tiny
from tests.pytorch.models import FF, D, Operations, error, pair, tokens, written


@pytest.fixture
def launches(monkeypatch):
    names, launch = [], Launcher.launch
    monkeypatch.setattr(
        Launcher, "launch", lambda self, *args: names.append(self.name) or launch(self, *args)
    )
    return names


def attention():
    def forward(self, x, between=lambda x: None):
        q = self.q(x)
        between(x)
        return (q @ self.k(x).mT).softmax(-1) @ self.v(x)

    return written(forward, q=nn.Linear(D, D), k=nn.Linear(D, D), v=nn.Linear(D, FF))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_q_k_and_v_take_one_call(mode, launches):
    original, model = pair(attention())
    launches.clear()
    with mode():
        assert error(model(tokens(2, 5)), original(tokens(2, 5))) < 1e-5
    assert launches == ["q+k+v"] and list(model.ffncc_report.replaced) == ["q", "k", "v"]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("bert", "query+key+value"),
        ("llama", "q_proj+k_proj+v_proj"),
        ("t5", "k+v"),
        ("bart", "k_proj+v_proj"),
    ],
)
def test_layers_share_a_kernel_only_if_no_argument_can_part_their_inputs(name, layers):
    model = ffncc.accelerate(tiny.make_model(name), backend="numpy")
    assert {name.rpartition(".")[2] for name in model.ffncc_plan.entries if "+" in name} == {layers}


def test_each_layer_still_answers_for_the_input_that_it_gets():
    original, model = pair(attention(), backend="numpy")
    with torch.inference_mode():
        y, expected = (each(tokens(5), lambda x: x[2, 3].add_(1)) for each in (model, original))
    assert error(y, expected) < 1e-5
    x = tokens(4)
    for layer, given in [("v", x), ("k", x.view(2, 2, D)), ("q", x), ("q", x), ("v", x[:2]), ("k", x[:0])]:
        y = getattr(model, layer)(given)
        torch.testing.assert_close(y, getattr(original, layer)(given))
        y.zero_()


def test_one_of_them_may_change_while_the_others_keep_the_kernel():
    original, model = pair(attention(), backend="numpy")
    for each in original, model:
        each.q(tokens(5))
        each.k.state_dict()["weight"].mul_(2)
    assert error(model.k(tokens(5)), original.k(tokens(5))) < 1e-5
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5
    assert list(model.ffncc_report.paused) == ["k"]


def test_threads_do_not_get_each_others_results():
    original, model = pair(attention())

    def worst(seed):
        with torch.no_grad():
            return max(error(model(tokens(3, seed=seed)), original(tokens(3, seed=seed))) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(worst, [1, 1, 2, 3])) < 1e-5


IDS = torch.tensor([3, 1, 4])


def tied():
    model = written(
        lambda self, ids: self.head(self.embed(ids)), embed=nn.Embedding(FF, D), head=nn.Linear(D, FF)
    )
    model.head.weight = model.embed.weight
    return model


def test_a_tied_output_layer_is_compiled_and_its_weight_is_not_read_again(hashed):
    original, model = pair(tied())
    hashed.clear()
    model.state_dict()
    with Operations() as operations:
        y = model(IDS)
    assert error(y, original(IDS)) < 1e-5 and "addmm" not in operations.names
    assert FF * D * 4 not in hashed
    assert model.head.weight is model.embed.weight and type(model.embed.weight) is nn.Parameter


WRITES = {
    "in place": lambda w: w.mul_(2),
    "one number, through data": lambda w: w.data[9, 2].add_(50),
    "through NumPy": lambda w: w.detach().numpy().__imul__(3),
    "through DLPack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "new data": lambda w: setattr(w, "data", w.data.flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_tied_weight_is_followed(write):
    original, model = pair(tied(), backend="numpy")
    clone = copy.deepcopy(model)
    for each in model, clone, original:
        each(IDS)
        WRITES[write](each.embed.weight)
    for each in model, clone:
        assert error(each(IDS), original(IDS)) < 1e-5
        assert "was written to" in each.ffncc_report.paused["head"]


@pytest.mark.parametrize("alias_comes", ["before", "after"])
def test_an_array_that_outlives_a_call_can_still_be_written_to(alias_comes):
    original, model = tied(), tied()
    array = model.embed.weight.detach().numpy() if alias_comes == "before" else None
    ffncc.accelerate(model, backend="numpy")
    array = model.embed.weight.detach().numpy() if array is None else array
    model(IDS)
    array *= 2
    original.embed.weight *= 2
    assert error(model(IDS), original(IDS)) < 1e-5


def test_a_tied_weight_from_a_mapped_checkpoint_is_not_read_again(tmp_path, hashed):
    tiny.make_model("gpt2").save_pretrained(tmp_path)
    model = ffncc.accelerate(type(tiny.make_model("gpt2")).from_pretrained(tmp_path), backend="numpy")
    hashed.clear()
    tiny.run("gpt2", model)
    assert "lm_head" in model.ffncc_report.replaced and not hashed
