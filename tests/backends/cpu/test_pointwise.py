"""The nodes that need no matmul, against NumPy in float64."""

import numpy as np
import pytest

import ffncc
from ffncc.ir import Activation, Concat, Graph, Input, MatMul, Norm, Pointwise, Reduce, Slice, Weight
from ffncc.ir.activations import FUNCTIONS
from ffncc.ir.reference import outputs_of
from ffncc.ir.scalars import SCALARS
from tests.backends.cpu.kernels import RUNNABLE, kernel_for
from tests.blocks import worst_error

SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, 1e-42, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("target", dict.fromkeys([RUNNABLE[0], RUNNABLE[-1]]))
def test_every_scalar_function_is_right_to_the_last_bits_and_at_the_edges(target):
    rng, (a, b) = np.random.default_rng(0), np.meshgrid(SPECIAL, SPECIAL)
    sizes = [*rng.uniform(0, 12, 2000), *np.geomspace(1e-30, 3e38, 2000)]
    a = np.float32([*a.ravel(), *(sizes * rng.choice([-1, 1], 4000))]).reshape(-1, 23)
    b = np.float32(
        [*b.ravel(), *np.where(rng.random(4000) < 0.5, rng.normal(0, 3, 4000), rng.integers(-4, 5, 4000))]
    ).reshape(a.shape)
    x, y = Input("x", 23), Input("y", 23)
    graph = Graph([Pointwise(name, (x, y, 7.0)[: scalar.operands]) for name, scalar in SCALARS.items()])
    for name, got, exact in zip(
        SCALARS, kernel_for(graph, target)(a, b), outputs_of(graph, a, b), strict=True
    ):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, exact.astype(np.float32), 2.5e-7, 2e-45, err_msg=name)


def test_every_activation_matches_its_meaning():
    x, rows = Input("x", 50), np.linspace(-7, 7, 1000, dtype=np.float32).reshape(-1, 50)
    graph = Graph([Activation(x, function) for function in FUNCTIONS])
    for name, got, exact in zip(FUNCTIONS, kernel_for(graph)(rows), outputs_of(graph, rows), strict=True):
        np.testing.assert_allclose(got, exact, 1e-5, err_msg=name)


@pytest.mark.parametrize("width", [7, 32, 77])
def test_slices_joins_and_sums_feed_matmuls_and_outputs(width):
    rng = np.random.default_rng(0)
    x, skip = Input("x", width), Input("skip", 3)
    largest = Reduce(x, "max")
    powers = Pointwise("exp", (Pointwise("subtract", (x, largest)),))
    softmax = Pointwise("divide", (powers, Reduce(powers, "sum")))
    joined = Concat((Slice(x, 1, 6), skip, largest, Slice(softmax, width - 1, -1, -2), Slice(x, 2, 3)))
    weight = Weight("w", rng.standard_normal((9, joined.width), np.float32))
    spread = Pointwise("multiply", (largest, Weight("v", rng.standard_normal(5, np.float32))))
    normed = Norm(MatMul(joined, weight), "layer", 1e-5)
    graph = Graph([softmax, normed, joined, largest, x, spread, normed], inputs=[x, Input("unused", 2), skip])
    rows = [rng.standard_normal((1100, size), np.float32) for size in (width, 2, 3)]
    for got, exact in zip(kernel_for(graph)(*rows), outputs_of(graph, *rows), strict=True):
        assert worst_error(got, exact) < 2e-6
    rows[0][1, width // 2] = np.nan
    assert np.isnan(kernel_for(graph)(*rows)[3][:3, 0]).tolist() == [False, True, False]


def test_a_chain_that_reads_each_value_twice_does_not_take_exponential_time_to_build():
    node = Input("x", 16)
    for step in range(200):
        node = Pointwise("add", (Pointwise("maximum", (node, -float(step))), 0.25))
    assert ffncc.compile(Graph(node))(np.full(16, -4)).tolist() == [50] * 16


def test_a_chain_of_thousands_of_nodes_compiles_in_little_scratch():
    node = x = Input("x", 16)
    for step in range(2500):
        node = Pointwise("add", (Pointwise("multiply", (node, 0.5)), x if step % 2 else 1.0))
    f = ffncc.compile(Graph(node))
    np.testing.assert_allclose(f(np.full(16, 4)), 6, 1e-6)
    assert f.kernel.build.shared_scratch < 1 << 20
