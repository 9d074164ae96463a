"""The generated kernels against float64: on the emulator, and on a GPU if there is one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffncc import ir
from ffncc.ir import Format, Precision, Routing, Weight
from ffncc.ir.block import Block
from ffncc.ir.reference import evaluate
from ffncc_backends.tvm.cuda import kernel as kernel_module
from ffncc_backends.tvm.cuda.tiles import EXACT_TILES, ROUNDED_TILES
from tests.backends.cuda.graphs import BFLOAT16, error_of, force, kernel_for, lowered
from tests.blocks import DENSE_FORMS, EXPERT_FORMS, Parts, make_graph, make_inputs, worst_error

# Half the default tolerance, so that hardware which rounds a little worse than the emulator still holds it.
EXACT, ROUNDED = 5e-6, 1e-2


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_every_dense_form_has_float32_accuracy_at_odd_sizes(build, form):
    graph = make_graph(form, 37, 301)
    kernel = build(graph)
    assert error_of(kernel, graph, 1) < EXACT
    assert error_of(kernel, graph, 7) < EXACT


@pytest.mark.parametrize("form", ["bert", "parallel", "sandwich", "gpt_oss"])
def test_plain_bfloat16_rounds_just_where_the_graph_says(build, form):
    graph = make_graph(form)
    kernel = build(graph, BFLOAT16)
    assert 1e-4 < error_of(kernel, graph, 5) < ROUNDED
    assert error_of(kernel, lowered(graph, BFLOAT16), 5) < EXACT


@pytest.mark.parametrize("form", EXPERT_FORMS)
def test_experts_are_chosen_and_weighed_on_the_device(build, form):
    graph = make_graph(form, 21, 18)
    kernel = build(graph)
    force(kernel, 27, tile=0)
    assert error_of(kernel, graph, 27) < EXACT


def test_many_experts_in_groups_with_large_tiles_and_a_nan_token(build):
    parts = Parts()
    mixture = parts.mixture(8, 8, Routing(4, "sigmoid", True, 1.0, 4, 2, 2), 72, choice_bias=True)
    graph = Block(8, mixture, "x").graph()
    kernel, x = build(graph), make_inputs(graph, 4)[0]
    force(kernel, 4, tile=3)
    x[1, 2] = np.nan
    y = kernel(x)[0]
    assert np.isnan(y[1]).all()
    assert worst_error(np.delete(y, 1, 0), evaluate(graph, np.delete(x, 1, 0))) < EXACT


ARITHMETIC = {
    "three products": (np.float32, None, EXACT_TILES),
    "two products": (ir.BFLOAT16, None, EXACT_TILES),
    "bfloat16": (np.float32, BFLOAT16, ROUNDED_TILES),
}


@pytest.mark.parametrize(
    ("arithmetic", "number"),
    [(name, number) for name, (*_, tiles) in ARITHMETIC.items() for number in range(len(tiles))],
)
def test_every_tile_is_right_on_its_edges_with_split_sums_and_a_norm(build, gpu, arithmetic, number):
    dtype, precision, tiles = ARITHMETIC[arithmetic]
    graph = make_graph("sandwich", 74, 141, dtype=dtype)
    kernel, tokens = build(graph, precision), tiles[number].tokens + 3
    if number not in kernel.choices(tokens)["tile_1"]:
        pytest.skip(f"{gpu.name} has too little shared memory for this tile")
    force(kernel, tokens, number, splits=1 + number % 2)
    # A rounding that falls the other way in float64 moves one of 141 hidden values by 2^-8.
    assert error_of(kernel, lowered(graph, precision), tokens) < (3e-3 if precision else EXACT)


@pytest.mark.parametrize("number", range(len(ROUNDED_TILES)))
def test_every_pipeline_goes_round_its_stages(build, gpu, number):
    tile = ROUNDED_TILES[number]
    graph = make_graph("linear", 64 * tile.lines * (tile.stages + 1) + 8, tile.rows + 4)
    kernel = build(graph, BFLOAT16)
    if number not in kernel.choices(3)["tile_1"]:
        pytest.skip(f"{gpu.name} has too little shared memory for this tile")
    force(kernel, 3, number)
    assert error_of(kernel, lowered(graph, BFLOAT16), 3) < EXACT


@settings(max_examples=6)
@given(
    form=st.sampled_from(sorted(DENSE_FORMS)),
    sizes=st.tuples(st.integers(3, 70), st.integers(1, 200)),
    dtype=st.sampled_from([np.float32, np.float16, ir.BFLOAT16]),
    tokens=st.integers(1, 40),
)
def test_any_sizes_and_weight_dtype(build, form, sizes, dtype, tokens):
    graph = make_graph(form, *sizes, dtype=dtype)
    assert error_of(build(graph), graph, tokens) < 1e-5


def test_sizes_of_one_and_float16_weights(build):
    graph = make_graph("llama", 1, 1, dtype=np.float16)
    assert error_of(build(graph), graph, 2) < EXACT


@pytest.mark.parametrize("width", [1100, 8300])
def test_rows_wider_than_a_warp_or_a_block_can_hold(build, width):
    graph = make_graph("gpt2", width, 4)
    assert error_of(build(graph), graph, 2) < EXACT


def test_a_tail_wider_than_a_warp_can_hold(build):
    parts, width = Parts(), 1100
    norms = {name: parts.norm(name, "layer", width) for name in ("pre_norm", "post_norm")}
    graph = Block(width, parts.ffn(width, 4, "relu"), "x", **norms).graph()
    kernel = build(graph)
    assert any(step.tail for step in kernel.plan.matmuls.values())
    assert error_of(kernel, graph, 5) < EXACT


def test_long_inputs_cross_bands_of_tiles_and_go_in_pieces(build, monkeypatch):
    monkeypatch.setattr(kernel_module, "TOKENS_AT_ONCE", 136)
    graph = make_graph("bert", 24, 40)
    kernel = build(graph)
    force(kernel, 136, tile=0)
    assert error_of(kernel, graph, 136 + 5) < EXACT


def test_gate_and_up_of_different_dtypes(build):
    parts = Parts()
    ffn = parts.ffn(24, 40, "silu", gated=True)
    narrow = Parts(1, np.float16).dense("narrow", 40, 24)
    graph = Block(24, type(ffn)(narrow, ffn.down, "silu", ffn.gate)).graph()
    assert error_of(build(graph), graph, 3) < EXACT


def test_inputs_can_be_rounded_without_the_weights(build):
    precision, graph = Precision(inputs=Format("bfloat16")), make_graph("linear")
    assert error_of(build(graph, precision), lowered(graph, precision), 3) < EXACT


def test_a_long_sum_of_positive_terms_does_not_drift_towards_zero(build):
    rng, x = np.random.default_rng(0), ir.Input("x", 14336)
    graph = ir.Graph(ir.MatMul(x, Weight("w", rng.uniform(1, 2, (16, 14336)).astype(np.float32))))
    kernel, rows = build(graph), rng.uniform(1, 2, (2, 14336)).astype(np.float32)
    force(kernel, 2, tile=1)  # One warp takes the whole of each sum.
    assert worst_error(kernel(rows)[0], evaluate(graph, rows)) < 2e-6


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(real):
    graph = make_graph("bare", 8, 140_000)
    x = make_inputs(graph, kernel_module.TOKENS_AT_ONCE)[0]
    y = kernel_for(lowered(graph), real)(x)[0]
    assert worst_error(y[-9:], evaluate(graph, x[-9:])) < 1e-5
