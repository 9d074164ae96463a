"""Ordinary NumPy, against the same code on real arrays."""

import functools
import inspect
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import ffncc
from ffncc.frontends.tracing.numpy import operators as translation
from ffncc.ir.record import to_record
from ffncc.ir.reference import evaluate
from ffncc.passes import SIMPLIFY, pipeline
from ffncc.passes.driver import run_passes
from tests.variants import Arrays, gelu, layer_norm, make_rows, silu, variant_error

D, FF = 8, 12
P = Arrays()
W1, W3, W2, MIX = P.matrix(FF, D), P.matrix(FF, D), P.matrix(D, FF), P.matrix(D, D)
B1, B2, GAIN, SHIFT = P.vector(FF), P.vector(D), P.vector(D, 1), P.vector(D)
X = np.random.default_rng(5).standard_normal((7, D))


def check(function, x=X):
    graph = ffncc.trace(function, x=D)
    np.testing.assert_allclose(evaluate(graph, x), function(x.copy()), rtol=1e-6, atol=1e-6)
    return graph


def edit_a_view(x):
    h = x @ W1.T
    left, right = np.split(h, [4], axis=-1)
    left *= 2
    h += 1
    h[:, 1::3] -= right[:, :4]
    np.maximum(right, 0, out=right)
    return np.hstack([h, left])


def edit_by_mask(x):
    kept = x.copy()
    x[x < 0] = 0
    x[:, 0] = kept[:, -1]
    return x + kept


def fill_zeros(x):
    out = np.zeros_like(x)
    out[..., :3] = x[..., 5:] ** 2
    out += GAIN
    return out


def reuse_a_buffer(x):
    buffer = np.empty_like(MIX)
    for scale in (1, 2):
        np.multiply(MIX, scale, out=buffer)
        x = np.tanh(x @ buffer)
    return x


def flatten_and_back(x):
    *leading, width = x.shape
    assert width == D and x.ndim == 2
    return (x.reshape(-1, 1, width) @ W1.T).reshape(*leading, -1)


ORDINARY = [
    edit_a_view,
    edit_by_mask,
    fill_zeros,
    reuse_a_buffer,
    flatten_and_back,
    lambda x: x,
    lambda x: np.dot(x, W1.T) + x.dot(W3.T) + np.inner(x, W1) + np.tensordot(x, W1, ([-1], [1])),
    lambda x: np.einsum("td,fd->tf", x, W1) + np.einsum("df,...d->...f", W2, x) + np.einsum("ij,jk", x, W2),
    lambda x: np.einsum("td,d->td", x, GAIN) * np.einsum("td,d->t", x, GAIN)[:, None],
    lambda x: (W2 @ np.tanh(W1 @ x.T + B1[:, None])).T,
    lambda x: x * (x @ GAIN)[:, np.newaxis] + np.vecdot(x, x).reshape(-1, 1),
    lambda x: (x.T - x.mean(1)).T / np.expand_dims(x.std(axis=-1, ddof=1), -1),
    lambda x: np.stack([x.sum(1), x.max(1), np.min(x, -1), x.var(1), x[:, 0], x[..., -1]], axis=1),
    lambda x: np.stack([np.linalg.norm(x, order, -1) for order in (None, 1, 3, np.inf)], -1),
    lambda x: (e := np.exp(x - np.amax(x, axis=-1, keepdims=True))) / np.add.reduce(e, -1, keepdims=True),
    lambda x: np.concatenate([*np.array_split(x, 3, 1)[::-1], x[:, ::-2], x[:, 1:][:, ::3]], axis=-1),
    lambda x: x[:, [3, 0, 0, 7]] + np.take(x, np.arange(4), axis=1) + x[:, np.median(GAIN) < GAIN],
    lambda x: np.roll(x, 3, -1) + np.flip(x, 1) * np.tile(x[:, :2], 4) + np.repeat(x[:, :2], 4, axis=1),
    lambda x: np.pad(x, ((0, 0), (1, 3)), constant_values=2) + np.concatenate([x, np.ones_like(x[:, :4])], 1),
    lambda x: np.where((x > 0) & ~(x > 1) | (x < -1), x, GAIN) + ((x > 0) + (x > 1)) + (x != 0).astype(int),
    lambda x: (
        np.where(GAIN > 1, x, np.zeros_like(x)) * (x > 1).any(-1, keepdims=True) + (x > -1).all(1)[:, None]
    ),
    lambda x: x.clip(-1, 1) + np.clip(x, None, GAIN) + np.clip(x, min=0.5) + np.round(x, 1),
    lambda x: 2**x + np.abs(x) ** GAIN + x**-2 + 1 / (3 - x) + x // 0.3 + x % 0.7 + (GAIN - x) / GAIN,
    lambda x: (
        sum([x.astype(np.float32), x.astype(x.dtype), x * [1, 2, 3, 4, 5, 6, 7, 8]]) / x.shape[-1] ** 0.5
    ),
    lambda x: x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64),
    lambda x: x.mean(-1, keepdims=True) * GAIN + np.full_like(x, 3),
    lambda x: x @ W1.T.astype(np.float16) + x @ np.arange(D * FF).reshape(D, FF),
]


