"""Dtypes, kinds of tensor, transforms and tracers: each gives what it does on the plain model."""

import io
import itertools
import multiprocessing

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import ffncc
from tests import tiny_models as tiny
from tests.pytorch.models import D, block, error, inline_block, mlp, pair, tokens, written

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def with_residual():
    return written(lambda self, x, residual: residual + self.net(x), net=mlp())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weights", FLOATS)
def test_results_have_pytorchs_dtype_and_what_it_refuses_is_refused(weights, autocast):
    original, model = pair(with_residual().to(weights), backend="numpy")
    for dtypes in itertools.product(FLOATS, (*FLOATS, torch.float64)):
        inputs = tokens(3).to(dtypes[0]), 100 * tokens(3, seed=2).to(dtypes[1])
        with torch.autocast("cpu", torch.bfloat16, autocast):
            if autocast or dtypes[0] == weights:
                expected = original(*inputs)
                assert error(model(*inputs), expected) < max(3e-4, 2 * torch.finfo(expected.dtype).eps)
                assert bool(model.ffncc_report.paused) == (dtypes[1] == torch.float64)
            else:
                with pytest.raises(RuntimeError, match="same dtype"):
                    model(*inputs)


def test_t5_in_float16_keeps_values_that_float16_cannot_hold():
    plain = tiny.make_model("t5").half()
    for name, layer in plain.named_modules():
        if name.endswith(".wo"):
            layer.float().weight.mul_(1e6)
    original, model = pair(plain, backend="numpy")
    assert error(tiny.run("t5", model)[0], tiny.run("t5", original)[0]) < 2e-2
    assert not model.ffncc_report.paused


class Tagged(torch.Tensor):
    pass


def jagged(model):
    x = torch.nested.nested_tensor([tokens(3), tokens(5)], layout=torch.jagged)
    return (x + model(x)).values()


def dual(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(tokens(3), tokens(3, seed=2)))).tangent


def exported(model, strict):
    torch.export.save(torch.export.export(model, (tokens(3),), strict=strict), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()(tokens(3, seed=2))


def compiled_with_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.compile(model, backend="aot_eager", fullgraph=True)(tokens(3))


def with_other_weights(model):
    weights = {name: 2 * value for name, value in model.named_parameters()}
    return torch.func.functional_call(model, weights, tokens(3))


ON_THE_KERNEL = {
    "a negative view": lambda model: model(torch._neg_view(tokens(3))),
    "zeros with no memory": lambda model: model(torch._efficientzerotensor((3, D))),
    "a subclass": lambda model: model(tokens(3).as_subclass(Tagged)),
    "jagged": jagged,
    "make_fx": lambda model: make_fx(lambda x: model(x))(tokens(3))(tokens(3, seed=2)),
    "a traced function": lambda model: torch.jit.trace(lambda x: model(x), tokens(3))(tokens(3, seed=2)),
    "strict export": lambda model: exported(model, True),
    "autocast in torch.compile": compiled_with_autocast,
}
ON_ITS_OWN_CODE = {
    "vmap": lambda model: torch.vmap(model)(tokens(2, 3)),
    "jvp": lambda model: torch.func.jvp(model, (tokens(3),), (tokens(3, seed=2),))[1],
    "jacfwd": lambda model: torch.func.jacfwd(model)(tokens()),
    "jacrev": lambda model: torch.func.jacrev(model)(tokens()),
    "a dual number": dual,
    "export": lambda model: exported(model, False),
    "functional_call": with_other_weights,
}


@pytest.mark.parametrize("make", [mlp, inline_block])
@pytest.mark.parametrize("use", ON_THE_KERNEL | ON_ITS_OWN_CODE)
def test_a_use_gives_what_it_does_on_the_plain_model(use, make):
    original, model = pair(make().requires_grad_(False))
    y, expected = map((ON_THE_KERNEL | ON_ITS_OWN_CODE)[use], (model, original))
    assert type(y) is type(expected) and error(y, expected) < (2e-2 if "autocast" in use else 1e-5)
    assert bool(model.ffncc_report.paused) == (use in ON_ITS_OWN_CODE)
    assert error(model(tokens(3)), original(tokens(3))) < 1e-5 and not model.ffncc_report.paused


@pytest.mark.parametrize("residual", [2.0, torch.tensor(2.0), torch.ones(3, 1)])
def test_a_residual_that_is_no_row_of_tokens_is_added_by_pytorch(residual):
    original, model = pair(with_residual(), backend="numpy")
    assert error(model(tokens(3), residual), original(tokens(3), residual)) < 1e-6


def test_an_unknown_argument_is_refused_as_by_the_method():
    with pytest.raises(TypeError, match="scale"):
        ffncc.accelerate(block(), backend="numpy")(tokens(3), scale=2)


@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, tokens(3))])
def test_a_torchscript_module_is_refused(convert):
    with pytest.raises(ffncc.Error, match="TorchScript"):
        convert(ffncc.accelerate(mlp(), backend="numpy"))


def test_a_saved_trace_never_runs_another_model(tmp_path):
    def save():
        model = ffncc.accelerate(mlp(), backend="numpy")
        torch.jit.save(torch.jit.trace(lambda x: model(x), tokens(3)), f"{tmp_path}/trace")

    def load():
        other = ffncc.accelerate(mlp(nn.ReLU()), backend="numpy")
        with pytest.raises(RuntimeError, match="runs only beside that model"):
            torch.jit.load(f"{tmp_path}/trace")(other(tokens(3)))

    for step in save, load:  # Both children start alike, as two runs of one program do.
        child = multiprocessing.get_context("fork").Process(target=step, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
