"""PyTorch modules and functions, against themselves in float64."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

import ffncc
from ffncc.frontends.spec.schema import find_activation
from ffncc.frontends.terms import ROW, NotRowwise, Tensor, Terms, lift
from ffncc.frontends.tracing.torch import translate as translation
from ffncc.ir import Input
from ffncc.ir.reference import evaluate
from tests.frontends.tracing.test_numpy import compiled_record

D, FF = 8, 12
GENERATOR = torch.Generator().manual_seed(0)
X, W, B, GAIN = (
    torch.randn(shape, generator=GENERATOR).double() for shape in ((2, 3, D), (FF, D), (FF,), (D,))
)


def check(function, own=None, x=X):
    graph = ffncc.trace(function, x=D)
    with torch.no_grad():
        expected = (own or function)(x.clone())
    y = evaluate(graph, x.reshape(-1, D).numpy())
    np.testing.assert_allclose(y, expected.reshape(y.shape), rtol=1e-5, atol=2e-6)
    return graph


def check_module(module, x=X):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.3 * torch.rand_like(tensor)
    return check(module.eval(), copy.deepcopy(module).double(), x)


def in_place(x):
    h = F.linear(x, W, B)
    gate, up = h.chunk(2, dim=-1)
    F.relu(gate, inplace=True)
    up.mul_(2).add_(gate, alpha=0.5)
    kept = h.clone()
    h **= 2
    h[..., :2] = 1
    torch.tanh(h, out=h)
    return h.masked_fill_(kept > 1, 0) + kept


def reshaping(x):
    batch, length, _ = x.size()
    rows = x.view(batch * length, x.size(-1))
    return torch.addmm(B, rows, W.t(), beta=2, alpha=0.5).view(batch, length, -1) + x.flatten(0, 1).mm(
        W.T
    ).view(*x.shape[:-1], FF)


ORDINARY = [
    in_place,
    reshaping,
    lambda x: x @ W.mT + torch.matmul(x, W.transpose(0, 1)) + torch.einsum("btd,fd->btf", x, W),
    lambda x: F.conv1d(x.transpose(1, 2), W[..., None], B).permute(0, 2, 1).contiguous(),
    lambda x: torch.cat([*x.split([3, 5], -1)[::-1], x.narrow(2, 1, 2), x.tensor_split(3, -1)[2]], dim=-1),
    lambda x: torch.stack([x.max(-1).values, x.min(dim=2)[0], x.amax(-1), x.logsumexp(-1), x[..., 0]], -1),
    lambda x: torch.stack([x.var(-1), x.std(-1, False), torch.var(x, dim=-1, correction=2), x.sum(2)], 2),
    lambda x: (
        x.norm(dim=-1, keepdim=True) + torch.linalg.vector_norm(x, 1, -1).unsqueeze(-1) + x.mean(-1, True)
    ),
    lambda x: (
        F.normalize(x, dim=-1) + F.softmax(x, -1) + x.log_softmax(dim=-1) + torch.softmax(x, 2, x.dtype)
    ),
    lambda x: torch.where(x > 0, x, 0.5) + x.where(x < 1, GAIN) + torch.max(x, torch.zeros_like(x)),
    lambda x: (
        ((x > 0) & ~(x >= 1) | (x == 2)).float() + (x != 0).to(x.dtype) + x.clamp(min=-1) + x.clip(0, 1)
    ),
    lambda x: (
        2
        - x
        + 3 / x
        + 2**x
        + GAIN / x
        - GAIN * x
        + x % 0.7
        + x // 0.3
        + torch.div(x, 2, rounding_mode="trunc")
    ),
    lambda x: torch.addcmul(x, x, GAIN, value=2) + x.lerp(GAIN, 0.3) + torch.sub(x, GAIN, alpha=3) + abs(-x),
    lambda x: (
        F.pad(x[..., 2:], (1, 1), value=3) + x.flip([-1]) + x.roll(2, -1) + x[..., torch.arange(D) // 2]
    ),
    lambda x: F.glu(x) + torch.special.erfc(x[..., ::2]) * torch.special.expit(input=x[..., 1::2]),
    lambda x: F.dropout(x, 0.5, training=False).to("cpu", torch.float64).type_as(GAIN).detach() * GAIN.exp(),
    lambda x: x.float().bfloat16().double(),
    lambda x: torch.sum(x, axis=-1, keepdims=True) * torch.tensor(2.0) + torch.linspace(0, 1, D),
]


@pytest.mark.parametrize("function", ORDINARY)
def test_ordinary_code_keeps_its_meaning(function):
    check(function)


LAYERS = [nn.CELU(2), nn.ELU(0.5), nn.GELU("tanh"), nn.Hardshrink(), nn.Hardsigmoid(), nn.Hardswish()]
LAYERS += [nn.Hardtanh(-2, 1), nn.LeakyReLU(0.3, True), nn.LogSigmoid(), nn.Mish(), nn.PReLU(), nn.ReLU6()]
LAYERS += [nn.SELU(), nn.SiLU(True), nn.Softplus(2, 1), nn.Softshrink(), nn.Softsign(), nn.Tanhshrink()]
LAYERS += [
    nn.Threshold(0.5, 3),
    nn.Dropout(),
    nn.Identity(),
    nn.LayerNorm(FF),
    nn.RMSNorm(FF),
    nn.Softmax(-1),
]
LAYERS += [nn.utils.parametrizations.weight_norm(nn.Linear(FF, FF))]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_each_layer_means_what_pytorch_computes(layer):
    check_module(nn.Sequential(nn.Linear(D, FF), layer, nn.Linear(FF, D)), 3 * X)


def test_a_module_for_rows_is_traced_on_rows():
    check_module(nn.Sequential(nn.Linear(D, FF), nn.BatchNorm1d(FF), nn.PReLU(FF), nn.Softmax(1)), X[0])


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - {"xielu"}))
def test_an_activation_of_transformers_has_the_name_that_a_config_gives_it(name):
    graph = check_module(nn.Sequential(nn.Linear(D, D), ACT2FN[name]))
    is_named = len(graph.nodes) == 4 and graph.output.op == "activation"
    found = graph.output.function if is_named else "identity" if len(graph.nodes) == 3 else None
    if name != "prelu":  # Its slope is learnt.
        assert find_activation(name) == found
    if is_named and name != "prelu":
        spec = {"activation": name, "d_model": D, "d_ff": D, "weights": "random"}
        assert ffncc.load(spec).matmuls[-1].x.slope == graph.output.slope


SIZES = {"hidden_size": D, "intermediate_size": FF, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 4, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
BLOCKS = {
    "bert": lambda model: model.encoder.layer[0].feed_forward_chunk,
    "gpt2": lambda model: lambda x: x + model.h[0].mlp(model.h[0].ln_2(x)),
    "llama": lambda model: lambda x: x + model.layers[0].mlp(model.layers[0].post_attention_layernorm(x)),
    "phi3": lambda model: lambda x: x + model.layers[0].mlp(model.layers[0].post_attention_layernorm(x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", BLOCKS)
def test_a_models_block_gets_the_kernel_of_its_checkpoint(family, dtype, tmp_path):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES))
    model.to(dtype).eval().save_pretrained(tmp_path)
    graph = check(BLOCKS[family](model), BLOCKS[family](copy.deepcopy(model).double()))
    assert compiled_record(graph) == compiled_record(ffncc.load(tmp_path, layer=0))
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_weights_have_their_own_names_and_types_and_are_copied():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.gain = nn.Sequential(nn.Linear(D, D), nn.Tanh()), nn.Parameter(GAIN.clone())

        def forward(self, hidden, skip):
            y = self.net(self.net(hidden.to(self.gain.dtype)))
            return skip + y.float() * self.gain.float(), y

    module = Twice().bfloat16()
    graph = ffncc.trace(module, x=D, skip=D)
    assert {w.name: w.storage for w in graph.weights} == dict.fromkeys(module.state_dict(), "bfloat16")
    rows = X[0].numpy(), X[1].numpy()
    before = evaluate(graph, *rows)
    module.gain.data.zero_()
    np.testing.assert_array_equal(evaluate(graph, *rows), before)


FLOAT32 = GAIN.float()
REFUSED = [
    ("mixes tokens", lambda x: x - torch.mean(x, dim=1, keepdim=True)),
    ("mixes tokens", lambda x: F.softmax(x, dim=0)),
    ("mixes tokens", lambda x: torch.matmul(x, x.transpose(-1, -2))),
    ("mixes tokens", lambda x: torch.relu(x).transpose(0, 1)),
    ("mixes tokens", lambda x: F.conv1d(x.mT, torch.ones(D, D, 3), padding=1).mT),
    ("not an operation", lambda x: F.scaled_dot_product_attention(x, x, x)),
    ("not an operation", lambda x: x + torch.randn_like(x)),
    ("cannot follow", lambda x: x * torch.max(x, -1, True).indices),
    ("branches", lambda x: x if torch.sum(x, -1) > 0 else -x),
    ("number of tokens", lambda x: torch.relu(x) / x.size(1)),
    ("training mode", lambda x: F.dropout(x)),
    ("rounds to float16", lambda x: torch.relu(x).half()),
    ("writes to a weight", lambda x: x * FLOAT32.mul_(2)),
]


@pytest.mark.parametrize(("message", "function"), REFUSED)
def test_what_cannot_be_traced_is_refused_with_its_line(message, function):
    with pytest.raises(ffncc.Error, match=message) as caught:
        ffncc.trace(function, x=D)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert torch.equal(FLOAT32, GAIN.float())


def test_a_module_in_training_mode_is_refused_and_keeps_its_statistics():
    module = nn.BatchNorm1d(D).double()
    with pytest.raises(ffncc.UnsupportedError, match="call eval"):
        ffncc.trace(module, x=D)
    assert not module.running_mean.any() and not module.num_batches_tracked


def test_the_nodes_of_an_fx_graph_translate_one_by_one():
    def function(x, w):
        gate, up = F.linear(x.float(), w).chunk(2, dim=-1)
        return F.silu(gate, True) * up / x.shape[-1], x.cumsum(1)

    terms, values, declined = Terms(), {}, []
    x = Tensor.input(terms, "x", D, (None, None, ROW))
    sources = iter([x, Tensor.stored(terms, translation.constant("w", W))])
    *nodes, _ = torch.fx.symbolic_trace(function).graph.nodes
    for node in nodes:
        op = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
        try:
            is_source = node.op == "placeholder"
            values[node] = (
                next(sources) if is_source else translation.translate(op, args, kwargs, [torch.float32])
            )
        except NotRowwise:
            declined.append(node.target)
    assert declined == ["cumsum"]
    graph = lift([values[nodes[-2]].term], {x.term: Input("x", D)}, "part")
    np.testing.assert_allclose(evaluate(graph, X[0].numpy()), function(X[0], W.float())[0], rtol=1e-5)