@pytest.mark.parametrize("function", ORDINARY)
def test_ordinary_code_keeps_its_meaning(function):
    check(function)


UFUNCS = [
    ufunc
    for name in translation.HANDLERS
    if isinstance(ufunc := getattr(np, name, getattr(scipy.special, name, None)), np.ufunc)
    and not ufunc.signature
    and not name.startswith(("bitwise", "invert"))
]


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_means_what_numpy_computes(ufunc):
    def function(x):
        return 1.0 * ufunc(*(x, x[:, ::-1])[: ufunc.nin])

    x = np.vstack([X, [0, 1, -1, 0.5, 2.5, -1, 1e-9, 0], [30, -30, 1e-20, 1, 1, 1, 1, np.nan]])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            evaluate(ffncc.trace(function, x=D), x), function(x), rtol=1e-7, atol=1e-20
        )


UNARY = [np.tanh, np.abs, np.sin, np.negative, gelu, silu, np.square, scipy.special.expit, np.floor]
UNARY += [
    lambda x: np.maximum(x, 0),
    lambda x: np.clip(x, -1, 0.5),
    lambda x: x * 1.5,
    lambda x: 1 - x,
    lambda x: x * GAIN,
    lambda x: x + SHIFT,
    lambda x: x @ MIX,
    lambda x: x[:, ::-1],
    lambda x: x - x.mean(-1, keepdims=True),
    lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
    lambda x: layer_norm(x, GAIN, SHIFT, 0.1),
]
BINARY = [operator.add, operator.sub, operator.mul, np.maximum, np.minimum]
BINARY += [
    lambda a, b: a / (1 + b * b),
    lambda a, b: a * b.max(-1, keepdims=True),
    lambda a, b: np.where(a > 0.25, a, b),
    lambda a, b: np.concatenate([a[:, :3], b[:, 3:]], -1),
    lambda a, b: a / np.sqrt(b.var(-1, keepdims=True) + 0.1),
]
PLACE = st.integers(1, 4)
STEP = st.tuples(st.sampled_from(UNARY), PLACE) | st.tuples(st.sampled_from(BINARY), PLACE, PLACE)


@settings(max_examples=150)
@given(st.lists(STEP, min_size=1, max_size=10))
def test_a_random_expression_keeps_its_meaning(steps):
    def function(x, other):
        values = [other, x, other, x]
        for step, *places in steps:
            values.append(step(*(values[-place] for place in places)))
        return values[-1], values[-2]

    graph, rows = ffncc.trace(function, x=D, other=D), (X, X[::-1] / 2)
    expected = np.hstack(function(*rows))
    np.testing.assert_allclose(evaluate(graph, *rows), expected, rtol=1e-7, atol=1e-9)


def rms_norm(x):
    return GAIN * (x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6))


