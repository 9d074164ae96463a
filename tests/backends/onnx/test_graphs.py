"""Any function of one token, as a file under ONNX Runtime's default session."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ffncc
from ffncc import ir
from ffncc.ir import Concat, Graph, Input, MatMul, Pointwise, Reduce, Slice, Weight
from ffncc.ir.record import to_record
from ffncc.ir.reference import outputs_of
from ffncc.ir.scalars import SCALARS
from tests.blocks import Parts, worst_error
from tests.variants import VARIANTS, make_rows, make_variant, variant_error

SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, 1e-42, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "block.onnx"


def exported(graph, path, rank=2):
    ffncc.export_onnx(graph, path, rank=rank)
    session = ort.InferenceSession(path)
    return lambda *inputs: session.run(graph.ports.output_names, dict(zip(graph.inputs, inputs, strict=True)))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_traced_variant_matches_its_own_function_run_exported_and_loaded_back(name, path):
    function, widths = make_variant(name)
    graph, inputs = ffncc.trace(function, **widths), make_rows(widths, 9)
    run = exported(graph, path, rank=3)
    for outputs in (
        ffncc.compile(graph, backend="onnx")(**inputs),
        [y[0] for y in run(*(rows[None] for rows in inputs.values()))],
        outputs_of(loaded := ffncc.load(path), *inputs.values()),
    ):
        assert variant_error(outputs, function, inputs) < 1e-5
    assert str(loaded.ports) == str(graph.ports)
    empty = run(*(np.zeros((2, 0, width), np.float32) for width in widths.values()))
    assert [y.shape for y in empty] == [(2, 0, width) for width in graph.ports.outputs]


def test_the_partition_between_two_attentions_has_the_short_gelu(path):
    function, widths = make_variant("between_attentions", 64, 64)
    ffncc.export_onnx(ffncc.trace(function, **widths), path)
    assert "Erf" in [node.op_type for node in onnx.load(path).graph.node]


def test_an_activation_that_is_an_output_too_keeps_its_tail(path):
    x = Input("x", 64)
    hidden = ir.Activation(x, "gelu")
    rows = np.full((1, 64), -6, np.float32)
    y = exported(Graph([ir.Residual(hidden, x), hidden]), path)(rows)
    np.testing.assert_allclose(y[1], -5.9195259e-09, 1e-5)


def test_every_scalar_function_is_right_to_the_last_bits_and_at_the_edges(path):
    rng, (a, b) = np.random.default_rng(0), np.meshgrid(SPECIAL, SPECIAL)
    sizes = [*rng.uniform(0, 12, 2000), *np.geomspace(1e-30, 1e8, 2000)]
    a = np.float32([*a.ravel(), *(sizes * rng.choice([-1, 1], 4000))]).reshape(-1, 23)
    b = np.float32([*b.ravel(), *rng.normal(0, 3, 2000), *rng.integers(-4, 5, 2000)]).reshape(a.shape)
    x, y = Input("x", 23), Input("y", 23)
    graph = Graph([Pointwise(name, (x, y, 7.0)[: scalar.operands]) for name, scalar in SCALARS.items()])
    for name, got, exact in zip(SCALARS, exported(graph, path)(a, b), outputs_of(graph, a, b), strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, exact.astype(np.float32), 6e-7, 1e-44, err_msg=name)


def test_numbers_and_weights_may_stand_on_either_side(path):
    x, vector = Input("x", 1), Weight("v", np.float16([0, 1.5, -2]))
    operands = [
        (x, vector),
        (vector, x),
        *(pair for n in (2, 0.5, np.inf) for pair in ((x, n), (n, x))),
    ]
    functions = ("subtract", "power", "minimum", "less")
    nodes = [Pointwise(name, pair) for name in functions for pair in operands]
    graph = Graph([*nodes, Pointwise("where", (x, 1, 2)), Pointwise("where", (vector, x, np.nan))])
    rows = np.float32([[-3], [0], [1], [2.5], [np.nan]])
    for got, exact in zip(exported(graph, path)(rows), outputs_of(graph, rows), strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, exact.astype(np.float32), 2e-7)


@pytest.mark.parametrize("width", [1, 7, 77])
def test_the_largest_channel_is_nan_wherever_the_nan_is(width, path):
    rows = np.concatenate([np.where(np.eye(width), odd, -2) for odd in (np.nan, np.inf, -np.inf, 3e38)])
    rows = np.float32([*rows, np.full(width, -np.inf), np.resize([np.inf, -np.inf], width)])
    [y] = exported(Graph(Reduce(Input("x", width), "max")), path)(rows)
    np.testing.assert_array_equal(y[:, 0], rows.max(axis=1))


@pytest.mark.parametrize("rank", [2, 3])
def test_ports_may_have_any_names_be_unused_and_repeat(rank, path):
    y0, val_0, größe = Input("y0", 9), Input("val_0", 3), Input("größe", 1)
    weight = Weight("val_1", np.arange(6, dtype=np.float32).reshape(2, 3) / 7)
    joined = Concat((Slice(y0, 8, -1, -2), größe, Slice(y0, 1, 30, 29), Slice(y0, 7, 2, -3)))
    outputs = [joined, y0, joined, MatMul(val_0, weight), MatMul(Slice(y0, 0, 3), weight), Reduce(y0, "sum")]
    graph = Graph(outputs, inputs=[Input("batch", 2), y0, val_0, Input("constant", 5), größe])
    rows = list(make_rows(graph.ports.inputs, 4).values())
    got = exported(graph, path, rank)(*(each[(None,) * (rank - 2)] for each in rows))
    for y, exact in zip(got, outputs_of(graph, *rows), strict=True):
        np.testing.assert_allclose(y.reshape(exact.shape), exact, 1e-6, 1e-6)
    model = onnx.load(path)
    assert [port.name for port in model.graph.input] == ["batch", "y0", "val_0", "constant", "größe"]
    assert [port.name for port in model.graph.output] == [f"y{place}_" for place in range(6)]
    assert sum(tensor.name.startswith("val_1") for tensor in model.graph.initializer) == 1
    assert to_record(ffncc.load(path)) == to_record(graph)


def test_any_node_may_stand_among_experts(path):
    parts, x = Parts(), Input("x", 12)
    rows = ir.Dispatch(x, ir.Route(parts.dense("router", 4, 12)(x), ir.Routing(2)))
    h = Pointwise(
        "maximum", (MatMul(rows, parts.dense("w", 6, 12, stack=(4,)).weight), parts.vector("v", (4, 6)))
    )
    h = Concat((Pointwise("subtract", (h, Reduce(h, "max"))), Slice(rows, 0, 12, 5)))
    rounded = ir.Quantize(rows, ir.Format("int8"))
    noise = ir.Noise(rounded, parts.vector("ratio", (4, 1), 2))
    graph = Graph([ir.Combine(h), ir.Combine(noise, squares=True), rows.choice])
    [tokens] = make_rows({"x": 12}, 20).values()
    for y, exact in zip(exported(graph, path)(tokens), outputs_of(graph, tokens), strict=True):
        assert worst_error(y, exact) < 2e-6


def test_a_chain_of_thousands_of_nodes_exports_and_loads_back(path):
    node = x = Input("x", 4)
    for step in range(2500):
        node = Pointwise("add", (Pointwise("multiply", (node, 0.5)), x if step % 2 else 1.0))
    ffncc.export_onnx(Graph(node), path)
    loaded = ffncc.load(path)
    assert len(loaded.nodes) == 5001
    np.testing.assert_allclose(outputs_of(loaded, np.full((1, 4), 4))[0], 6)
