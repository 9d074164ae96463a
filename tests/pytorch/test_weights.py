"""Every route to a weight's values: a read gives the original, and a write raises or takes effect."""

import copy
import gc
import tempfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ffncc
from ffncc.pytorch import restore
from tests.pytorch.models import FF, D, error, mlp, pair, same_state, tokens


def zeroed(model):
    return {key: torch.zeros_like(value) for key, value in model.state_dict().items()}


REFUSED = {
    "load_state_dict": lambda m: m.load_state_dict(zeroed(m)),
    "assign": lambda m: m.load_state_dict(zeroed(m), assign=True),
    "load into a child": lambda m: m[0].load_state_dict(zeroed(m[0])),
    "load through a parent": lambda m: nn.Sequential(m).load_state_dict(zeroed(nn.Sequential(m))),
    "merge": lambda m: m[0].weight.data.add_(1),
    "set data": lambda m: setattr(m[0].weight, "data", torch.zeros(FF, D)),
    "edit a bias": lambda m: m[3].bias.data.zero_(),
    "edit a view": lambda m: m[0].weight.t()[2].mul_(2),
    "edit a chunk": lambda m: m[0].weight.chunk(2)[1].zero_(),
    "set an item": lambda m: m[0].weight.__setitem__(0, 1.0),
    "write as out": lambda m: torch.add(torch.ones(D), 1, out=m[3].bias),
    "edit many": lambda m: torch._foreach_mul_(list(m.parameters()), 2),
    "apply": lambda m: m[3].bias.apply_(abs),
    "ask for an address": lambda m: m[0].weight.data_ptr(),
    "parametrize": lambda m: nn.utils.parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
    "swap": lambda m: torch.utils.swap_tensors(nn.Parameter(torch.zeros(FF, D)), m[0].weight),
    "initialise": lambda m: nn.init.normal_(m[0].weight),
    "to": lambda m: m.to(torch.bfloat16),
    "to meta": lambda m: m.to("meta"),
    "a child's half": lambda m: m[3].half(),
    "train": lambda m: m.train(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", REFUSED)
def test_a_change_of_weights_or_mode_is_refused_and_harms_nothing(change, mode):
    original, model = pair(mlp(), backend="numpy")
    with mode(), pytest.raises(ffncc.Error, match="restore"):
        REFUSED[change](model)
    assert error(model(tokens(3)), original(tokens(3))) < 1e-5
    same_state(model, original)


ALIASES = {
    "state_dict": lambda m: m.state_dict()["0.weight"],
    "its data": lambda m: m.state_dict()["0.weight"].data,
    "a bias": lambda m: m.state_dict()["3.bias"],
    "numpy": lambda m: m[0].weight.detach().numpy(),
    "__array__": lambda m: np.asarray(m[0].weight.detach().t()[1:]),
    "DLPack": lambda m: torch.from_dlpack(m[0].weight.detach()),
    "NumPy's DLPack": lambda m: np.from_dlpack(m[0].weight.detach()),
    "storage": lambda m: m[0].weight.untyped_storage(),
    "set_": lambda m: torch.empty(0).set_(m[0].weight.detach()),
    "a shallow copy": lambda m: copy.copy(m[0].weight).data,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("route", ALIASES)
def test_one_number_written_through_an_alias_reaches_the_model(route, is_earlier, mode):
    def results(speed_up):
        model = mlp()
        early = [ALIASES[route](model)] if is_earlier else []
        speed_up(model)
        with mode():
            alias = early.pop() if is_earlier else ALIASES[route](model)
            before = model(tokens(3))
            alias[7] = 65
        del alias
        return before, model(tokens(3)), model

    plain = results(lambda model: model)
    before, after, model = results(lambda model: ffncc.accelerate(model, backend="numpy"))
    assert error(before, plain[0]) < 1e-5 and error(after, plain[1]) < 1e-5 < error(after, before)
    assert "was written to" in model.ffncc_report.paused["Sequential"]
    same_state(model, plain[2])
    same_state(copy.deepcopy(model), plain[2])
    assert error(ffncc.accelerate(restore(model), backend="numpy")(tokens(3)), plain[1]) < 1e-5


def reads(model, hashed):
    """How many weights one call compares."""
    hashed.clear()
    model(tokens(3))
    return len(hashed)


def mapped(values, path, mode):
    values.tofile(path)
    return np.memmap(path, np.float32, mode, shape=values.shape)


def in_checkpoint(values, path):
    save_file({"weight": torch.tensor(values)}, path)
    return load_file(path)["weight"].numpy()


BUFFERS = {
    "an array": lambda values, path: values.copy(),
    "a private mapping": lambda values, path: mapped(values, path, "c"),
    "a shared mapping": lambda values, path: mapped(values, path, "r+"),
    "a checkpoint's array": in_checkpoint,
}
WRAPPERS = {
    "from_numpy": torch.from_numpy,
    "DLPack": torch.from_dlpack,
    "frombuffer": lambda array: torch.frombuffer(array, dtype=torch.float32).view(array.shape),
}


@pytest.mark.parametrize(
    ("buffer", "wrapper", "host"),
    [
        *((buffer, wrapper, "accelerate") for buffer in BUFFERS for wrapper in WRAPPERS),
        *((buffer, "from_numpy", "compile") for buffer in BUFFERS),
    ],
)
def test_a_write_to_the_buffer_behind_a_parameter_reaches_the_model(buffer, wrapper, host, tmp_path, caplog):
    original, model = mlp(), mlp()
    array = BUFFERS[buffer](original[0].weight.detach().numpy(), tmp_path / "weight")
    model[0].weight = nn.Parameter(WRAPPERS[wrapper](array))
    if host == "compile":
        model = torch.compile(model, backend="ffncc", options={"backend": "numpy"})
    else:
        ffncc.accelerate(model, backend="numpy")
    for value in (65, -3):
        assert error(model(tokens(3)), original(tokens(3))) < 1e-5
        array[7] = original[0].weight[7] = value
    assert error(model(tokens(3)), original(tokens(3))) < 1e-5 and "shares the memory" in caplog.text


@pytest.mark.parametrize("form", ["safetensors", "torch.load", "mapped by torch.load"])
def test_a_checkpoints_weights_are_not_compared(form, tmp_path, caplog, hashed):
    model, path = mlp(), tmp_path / "checkpoint"
    (save_file if form == "safetensors" else torch.save)(model.state_dict(), path)
    state = load_file(path) if form == "safetensors" else torch.load(path, mmap=form != "torch.load")
    model.load_state_dict(state, assign=True)
    del state
    gc.unfreeze()
    assert (
        not reads(ffncc.accelerate(model, backend="numpy"), hashed) and "shares the memory" not in caplog.text
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_compared_only_while_something_can_write_to_them(frozen, caplog, hashed):
    model = mlp()
    state = model.state_dict()
    if frozen:
        gc.freeze()
    ffncc.accelerate(model, backend="numpy")(tokens(3))
    assert reads(model, hashed) == len(state) and "shares the memory of 4 weights" in caplog.text
    del state
    model.state_dict()
    model(tokens(3))
    assert not reads(model, hashed) and not model.ffncc_report.paused


def test_an_earlier_result_with_a_graph_is_no_alias(hashed):
    model = mlp()
    with torch.enable_grad():
        expected = model(tokens(3))
    assert not reads(ffncc.accelerate(model, backend="numpy"), hashed)
    assert error(model(tokens(3)), expected) < 1e-5


def test_a_write_to_one_copy_leaves_the_other():
    original, model = pair(mlp(), backend="numpy")
    other = copy.deepcopy(model)
    model.state_dict()["0.weight"].zero_()
    restore(model)[3].weight.zero_()
    assert error(other(tokens(3)), original(tokens(3))) < 1e-5 and not other.ffncc_report.paused


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_earlier_optimizer_is_refused_until_restore(options, hashed):
    original, model = mlp(), mlp()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, **options) for each in (original, model)]
    with torch.enable_grad():
        for each in (original, model):
            each(tokens(3)).sum().backward()
    weight = model[0].weight
    assert not reads(ffncc.accelerate(model, backend="numpy"), hashed)
    for write in (optimizers[1].step, lambda: setattr(weight, "data", torch.zeros(FF, D)), weight.data.zero_):
        with pytest.raises(ffncc.Error, match="restore"):
            write()
    assert restore(model)[0].weight is weight and type(weight) is nn.Parameter
    for optimizer in optimizers:
        optimizer.step()
    same_state(model, original)


def test_a_backend_that_gives_no_weights_back_needs_room_for_them(monkeypatch):
    monkeypatch.setattr("ffncc.pytorch.running.launcher.Launcher.weights", lambda self: [])
    original, model = pair(mlp().bfloat16(), backend="numpy")
    same_state(model, original)
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/nowhere")
    with pytest.raises(ffncc.Error, match="set TMPDIR"):
        ffncc.accelerate(original, backend="numpy")
    assert vars(original).keys() == vars(mlp()).keys() and type(original[0].weight) is nn.Parameter