def joint_gate(x):
    gate, up = np.split(rms_norm(x) @ np.vstack([W1, W3]).T, 2, axis=-1)
    return x + (up * silu(gate)) @ W2.T


DENSE = {"w1": W1, "b1": B1, "w2": W2, "b2": B2}
LAYER = {"norm_scale": GAIN, "norm_bias": SHIFT}
LLAMA = {
    "activation": "swiglu",
    "residual": True,
    "norm": {"kind": "rms", "position": "pre", "eps": 1e-6},
    "weights": {"w_gate": W1, "w_up": W3, "w_down": W2, "norm_scale": GAIN},
}
SPECS = [
    ({"activation": "relu", "weights": DENSE}, lambda x: np.maximum(x @ W1.T + B1, 0) @ W2.T + B2),
    (
        {
            "activation": "gelu",
            "residual": True,
            "norm": {"kind": "layer", "position": "post", "eps": 1e-5},
            "weights": DENSE | LAYER,
        },
        lambda x: layer_norm(x + gelu(x @ W1.T + B1) @ W2.T + B2, GAIN, SHIFT),
    ),
    (
        {"activation": "leaky_relu", "slope": 0.2, "residual": "parallel", "weights": DENSE},
        lambda x, residual: B2 + residual + np.maximum(h := B1 + x @ W1.T, 0.2 * h) @ W2.T,
    ),
    (LLAMA, lambda x: x + (silu(rms_norm(x) @ W1.T) * (rms_norm(x) @ W3.T)) @ W2.T),
    (LLAMA, joint_gate),
]


def compiled_record(graph):
    return to_record(run_passes(graph, [*SIMPLIFY, *pipeline()])[-1].graph)


@pytest.mark.parametrize(("spec", "function"), SPECS)
def test_a_plain_block_gets_the_kernel_of_its_spec(spec, function):
    graph = ffncc.load(spec)
    assert compiled_record(ffncc.trace(function, **graph.ports.inputs)) == compiled_record(graph)


def test_weights_are_copied_and_named_and_one_array_is_one_weight():
    class Block:
        def __init__(self):
            self.layers = [{"w": MIX.copy()}, {"w": MIX.copy()}]

        def __call__(self, x, gain=GAIN):
            first, second = (layer["w"] for layer in self.layers)
            y = np.einsum("td,fd->tf", np.tanh(x @ first.T), first) @ second.T
            return (y * gain + (SHIFT + 1)) @ first

    graph = check(block := Block())
    assert [w.name for w in graph.weights] == ["layers.0.w", "layers.1.w", "gain", "vector", "layers.0.w.2"]
    before = evaluate(graph, X)
    block.layers[0]["w"][...] = 0
    np.testing.assert_array_equal(evaluate(graph, X), before)


def test_inputs_come_in_the_functions_order():
    def function(gain, h, *, skip, unused=None):
        return [skip + gain * h[:, :2], h]

    graph = ffncc.trace(functools.partial(function, GAIN[:2]), unused=3, skip=2, x=D)
    assert str(graph.ports) == f"x: {D}, unused: 3, skip: 2 -> 2, {D}"


def test_code_for_batches_of_sequences_is_traced_on_those():
    def function(x):
        batch, length, width = x.shape
        return (x.reshape(batch * length, width) @ MIX).reshape(batch, length, width) - x.mean(2)[..., None]

    np.testing.assert_allclose(evaluate(ffncc.trace(function, x=D), X), function(X[None])[0])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1e-3 * np.tanh(x),
        lambda x: np.tanh(x @ MIX + SHIFT) / 2,
        lambda x: np.sin(x * GAIN) - 0.1,
    ],
)
def test_a_chain_of_5000_nodes_is_traced(step):
    def chain(x):
        return functools.reduce(lambda h, _: step(h), range(1700), x)

    graph, rows = ffncc.trace(chain, x=D), make_rows({"x": D}, 3)
    assert len(graph.nodes) > 5000
    assert variant_error(evaluate(graph, rows["x"]), chain, rows) < 1e-9


