import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ffncc
from ffncc.pytorch import restore
from tests.pytorch.models import FF, D, error, kinds, layers, mlp, pair, seeded, tokens, written


def forms(model):
    return [each.form for each in model.ffncc_report.replaced.values()]


ACTIVATIONS = {
    "gelu": lambda h: 0.5 * h * (1 + torch.erf(h / math.sqrt(2))),
    "gelu_tanh": lambda h: 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3))),
    "quick_gelu": lambda h: h * torch.sigmoid(1.702 * h),
    "silu": lambda h: h / (1 + (-h).exp()),
    "relu2": lambda h: F.relu(h, inplace=True).square(),
}


def spelt_layer_norm(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return self.gain * (centred / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 0.02)) + self.shift


NORMS = {
    "layer": lambda: nn.LayerNorm(D, 0.02),
    "bare": lambda: nn.LayerNorm(D, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(D),
    "spelt": lambda: written(
        spelt_layer_norm, gain=nn.Parameter(torch.ones(D)), shift=nn.Parameter(torch.ones(D))
    ),
}


@settings(max_examples=25)
@given(
    st.sampled_from(list(ACTIVATIONS)),
    st.booleans(),
    st.sampled_from(list(NORMS)),
    st.sampled_from(["pre", "post", "sandwich"]),
    st.lists(st.integers(1, 3), max_size=3),
)
def test_a_block_is_one_kernel_however_it_is_spelt(activation, gated, norm, position, shape):
    def forward(self, x):
        h = x if position == "post" else self.norm(x)
        hidden = ACTIVATIONS[activation](self.up(h))
        y = self.down(self.other(h) * hidden if gated else hidden)
        y = x + self.gamma * (self.second(y) if position == "sandwich" else y)
        return self.norm(y) if position == "post" else y

    members = layers(norm=NORMS[norm](), gamma=nn.Parameter(torch.ones(D)))
    members |= {"other": nn.Linear(D, FF, bias=False)} if gated else {}
    members |= {"second": NORMS[norm]()} if position == "sandwich" else {}
    original, model = pair(written(forward, **members), backend="numpy")
    [form] = forms(model)
    # A norm with no scale of its own takes in the layer's.
    assert ("scale" in form.split()) == ((norm, position) != ("bare", "sandwich"))
    assert {activation, "norm", "residual"} <= set(form.split())
    assert error(model(x=tokens(*shape)), original(tokens(*shape))) < 1e-5


def low_rank(self, x):
    return self.base(x) + 0.5 * self.b(self.a(x))


def adapted(depth, out):
    factors = {"a": nn.Linear(depth, 2, bias=False), "b": nn.Linear(2, out, bias=False)}
    return written(low_rank, base=nn.Linear(depth, out), **factors)


def with_members(function, **more):
    return lambda: written(function, **layers() | {name: make() for name, make in more.items()})


AS_WRITTEN = {
    "mish": ("mish", lambda: mlp(nn.Mish())),
    "spelt mish": ("mish", with_members(lambda s, x: s.down((h := s.up(x)) * F.softplus(h).tanh()))),
    "another slope": ("quick_gelu", with_members(lambda s, x: s.down((1.7 * (h := s.up(x))).sigmoid() * h))),
    "a cap": ("clip", with_members(lambda s, x: s.down(F.relu6(10 * s.up(x))))),
    "a leak": ("leaky_relu", with_members(lambda s, x: s.down(F.leaky_relu(s.up(x), 1e-9)))),
    "a softmax": ("reduce", with_members(lambda s, x: s.down(s.up(x).softmax(-1)))),
    "a second reader": ("slice", with_members(lambda s, x: s.down(F.gelu(h := s.up(x))) + h[..., :D])),
    "a second call": ("relu", with_members(lambda s, x: s.down(s.up(x).relu()) + s.up(2 * x)[..., :D])),
    "a learnt slope": (
        "sigmoid",
        with_members(
            lambda s, x: s.down((h := s.up(x)) * (s.beta.exp() * h).sigmoid() * s.gain),
            beta=lambda: nn.Parameter(torch.ones(FF)),
            gain=lambda: nn.Parameter(torch.ones(())),
        ),
    ),
    "a branch beside": (
        "residual",
        with_members(lambda s, x: x + s.down(F.gelu(s.up(x))) + s.side(x), side=lambda: adapted(D, D)),
    ),
    "a branch on each": (
        "silu",
        with_members(
            lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)),
            gate=lambda: adapted(D, FF),
            up=lambda: adapted(D, FF),
            down=lambda: adapted(FF, D),
        ),
    ),
    "three deep": (
        "tanh",
        with_members(lambda s, x: s.down(s.mid(s.up(x).relu()).tanh()), mid=lambda: nn.Linear(FF, FF)),
    ),
    "inside a longer function": (
        "mish",
        with_members(lambda s, x, unused=None: s.down(F.mish(s.up(x), inplace=True)).cumsum(0)),
    ),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_variant_is_one_kernel_that_computes_it_as_written(name):
    word, make = AS_WRITTEN[name]
    original, model = pair(make(), backend="numpy")
    [form] = forms(model)
    assert word in form.split() and not model.ffncc_report.left
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5
    assert not model.ffncc_report.paused
    for key, value in restore(model).state_dict().items():
        assert torch.equal(value, original.state_dict()[key])


