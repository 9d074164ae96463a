"""Python state that changes after `accelerate`: the same steps on a plain model give the expected values."""

import contextvars
import copy
import functools
import itertools
import os
import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import ffncc
from ffncc.pytorch import restore
from tests import tiny_models as tiny
from tests.pytorch.models import FF, block, error, inline_block, kinds, layers, mlp, pair, tokens, written


def paused(model):
    return " ".join(model.ffncc_report.paused.values())


def doubled(module, inputs, output):
    return 2 * output


@contextmanager
def assigned(owner, name, value):
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, earlier)


def wrapped(module):
    """As offloading libraries do it: afterwards the bound method stays on the instance."""
    inner = module.forward
    return assigned(module, "forward", functools.wraps(inner)(lambda x: 2 * inner(x)))


def with_adapter(layer):
    adapter = written(lambda self, x: self.base(x) + x.sum(-1, keepdim=True))
    adapter.base = layer
    return adapter


CHANGES = {
    "a hook on the activation": lambda m: m.act.register_forward_hook(doubled),
    "a hook on the first layer": lambda m: m.up.register_forward_hook(doubled),
    "a pre-hook on the last": lambda m: m.down.register_forward_pre_hook(lambda _, args: args[0].cos()),
    "a global hook": lambda m: register_module_forward_hook(doubled),
    "a global pre-hook": lambda m: register_module_forward_pre_hook(lambda _, args: args[0].cos()),
    "a wrapped activation": lambda m: wrapped(m.act),
    "a wrapped layer": lambda m: wrapped(m.down),
    "a patched class": lambda m: assigned(nn.GELU, "forward", lambda self, x: x.tanh()),
    "a patched dense class": lambda m: assigned(nn.Linear, "forward", lambda self, x: x @ self.weight.T),
    "a patched function": lambda m: assigned(F, "gelu", lambda x, approximate: x.tanh()),
    "a setting": lambda m: assigned(m.act, "approximate", "tanh"),
    "another activation": lambda m: assigned(m, "act", nn.Tanh()),
    "an adapter": lambda m: assigned(m, "up", with_adapter(m.up)),
    "another weight": lambda m: assigned(m.up, "weight", nn.Parameter(tokens(FF))),
    "no bias": lambda m: assigned(m.down, "bias", None),
}


@pytest.mark.parametrize("make", [block, inline_block])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_runs_its_own_code_while_a_change_lasts(change, make, caplog):
    original, model = pair(make(), backend="numpy")
    assert kinds(model) == ["ffn"]
    before = model(tokens(3))
    with CHANGES[change](original):
        expected = original(tokens(3))
    with CHANGES[change](model):
        assert error(model(tokens(3)), expected) < 1e-6 < error(before, expected)
    assert paused(model) in caplog.text and "runs its own code" in repr(model.ffncc_report)
    assert torch.equal(model(tokens(3)), before) and not paused(model)


@settings(max_examples=20)
@given(st.sampled_from([block, inline_block]), st.lists(st.sampled_from(["norm", "up", "act", "down", ""])))
def test_hooks_read_the_features_that_they_would_in_a_plain_model(make, paths):
    def features(model):
        seen = []
        for path in paths:
            model.get_submodule(path).register_forward_hook(lambda _, args, y: seen.extend([args[0], y]))
        return model(tokens(3)), seen

    original, model = pair(make(), backend="numpy")
    torch.testing.assert_close(features(model), features(original), rtol=1e-5, atol=1e-5)


class Slotted:
    __slots__ = ("on",)


class Switches:
    on = False

    @property
    def is_on(self):
        return self.on


ON = False
SLOTTED, SPACE, TABLE, ACTIVE, NAMES = Slotted(), SimpleNamespace(on=False), {"a": [False]}, [], set()
SLOTTED.on = False


def closure():
    on = False

    def set_on(value):
        nonlocal on
        on = value

    return (lambda self: on), lambda m, value: set_on(value)


def with_default(self, on=False):
    return on