REFUSED = [
    ("mixes tokens", lambda x: x - x.mean(0)),
    ("mixes tokens", lambda x: x / np.linalg.norm(x)),
    ("mixes tokens", lambda x: x - x.max()),
    ("mixes tokens", lambda x: x - x.mean(-1)),
    ("mixes tokens", lambda x: x @ x.T @ x),
    ("mixes tokens", lambda x: MIX @ x),
    ("mixes tokens", lambda x: x[::-1]),
    ("mixes tokens", lambda x: x + x[0]),
    ("mixes tokens", lambda x: np.roll(x, 1)),
    ("mixes tokens", lambda x: np.concatenate([x, x])),
    ("mixes tokens", lambda x: (x[:, None] * x[None]).sum(1)),
    ("mixes tokens", lambda x: np.einsum("td,sd->ts", x, x)),
    ("mixes tokens", lambda x: x.T.reshape(-1, D)),
    ("from token to token", lambda x: x + MIX),
    ("branches", lambda x: x if (x.sum(-1) > 0) else -x),
    ("Python number", lambda x: x * float(x[:, 0])),
    ("by their values", lambda x: x[x[:, 0] > 0]),
    ("number of tokens", lambda x: x / x.shape[0]),
    ("number of tokens", lambda x: x / len(x)),
    ("number of tokens", lambda x: x if x.shape[0] == 1 else -x),
    ("loops over tokens", lambda x: np.stack([row * 2 for row in x])),
    ("`cumsum` is not an operation", lambda x: np.cumsum(x, axis=0)),
    ("`argsort` is not an operation", lambda x: x.argsort()),
    ("np.asarray", lambda x: np.asarray(x)),
    ("plain array", lambda x: scipy.special.softmax(x, -1)),
    ("several axes", lambda x: x.reshape(-1, 2, 4).sum(1)),
    ("rounds to float16", lambda x: x.astype(np.float16)),
    ("unexpected keyword argument 'where'", lambda x: x.sum(-1, keepdims=True, where=GAIN > 1)),
    ("keep the last axis", lambda x: x.sum(-1)),
    ("widths 8 and 12", lambda x: x + B1),
    (r"W1: has shape \(8, 12\)", lambda x: x @ W1),
    ("holds NaN", lambda x: x * (GAIN * np.nan)),
    ("ZeroDivisionError", lambda x: x * (1 / 0)),
    ("returns a dict", lambda x: {"y": x}),
    ("returns a ndarray", lambda x: (x, GAIN)),
    ("NaN or infinity for every token", lambda x: np.log(-1 - x * x)),
    ("differs from the function", lambda x: x * np.random.default_rng().random(D)),
    ("differs from the function", lambda x: x * (2 if isinstance(x, np.ndarray) else 3)),
    ("missing a required argument: 'skip'", lambda x, skip: x),
]


@pytest.mark.parametrize(("message", "function"), REFUSED)
def test_what_cannot_be_traced_is_refused_with_its_line(message, function):
    with pytest.raises(ffncc.Error, match=message) as caught:
        ffncc.trace(function, x=D)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


def test_the_line_is_that_of_the_innermost_helper():
    def helper(h):
        h = h + 1
        return h - h.mean(axis=0)

    with pytest.raises(
        ffncc.UnsupportedError, match=f":{inspect.getsourcelines(helper)[1] + 2}: `mean` mixes"
    ):
        ffncc.trace(lambda x: helper(x) @ MIX, x=D)


@pytest.mark.parametrize(
    ("function", "widths", "message"),
    [
        (np.tanh, {}, "each input's width"),
        (np.tanh, {"x": 0}, "x is 0"),
        (np.tanh, {"x": 7.5}, "x is 7.5"),
        (np.tanh, {"x": X}, "give its width"),
        ("model.onnx", {"x": D}, "expected a function"),
        (lambda x: x, {"x": D, "y": D}, "unexpected keyword argument 'y'"),
    ],
)
def test_a_wrong_call_says_how_to_mend_it(function, widths, message):
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.trace(function, **widths)
