"""Numbers that other runtimes have got wrong, on every backend.

Each is tried in a tiny block and in one wide enough for a CPU's matrix instructions.
"""

import numpy as np
import pytest

import ffncc
from ffncc.backend import find_backend
from ffncc.compiler.build import build
from ffncc.ir import Precision, Weight
from ffncc.ir.block import Block, Dense, FeedForward, Normalizer
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.quantize import Rounding
from ffncc.support.options import Options
from tests.blocks import make_graph, make_inputs

WIDE = 128


def dense(name, values, dtype=np.float32):
    return Dense(Weight(name, np.asarray(values, dtype)))


def averaging(name, width):
    """Maps a constant token to itself, by weights that are all positive and need all of float32."""
    wobble = (2**-12 + 2**-22) * (-1) ** np.arange(width) if width > 1 else 0
    return dense(name, np.ones((width, width)) / width * (1 + wobble))


@pytest.fixture(scope="module", params=[1, WIDE])
def activate(request, backend):
    width = request.param

    def run(function, values):
        graph = Block(width, FeedForward(averaging("w1", width), averaging("w2", width), function)).graph()
        y = ffncc.compile(graph, backend=backend)(np.repeat(np.float32(values)[:, None], width, axis=1))
        return y.T

    return run


def assert_rows(actual, expected, rtol=2e-6):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=rtol, atol=0)


def test_erf_and_tanh_gelu_are_different_functions(activate):
    assert_rows(activate("gelu", [-1, -2.7]), [-0.15865525, -0.00936083], 1e-5)
    assert_rows(activate("gelu_tanh", [-1, -2.7]), [-0.15880801, -0.00888759], 1e-5)


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
def test_large_inputs_pass_through_and_very_negative_ones_give_zero(activate, function):
    first = 10.49971 if function == "silu" else 10.5
    assert_rows(activate(function, [10.5, 1e4, 1e30, -1e4, -1e30]), [first, 1e4, 1e30, 0, 0])


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
def test_infinity_passes_through(activate, function):
    assert_rows(activate(function, [200, np.inf]), [200, np.inf])


@pytest.mark.parametrize("function", ["relu", "gelu"])
def test_an_activation_keeps_nan_in_its_own_token(activate, function):
    assert_rows(activate(function, [20, np.nan, 30]), [20, np.nan, 30])


@pytest.fixture(scope="module", params=["pre-4", "post-4", f"pre-{WIDE}", f"post-{WIDE}"])
def normalize(request, backend):
    position, width = request.param.split("-")
    width = int(width)

    def run(kind, tokens, bias=0.0):
        vectors = (Weight(name, np.full(width, v, np.float16)) for name, v in [("scale", 1), ("bias", bias)])
        norm = Normalizer(kind, 1e-5, *list(vectors)[: 2 if kind == "layer" else 1])
        if position == "pre":
            block = Block(width, dense("w", np.eye(width), np.float16), pre_norm=norm)
        else:
            block = Block(width, dense("w", np.zeros((width, width)), np.float16), "x", post_norm=norm)
        y = ffncc.compile(block.graph(), backend=backend)(np.tile(tokens, width // len(tokens)))
        return y.reshape(-1, len(tokens))

    return run


def test_layer_norm_is_not_lost_under_a_large_mean(normalize):
    assert_rows(normalize("layer", [80000, 80001, 80002, 80003]), [-1.341635, -0.447212, 0.447212, 1.341635])


def test_layer_norm_uses_the_eps_it_was_given(normalize):
    assert_rows(normalize("layer", [0.001, -0.001]), [0.301511, -0.301511])


def test_a_constant_token_normalizes_to_the_bias_and_zeros_to_zeros(normalize):
    assert_rows(normalize("layer", [1234.567], bias=0.25), 0.25)
    assert_rows(normalize("rms", [0]), 0)


def test_rms_norm_with_float16_weights_does_not_square_in_float16(normalize):
    assert_rows(normalize("rms", [8000]), 1)


@pytest.mark.parametrize("width", [2, WIDE])
def test_float16_weights_do_not_limit_hidden_values_or_the_residual_to_float16(backend, width):
    up, down = (dense(name, np.eye(width) * size, np.float16) for name, size in [("w1", 260), ("w2", 0.5)])
    f = ffncc.compile(Block(width, FeedForward(up, down, "relu"), "x").graph(), backend=backend)
    assert_rows(f(np.full(width, 256)), 66_560 / 2 + 256)
    assert_rows(f(np.full(width, 66_560)), 66_560 * 131)


def in_every_precision(graph, backend):
    options = Options(backend=backend)
    offered = find_backend("tvm" if backend == "numpy" else backend).abilities(options).precisions
    for precision in (Precision(), *offered):
        passes = pipeline(roundings=[Rounding((matmul.w.name,), precision) for matmul in graph.matmuls])
        yield precision, build(run_passes(graph, passes)[-1].graph, options)


def test_a_huge_token_and_a_nan_change_no_neighbour_in_any_precision(backend):
    graph = make_graph("bare", WIDE, WIDE)
    x = make_inputs(graph, 20)[0]
    loud = x.copy()
    loud[3] *= 10_000
    loud[7, 5] = np.nan
    for precision, kernel in in_every_precision(graph, backend):
        quiet, y = kernel(x)[0], kernel(loud)[0]
        np.testing.assert_array_equal(np.delete(y, [3, 7], 0), np.delete(quiet, [3, 7], 0), str(precision))
        assert np.isnan(y[7]).all() and np.isfinite(y[3]).all(), precision


def test_products_at_the_extremes_do_not_saturate_in_any_precision(backend):
    # One value of each matrix needs all of float32, so that these are the kernels of the test above.
    up, down = np.full((WIDE, WIDE), 127.0), np.eye(WIDE)
    up[-1, -1], down[-1, -1] = 0.1, 0.1
    graph = Block(WIDE, FeedForward(dense("up", up), dense("down", down), "relu")).graph()
    x = np.float32([[255, 255] + [0] * (WIDE - 2), [255] * WIDE])
    for precision, kernel in in_every_precision(graph, backend):
        rtol = {
            "bfloat16": 2**-8,
            "int16": 1e-3,
            "int12": 3e-3,
            "int8": 0.03,
            "int8u": 0.03,
            "int6": 0.1,
            "int4": 0.3,
        }.get(str(precision.weights), 2**-16)
        np.testing.assert_allclose(kernel(x)[0][:, 0], [64_770, 32_385 * WIDE], rtol, err_msg=str(precision))