def test_blocks_in_a_row_are_replaced_one_by_one():
    assert kinds(ffncc.accelerate(nn.Sequential(mlp(), mlp()), backend="numpy")) == ["ffn", "ffn"]


@pytest.mark.parametrize("alias", [lambda x: x, torch.Tensor.detach, lambda x: x.split(D, -1)[0]])
def test_a_block_that_writes_to_its_callers_tensor_goes_on_doing_so(alias):
    model = written(lambda self, x: self.down(self.up(F.relu(alias(x), True)).tanh()), **layers())
    _, model = pair(model, backend="numpy")
    model(x := tokens(5))
    assert x.min() == 0


NEAR_MISSES = {
    "a read after a write": lambda self, x: self.down(F.relu(h := self.up(x), True) + h),
    "a mix of tokens": lambda self, x: self.down(self.up(x).softmax(0)),
    "a jump": lambda self, x: self.down(F.threshold(self.up(x), 0.5, 3)),
    "an edit in place": lambda self, x: ((h := self.up(x)).mul_(2), self.down(F.gelu(h)))[1],
    "a narrow cast": lambda self, x: self.down(F.gelu(self.up(x)).round().half().float()),
    "a kept value": lambda self, x: (setattr(self, "kept", F.gelu(self.up(x))), self.down(self.kept))[1],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_code_that_only_resembles_a_block_keeps_its_meaning(name):
    original, model = pair(written(NEAR_MISSES[name], **layers()), backend="numpy")
    assert kinds(model) == ["dense", "dense"]
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5


def test_a_norm_with_another_divisor_stays_outside_the_block():
    def forward(self, x):
        h = (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)
        return x + self.down(F.gelu(self.up(h)))

    original, model = pair(written(forward, **layers()), backend="numpy")
    assert forms(model) == ["matmul bias gelu matmul bias"]
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5


def test_bare_parameters_make_a_block_too():
    weights = {"a": torch.ones(D, FF), "b": torch.ones(FF), "c": torch.ones(D, FF)}
    members = {name: nn.Parameter(value) for name, value in weights.items()}
    model = written(lambda self, x: F.linear(F.relu(x @ self.a + self.b), self.c), **members)
    original, model = pair(model, backend="numpy")
    assert forms(model) == ["matmul bias relu matmul"]
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5


def test_a_residual_input_may_come_first_and_broadcast():
    original, model = pair(written(lambda self, r, x: r + self.net(x), net=mlp()), backend="numpy")
    assert forms(model) == ["matmul bias gelu matmul bias residual"]
    for residual, x in ((tokens(5), tokens(2, 5, seed=2)), (tokens(2, 5), tokens(1, 5, seed=2))):
        assert error(model(residual, x=x), original(residual, x)) < 1e-5


def attend_then_feed(self, x, boost=None):
    batch, length, width = x.shape
    assert width == D
    q, k, v = self.qkv(x).split(width, dim=-1)
    x = x + (q @ k.transpose(-1, -2) / math.sqrt(k.size(-1))).softmax(-1) @ v
    gate, up = self.both(x.view(batch * length, width)).chunk(2, dim=-1)
    hidden = F.silu(gate) * up
    return x + self.down(hidden if boost is None else hidden * boost).view_as(x)


def test_a_block_inside_a_longer_function_is_fused_and_an_untraced_path_is_right():
    members = {"qkv": nn.Linear(D, 3 * D), "both": nn.Linear(D, 2 * FF), "down": nn.Linear(FF, D)}
    original, model = pair(written(attend_then_feed, **members), backend="numpy")
    assert kinds(model) == ["dense", "ffn"]
    assert error(model(tokens(2, 5)), original(tokens(2, 5))) < 1e-5
    assert error(torch.compile(model, backend="aot_eager")(tokens(2, 5)), original(tokens(2, 5))) < 1e-5
    assert error(model(tokens(2, 5), boost=2), original(tokens(2, 5), boost=2)) < 1e-5
    assert "another path" in model.ffncc_report.paused["down"]


def test_a_hook_on_a_hidden_layer_keeps_that_block_apart_and_goes_on_working():
    model = mlp()
    model[0].register_forward_hook(lambda module, inputs, output: 3 * output)
    original, model = pair(model, backend="numpy")
    assert kinds(model) == ["dense", "dense"]
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5


def test_layers_that_cannot_be_swapped_are_left_with_a_reason():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def forward(self, x):
        x = self.wrapped(self.own(self.plain(x).tanh()).cos())
        return self.wide(x.double()).float() * self.read.weight.sum(0)

    members = {"plain": nn.Linear(D, D), "own": Doubled(D, D), "read": nn.Linear(D, D)}
    members |= {
        "wide": nn.Linear(D, D).double(),
        "wrapped": nn.utils.parametrizations.weight_norm(nn.Linear(D, D)),
    }
    original, model = pair(written(forward, **members), backend="numpy")
    assert list(model.ffncc_report.replaced) == ["plain"]
    left = model.ffncc_report.left
    assert "code of its own" in left["own"] and "code of its own" in left["wrapped"]
    assert "directly" in left["read"] and "float64" in left["wide"]
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_pytorchs_own_transformer_leaves_its_fast_path_for_our_kernels(norm_first):
    settings = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
    original, model = pair(seeded(nn.Transformer(D, 2, 2, 1, FF, **settings)))
    assert kinds(model) == ["ffn"] * 3
    source, target = tokens(2, 6), tokens(2, 4, seed=2)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    assert error(model(source, target), original(source, target)) < 1e-5
    encoded, expected = (each.encoder(source, src_key_padding_mask=padding) for each in (model, original))
    assert error(encoded, expected) < 1e-5
    with torch.profiler.profile() as profile:
        model(source, target)
    assert not {"aten::gelu", "aten::_transformer_encoder_layer_fwd"} & {
        event.name for event in profile.events()
    }


def test_a_clean_tensor_reaches_the_kernel_with_no_copy():
    model, x = ffncc.accelerate(mlp()), tokens(3, 5)
    with torch.profiler.profile() as profile:
        model(x)
    assert [event.name for event in profile.events()] == ["aten::new_empty", "aten::empty"]


@pytest.mark.parametrize("place", [2, 4])
def test_a_bias_of_minus_infinity_costs_only_its_own_layer_a_kernel(place):
    plain = nn.Sequential(nn.Linear(D, FF), nn.GELU(), nn.Linear(FF, D), nn.ReLU(), nn.Linear(D, D))
    plain[place].bias.data[::3] = -math.inf
    original, model = pair(plain, backend="numpy")
    assert model.ffncc_report.left == {str(place): "its weights hold NaN or infinity"}
    torch.testing.assert_close(model(tokens(5)), original(tokens(5)))


def test_finding_nothing_is_an_error():
    with pytest.raises(ffncc.Error, match=r"found no FFN block or dense layer.*Conv1d is not"):
        ffncc.accelerate(nn.Sequential(nn.Conv1d(2, 2, 3), nn.ReLU()))
    with pytest.raises(ffncc.Error, match="found no FFN block to compile"):
        ffncc.accelerate(nn.Linear(D, D), ffn_only=True)


WRITES = {
    "an operator": lambda x: operator.iadd(x, 1),
    "a method": lambda x: x.mul_(2),
    "an item": lambda x: operator.setitem(x, 0, 3),
    "a flag": lambda x: F.relu(x, inplace=True),
    "a view": lambda x: x[1:].zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_block_sees_its_input_as_it_was_at_the_first_layer(write, mode):
    def forward(self, x):
        h = self.up(x)
        WRITES[write](x)
        return x + self.down(F.gelu(h))

    original, model = pair(written(forward, **layers()), backend="numpy")
    assert kinds(model) == ["ffn"]
    with mode():
        assert error(model(tokens(5)), original(tokens(5))) < 1e-5


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_between_the_gate_and_the_up_projection_raises(compiled):
    def forward(self, x, write=False):
        gate = self.gate(x)
        if write:
            x.mul_(2)
        return self.down(F.silu(gate) * self.up(x))

    original, model = pair(written(forward, **layers(gate=nn.Linear(D, FF))), backend="numpy")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    assert error(run(tokens(5)), original(tokens(5))) < 1e-5
    assert run(tokens(5) * torch.nan).isnan().all()
    with pytest.raises(RuntimeError if compiled else ffncc.Error, match="changed in place"):
        run(tokens(5), write=True)


def test_a_norm_that_writes_to_its_callers_tensor_goes_on_doing_so():
    def norm(self, x):
        x *= torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.gain * x

    members = {"norm": written(norm, gain=nn.Parameter(torch.ones(D))), "net": mlp()}
    model = written(lambda self, x: self.net(self.norm(x)) + x, **members)
    original, model = pair(model, backend="numpy")
    assert error(model(tokens(5)), original(tokens(5))) < 1e-5