# How the code reads a flag, and how to set it.
FLAGS = {
    "an attribute": (lambda self: self.on, lambda m, value: setattr(m, "on", value)),
    "a class's": (lambda self: self.shared, lambda m, value: setattr(type(m), "shared", value)),
    "one that hides it": (lambda self: self.shared, lambda m, value: setattr(m, "shared", value)),
    "a missing one": (lambda self: getattr(self, "late", False), lambda m, value: setattr(m, "late", value)),
    "a computed name": (lambda self: getattr(self, self.key), lambda m, value: setattr(m, "on", value)),
    "a joined name": (
        lambda self: getattr(self, "o" + self.key[1]),
        lambda m, value: setattr(m, "on", value),
    ),
    "a child's": (lambda self: self.up.training, lambda m, value: setattr(m.up, "training", value)),
    "a property": (lambda self: self.config.is_on, lambda m, value: setattr(m.config, "on", value)),
    "a list of its own": (lambda self: any(self.flags), lambda m, value: m.flags.__setitem__(0, value)),
    "a global": (lambda self: ON, lambda m, value: globals().update(ON=value)),
    "a slot": (lambda self: SLOTTED.on, lambda m, value: setattr(SLOTTED, "on", value)),
    "a namespace": (lambda self: SPACE.on, lambda m, value: setattr(SPACE, "on", value)),
    "a nested item": (lambda self: TABLE["a"][0], lambda m, value: TABLE["a"].__setitem__(0, value)),
    "a length": (lambda self: ACTIVE, lambda m, value: ACTIVE.append(1) if value else ACTIVE.clear()),
    "a set": (lambda self: "a" in NAMES, lambda m, value: NAMES.add("a") if value else NAMES.clear()),
    "a closure": closure(),
    "a default": (with_default, lambda m, value: setattr(with_default, "__defaults__", (value,))),
}


def switched(is_on):
    def forward(self, x):
        y = self.down(F.gelu(self.up(x)))
        return y if is_on(self) else x + y

    model = written(forward, **layers(on=False, key="on", flags=[False], config=Switches()))
    type(model).shared = False
    return model


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_is_watched_wherever_it_lives(flag, is_copy):
    is_on, set_on = FLAGS[flag]
    original, model = pair(switched(is_on), backend="numpy")
    model = copy.deepcopy(model) if is_copy else model
    off = original(tokens(3))
    assert error(model(tokens(3)), off) < 1e-5 and not paused(model)
    assert "residual" in model.ffncc_report.replaced["Written"].form
    try:
        set_on(model, True)
        assert error(model(tokens(3)), off - tokens(3)) < 1e-5
        assert error(copy.deepcopy(model)(tokens(3)), off - tokens(3)) < 1e-5
    finally:
        set_on(model, False)
    assert error(model(tokens(3)), off) < 1e-5


VARIABLE, LOCAL, ARRAY, TENSOR = (
    contextvars.ContextVar("on", default=False),
    threading.local(),
    np.zeros(1),
    torch.zeros(1),
)
UNWATCHABLE = {
    "a context variable": (lambda self: VARIABLE.get(), VARIABLE.set),
    "a thread's own": (lambda self: getattr(LOCAL, "on", False), lambda value: setattr(LOCAL, "on", value)),
    "an array": (lambda self: ARRAY[0], ARRAY.fill),
    "a tensor": (lambda self: TENSOR.item(), TENSOR.fill_),
    "grad mode": (lambda self: torch.is_grad_enabled(), torch.set_grad_enabled),
    "a random number": (lambda self: random.random() < 0.5, lambda value: random.seed(int(value))),
    "the environment": (
        lambda self: os.getenv("ON") == "True",
        lambda value: os.environ.update(ON=str(value)),
    ),
}


@pytest.mark.parametrize("flag", UNWATCHABLE)
@mock.patch.dict(os.environ)
def test_code_that_reads_state_from_outside_python_goes_on_reading_it(flag):
    is_on, set_on = UNWATCHABLE[flag]
    original, model = pair(switched(is_on), backend="numpy")
    assert kinds(model) == ["ffn"]
    for value in (True, False):
        y, expected = ((set_on(value), each(tokens(3)))[1] for each in (model, original))
        assert error(y, expected) < 1e-5


