"""Hard numbers, in the backend and in the exported file under a default ONNX Runtime session."""

import numpy as np
import pytest

import ffncc
from ffncc.ir import Activation, Graph, Input, MatMul, Residual, Routing, Weight
from ffncc.ir.activations import FUNCTIONS
from ffncc.ir.block import Block, Dense, FeedForward, Mixture, Normalizer
from ffncc.ir.reference import evaluate
from tests.blocks import FORMS, make_graph, make_inputs, worst_error
from tests.frontends.onnx.models import run_file


@pytest.fixture(params=["backend", "file"])
def run(request, tmp_path):
    def call(graph, x, residual=None):
        x = np.asarray(x, np.float32)
        if request.param == "backend":
            return ffncc.compile(graph, backend="onnx")(x, residual=residual)
        ffncc.export_onnx(graph, tmp_path / "block.onnx", rank=2)
        return run_file(tmp_path / "block.onnx", x, residual)

    return call


def identity(name, size, dtype=np.float32):
    return Dense(Weight(name, np.eye(size, dtype=dtype)))


def alone(function):
    return Block(1, FeedForward(identity("w1", 1), identity("w2", 1), function)).graph()


def normed(kind, size, eps=1e-5, bias=None, dtype=np.float32):
    scale = Weight("scale", np.ones(size, dtype))
    return Block(size, identity("w", size, dtype), post_norm=Normalizer(kind, eps, scale, bias)).graph()


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        ("gelu", [-1, -2.7], [-0.15865525, -0.00936083]),
        ("gelu_tanh", [-1, -2.7], [-0.15880801, -0.00888759]),
        ("silu", [10.5], [10.49971]),
    ],
)
def test_known_values(run, function, x, expected):
    np.testing.assert_allclose(run(alone(function), np.c_[x])[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_tails_are_accurate_relative_to_their_own_size(run, function):
    x = np.linspace(-8, 12, 801, dtype=np.float32)[:, None]
    np.testing.assert_allclose(run(alone(function), x), evaluate(alone(function), x), rtol=1e-5)


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu", "quick_gelu", "relu"])
@pytest.mark.parametrize("width", [1, 64], ids=["formulas", "usual spellings"])
def test_extreme_arguments_reach_their_limits(run, function, width):
    # Channel 0 feeds every hidden unit. The residual is 0 in the last channel, unless that is channel 0.
    x, first = Input("x", width), np.zeros((width, width), np.float32)
    first[:, 0] = 1
    hidden = Activation(MatMul(x, Weight("w", first)), function)
    graph = Graph(Residual(hidden, x) if width > 1 else hidden)
    tokens = np.zeros((8, width), np.float32)
    tokens[:, 0] = [1e4, 1e30, np.inf, -1e4, -1e30, -3e38, -np.inf, np.nan]
    np.testing.assert_allclose(run(graph, tokens)[:, -1], [1e4, 1e30, np.inf, 0, 0, 0, 0, np.nan], rtol=2e-7)


@pytest.mark.parametrize("form", FORMS)
def test_a_nan_or_a_huge_token_stays_in_its_own_row(run, form):
    graph = make_graph(form, 64, 64)
    x, residual = make_inputs(graph, 6)
    x[1, 5] = np.nan
    x[2] *= 10_000
    y, others = run(graph, x, residual), [0, 3, 4, 5]
    assert np.isnan(y[1]).all()
    assert worst_error(y[others], evaluate(graph, x, residual)[others]) < 2e-6


def test_layer_norm_does_not_cancel_far_from_zero(run):
    y = run(normed("layer", 4), [[80000, 80001, 80002, 80003]])
    np.testing.assert_allclose(y[0], [-1.341635, -0.447212, 0.447212, 1.341635], rtol=1e-6)


def test_eps_is_the_graphs_own(run):
    np.testing.assert_allclose(
        run(normed("layer", 2), [[0.001, -0.001]])[0], [0.301511, -0.301511], rtol=2e-6
    )
    np.testing.assert_allclose(run(normed("layer", 2, 1e-12), [[1e-6, -1e-6]])[0, 0], 0.5**0.5, rtol=1e-6)


@pytest.mark.parametrize("size", [7, 768])
def test_a_constant_token_gives_the_norms_bias(run, size):
    bias = Weight("bias", np.arange(size, dtype=np.float32))
    tokens = np.c_[[0, 0.1, -3.3, 80000.7, 1e30]] * np.ones(size)
    np.testing.assert_array_equal(run(normed("layer", size, 1e-12, bias), tokens), [bias.values] * 5)


def test_rms_norm_of_zeros_and_of_large_values_with_float16_weights(run):
    y = run(normed("rms", 64, dtype=np.float16), np.c_[[0, 8000]] * np.ones(64))
    np.testing.assert_allclose(y, np.c_[[0, 1]] * np.ones(64), rtol=1e-6)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms_hold_where_float32_squares_overflow(run, kind):
    x = (np.c_[[1e13, 1e20, 1e30, 1e37]] * [1, -2, 0.5, 3]).astype(np.float32)
    assert worst_error(run(normed(kind, 4), x), evaluate(normed(kind, 4), x)) < 1e-6


def test_values_past_float16_survive_float16_weights(run):
    core = FeedForward(
        Dense(Weight("w1", np.full((1, 1), 260, np.float16))), identity("w2", 1, np.float16), "relu"
    )
    assert run(Block(1, core, "x").graph(), [[256], [66_560]]).tolist() == [[66_816], [66_560 * 261]]


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("kind", ["dense", "pruned", "experts"])
def test_a_tiny_token_that_the_norm_and_weights_send_into_the_tail_stays_accurate(run, function, kind):
    rng, signs = np.random.default_rng(0), np.resize(np.float32([1, -1]), 64)
    w1 = (signs + rng.normal(0, 0.1, (64, 64))) * (14 if function == "silu" else 5) / 64 / 30
    w1[: 32 * (kind == "pruned")], w2 = 0, np.eye(64)
    if kind == "experts":
        w1, w2 = np.stack([w1, -w1]), np.stack([w2, w2])
    core = FeedForward(*(Dense(Weight(n, np.float32(w))) for n, w in [("w1", w1), ("w2", w2)]), function)
    if kind == "experts":
        core = Mixture(Dense(Weight("router", np.stack([-signs, signs]))), Routing(1), core)
    norm = Normalizer("rms", 0, Weight("gamma", np.full(64, 30, np.float32)))
    graph, x = Block(64, core, "x", norm).graph(), -1e-6 * signs[None]
    assert worst_error(run(graph, x), evaluate(graph, x)) < 1e-5


def test_a_wide_block_whose_biases_hold_it_in_the_tail_stays_accurate(run):
    up = Dense(identity("w1", 64).weight, Weight("b1", np.full(64, -4.5, np.float32)))
    graph = Block(64, FeedForward(up, identity("w2", 64), "gelu"), "x").graph()
    x = 1e-6 * make_inputs(graph, 3)[0]
    assert worst_error(run(graph, x), evaluate(graph, x)) < 1e-5