COUNTER, LOG = itertools.count(), []
# What the code does on each call, and how many times it has.
EFFECTS = {
    "a counter": (lambda self: setattr(self, "calls", self.calls + 1), lambda m: m.calls),
    "a nested one": (lambda self: self.stats["a"].append(1), lambda m: len(m.stats["a"])),
    "a buffer": (lambda self: self.steps.add_(1), lambda m: int(m.steps)),
    "a new attribute": (lambda self: setattr(self, "ran", 1), lambda m: vars(m).pop("ran", 0)),
    "a global list": (lambda self: LOG.append(1), lambda m: len(LOG)),
    "an iterator": (lambda self: next(COUNTER), lambda m: next(copy.copy(COUNTER))),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_happens_on_each_call(effect):
    act, count = EFFECTS[effect]

    def forward(self, x):
        act(self)
        return x + self.down(F.gelu(self.up(x)))

    members = layers(calls=0, stats={"a": []}, steps=nn.Buffer(torch.zeros(())))
    model = ffncc.accelerate(written(forward, **members), backend="numpy")
    before = count(model)
    model(tokens(3))
    assert count(model) == before + 1 and kinds(model) == ["ffn"] and not paused(model)


def test_hidden_values_that_the_code_stores_elsewhere_stay_tensors():
    stored = []

    def forward(self, x):
        stored.append(hidden := F.gelu(self.up(x)))
        return self.down(hidden)

    original, model = pair(written(forward, **layers()), backend="numpy")
    for each in (original, model):
        each(tokens(3))
    assert error(stored[-1], stored[-2]) < 1e-5


@pytest.mark.parametrize(
    "step", [lambda h: F.relu(h, inplace=True), lambda h: h.__imul__(2), lambda h: F.dropout(h, 0.5)]
)
def test_a_step_that_symbols_cannot_follow_raises(step):
    def forward(self, x, extra=None):
        hidden = self.up(x)
        if extra:
            extra(hidden)
        return self.down(F.gelu(hidden))

    with pytest.raises(ffncc.Error, match="hidden values"):
        ffncc.accelerate(written(forward, **layers()), backend="numpy")(tokens(3), step)


@pytest.mark.parametrize(
    "change", [lambda m: m.append(nn.Tanh()), lambda m: m[2].train(), lambda m: m.pop(1)]
)
def test_a_sequence_may_be_edited(change):
    results = []
    for model in pair(mlp(), backend="numpy"):
        change(model)
        torch.manual_seed(0)
        results.append(model(tokens(3)))
    assert error(*results) < 1e-6


def test_a_wrapper_on_a_whole_block_keeps_its_kernel_and_outlives_restore():
    original, model = pair(block(), backend="numpy")
    with wrapped(model):
        assert error(model(tokens(3)), 2 * original(tokens(3))) < 1e-5 and not paused(model)
        assert torch.equal(restore(model)(tokens(3)), 2 * original(tokens(3)))


def test_a_wrapper_that_was_taken_off_is_no_obstacle():
    model = block()
    with wrapped(model.act), wrapped(model):
        pass
    assert error(ffncc.accelerate(model, backend="numpy")(tokens(3)), block()(tokens(3))) < 1e-5
    assert kinds(model) == ["ffn"] and not paused(model)


def test_a_global_hook_sees_nothing_of_accelerate():
    seen = []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        model = ffncc.accelerate(block(), backend="numpy")
        assert not seen
        model(tokens(3))
    assert seen == [model.norm, model.up, model.act, model.down, model]


@pytest.mark.parametrize(
    "change",
    [
        lambda mixture: setattr(mixture.gate, "top_k", 1),
        lambda mixture: mixture.gate.register_forward_hook(lambda _, args, y: (y[0], 2 * y[1], y[2])),
        lambda mixture: mixture.experts.act_fn.register_forward_hook(doubled),
    ],
)
def test_a_mixture_of_experts_follows_changes_too(change):
    original, model = pair(tiny.make_model("mixtral"), backend="numpy")
    before = tiny.run("mixtral", model)[0]
    for each in (original, model):
        change(each.model.layers[0].mlp)
    expected = tiny.run("mixtral", original)[0]
    assert error(tiny.run("mixtral", model)[0], expected) < 1e-4 < error(before, expected)
    assert list(model.ffncc_report.paused) == ["model.layers.0.mlp"]


@pytest.mark.parametrize("make", [block, inline_block])
def test_torch_compile_follows_changes_before_and_after_it_traces(make):
    torch.compiler.reset()
    original, model = pair(make(), backend="numpy")
    compiled = torch.compile(model, backend="aot_eager")
    assert error(compiled(tokens(3)), original(tokens(3))) < 1e-5
    for each in (original, model):
        each.norm.eps = 1.0
        each.state_dict()["up.weight"].mul_(2)
    assert error(compiled(tokens(3)), original(tokens(3))) < 1e-5
    torch.compiler.reset()
    for each in (original, model):
        each.act.register_forward_hook(doubled)
    assert error(compiled(tokens(3)), original(tokens(3))) < 1e-5


def test_code_that_takes_other_steps_for_another_dtype_runs_itself():
    def forward(self, x):
        y = x + self.down(F.gelu(self.up(x.float())))
        return y.clamp(-1, 1) if x.dtype == torch.float16 else y

    original, model = pair(written(forward, **layers()), backend="numpy")
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        x = tokens(3).to(dtype)
        assert error(model(x), original(x)) < 1e-5
        assert bool(paused(model)) == (dtype != torch.bfloat16)
