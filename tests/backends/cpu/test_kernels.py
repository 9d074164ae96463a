import contextlib
import dataclasses
import random

import numpy as np
import pytest

from ffncc import UnsupportedError
from ffncc.ir import BFLOAT16, Format, Graph, Input, MatMul, Precision, Quantize, Weight
from ffncc.ir.block import Block, Dense, FeedForward
from ffncc.ir.reference import evaluate
from ffncc.runtime import pool
from ffncc.runtime.block import NativeBlock
from ffncc.runtime.memory import address_of
from ffncc.runtime.targets import TARGETS
from ffncc_backends.tvm.cpu.forms import abilities
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.program import TOKEN_RANGES
from tests.backends.cpu.kernels import (
    D_FF,
    D_MODEL,
    INT4,
    INT8,
    INT16,
    RUNNABLE,
    TESTABLE,
    guarded,
    kernel_for,
    planned,
)
from tests.blocks import FORMS, Parts, make_graph, make_inputs, run, worst_error

# The best of each kind of tile: the others differ from these only in their narrow instructions.
FLOAT_TARGETS = [name for name in RUNNABLE if name in ("amx", "avx512", "avx2", "generic", "aarch64")]
EXACT = [("transformer", np.float32), ("llama", BFLOAT16), ("parallel", np.float16), ("gpt_oss", np.float32)]
EXACT_CASES = [(target, *case) for target in FLOAT_TARGETS for case in EXACT]
EXACT_CASES += [("amx", *case) for case in EXACT if "amx" in TESTABLE and "amx" not in RUNNABLE]
_ONE_FOR_EACH_INSTRUCTION = {
    "avx512-bf16": [Precision(Format("bfloat16"), Format("bfloat16"))],
    "avx512-vnni": [INT16, INT8, INT4, Precision(Format("int16"), Format("int8"))],
    "avx512": [INT16, INT8],
    "avx2-vnni": [INT8],
    "generic": [INT16, INT8],
    "aarch64": [INT16, INT8],
}
NARROW = [
    pytest.param(name, precision, id=f"{name}-{precision}")
    for name in TESTABLE
    for precision in _ONE_FOR_EACH_INSTRUCTION.get(name) or abilities(TARGETS[name]).precisions
]


def assert_tokens_are_independent(kernel, x, residual):
    whole = run(kernel, x, residual)
    for rows in (slice(0, 1), slice(3, 5), slice(1, 9), slice(7, 24), slice(2, 70)):
        part = run(kernel, x[rows], None if residual is None else residual[rows])
        assert part.tobytes() == whole[rows].tobytes()
    hostile = x.copy()
    hostile[1] *= 1e4
    hostile[3, 0], hostile[5, 0] = np.nan, np.inf
    disturbed = run(kernel, hostile, residual)
    assert np.isnan(disturbed[3]).all()
    assert disturbed[::2].tobytes() == whole[::2].tobytes()
    kernel.threads = 1
    assert run(kernel, x, residual).tobytes() == whole.tobytes()


def assert_unpacks_to_the_bit(kernel, graph):
    for found, weight in zip(kernel.unpack(), graph.all_weights, strict=True):
        assert (found.name, found.storage, found.shape) == (weight.name, weight.storage, weight.shape)
        assert found.dense().tobytes() == weight.dense().tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_float64_across_chunks(form):
    graph = make_graph(form, D_MODEL, D_FF)
    x, residual = make_inputs(graph, 1100)
    assert worst_error(run(kernel_for(graph), x, residual), evaluate(graph, x, residual)) < 2e-6


@pytest.mark.parametrize(("target", "form", "dtype"), EXACT_CASES)
def test_every_target_is_exact_and_keeps_tokens_apart(target, form, dtype):
    graph = make_graph(form, D_MODEL, D_FF, dtype=dtype)
    kernel, (x, residual) = kernel_for(graph, target), make_inputs(graph, 201)
    assert worst_error(run(kernel, x, residual), evaluate(graph, x, residual)) < 2e-6
    assert_tokens_are_independent(kernel, x, residual)
    assert_unpacks_to_the_bit(kernel, planned(graph))


@pytest.mark.parametrize(("target", "precision"), NARROW)
def test_narrow_kernels_compute_what_their_nodes_mean(target, precision):
    graph = make_graph("layer_scale", D_MODEL, D_FF)
    kernel, (x, _) = kernel_for(graph, target, precision), make_inputs(graph, 201)
    meant, y = evaluate(planned(graph, precision), x), kernel(x)[0]
    # A value on the edge between two steps may round either way, so only most tokens agree closely.
    assert np.median(np.linalg.norm(y - meant, axis=1) / np.linalg.norm(meant, axis=1)) < 2e-5
    assert worst_error(y, evaluate(graph, x)) < 1.5 * worst_error(meant, evaluate(graph, x)) + 1e-5
    assert_tokens_are_independent(kernel, x, None)
    assert_unpacks_to_the_bit(kernel, planned(graph, precision))


@pytest.mark.parametrize(("target", "precision"), [p for p in NARROW if p.values[1] in (INT8, INT16)])
def test_integer_sums_of_the_largest_products_do_not_overflow(target, precision):
    """Each token is a row of the weights, unrotated: the case in which Cauchy-Schwarz's bound is met."""
    rng = np.random.default_rng(0)
    patterns = [np.ones(1024), np.arange(1024) < 2, np.arange(1024) % 4 < 2, rng.choice([-1, 1], 1024)]
    rows = np.float32(patterns * 8 + [-1 * pattern for pattern in patterns] * 8)
    weight = Weight(
        "w",
        *precision.weights.encode(rows, weights=True)[:1],
        precision.weights,
        precision.weights.steps(rows, True),
    )
    graph = Graph(MatMul(Quantize(Input("x", 1024), precision.inputs), weight))
    assert worst_error(kernel_for(graph, target)(rows)[0], evaluate(graph, rows)) < 1e-6


@pytest.mark.parametrize(
    "target", [n for n in ("amx", "avx512-vnni", "avx512", "avx2-vnni") if n not in RUNNABLE]
)
def test_other_targets_build_with_their_real_instructions(target):
    graph = make_graph("bare", 64, 64)
    for precision in (None, *list(abilities(TARGETS[target]).precisions)[-3::2]):
        kernel = CpuKernel(planned(graph, precision), TARGETS[target], 2)
        assert not kernel.runs_here and ("AMX" in kernel.describe()["arithmetic"]) == (target == "amx")


def test_quantized_experts_compute_what_their_nodes_mean():
    graph, precision = make_graph("gpt_oss", D_MODEL, D_FF), INT8
    x, _ = make_inputs(graph, 90)
    meant, y = evaluate(planned(graph, precision), x), kernel_for(graph, precision=precision)(x)[0]
    assert np.median(np.linalg.norm(y - meant, axis=1) / np.linalg.norm(meant, axis=1)) < 2e-5


def test_a_precision_without_a_kernel_is_refused_by_name():
    odd = Precision(Format("int8", 24), Format("int8", 24))
    with pytest.raises(UnsupportedError, match="no kernel for int8/24"):
        kernel_for(make_graph("bert"), precision=odd)


@pytest.mark.parametrize(
    ("target", "form", "precision"),
    [
        ("native", "transformer", None),
        ("native", "gpt_oss", None),
        ("native", "llama", INT4),
        ("native", "llama", Precision(None, Format("bfloat16"))),
        ("amx", "llama", None),
    ],
    ids=str,
)
def test_no_schedule_changes_a_bit(target, form, precision):
    graph = make_graph(form, D_MODEL, 576)
    kernel, (x, _) = kernel_for(graph, target, precision, threads=3), make_inputs(graph, 300)
    expected, rng, ran = kernel(x)[0], random.Random(0), 0
    shapes = [
        {},
        {"tile_rows": 3, "tile_vectors": 4, "unroll": 16, "packed": 0, "distance": 256},
        {"packed": 0},
    ]
    free = {"block_rows": 1024, "block_depth": 700, "tasks_per_thread": 9, "band": 40}
    for shape in shapes * 25:
        tokens = rng.choice([1, 2, 7, 16, 33, 100, 300])
        most = next(most for most in TOKEN_RANGES if tokens <= most)
        chosen = {"threads": rng.randint(1, 3), "chunk_tokens": rng.randint(1, 300)}
        for operand in kernel.program.operands:
            drawn = {knob: rng.randint(64 if knob == "block_depth" else 1, top) for knob, top in free.items()}
            chosen |= {
                f"{operand.number}.{k}": v for k, v in (drawn | shape | {"order": rng.randrange(3)}).items()
            }
        with contextlib.suppress(UnsupportedError):  # AMX has one shape.
            kernel.set_schedule(most, chosen)
            assert kernel(x[:tokens])[0].tobytes() == expected[:tokens].tobytes(), chosen
            ran += 1
    assert ran >= 50


def test_a_schedule_outside_the_limits_is_refused_whole():
    kernel = kernel_for(make_graph("transformer", D_MODEL, D_FF))
    before = kernel.schedule(1024)
    with pytest.raises(UnsupportedError, match="outside"):
        kernel.set_schedule(1024, {"0.prefetch": 0, "chunk_tokens": 10**6})
    assert kernel.schedule(1024) == before


@pytest.mark.parametrize("target", [name for name in FLOAT_TARGETS if name != "amx"])
def test_skipping_zeros_after_relu_changes_no_bit(target):
    block = FORMS["transformer"](Parts(), D_MODEL, D_FF)
    up = Dense(block.core.up.weight, Weight("up.bias", np.full(D_FF, -1.5, np.float32)))
    graph = dataclasses.replace(block, core=dataclasses.replace(block.core, up=up)).graph()
    kernel, (x, _) = kernel_for(graph, target), make_inputs(graph, 12)
    x[0], x[1, 0] = 0, np.nan
    assert kernel.program.sections[0].matmul_tasks[1].skips_zeros
    alone = np.concatenate([kernel(token[None])[0] for token in x])
    np.testing.assert_array_equal(alone, kernel(x)[0])
    assert worst_error(alone[2:], evaluate(graph, x[2:])) < 2e-6


@pytest.mark.parametrize("target", FLOAT_TARGETS[:2])
@pytest.mark.parametrize("form", ["bare", "transformer", "llama"])
def test_extreme_scales_and_many_outlier_channels_stay_accurate(target, form):
    graph = make_graph(form, D_MODEL, D_FF, dtype=BFLOAT16 if form == "llama" else np.float32)
    x, _ = make_inputs(graph, 40)
    x[:20, ::7] *= 1000
    x = np.concatenate([x * np.float32(scale) for scale in (1, 1e-15, 1e15, 1e-28, 1e28)])
    assert worst_error(kernel_for(graph, target)(x)[0], evaluate(graph, x)) < 2e-6


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_a_gate_that_squares_an_extreme_scale_stays_accurate(scale):
    parts = (
        Parts(i).rng.normal(0, 0.01, shape)
        for i, shape in enumerate([(D_FF, D_MODEL), (D_MODEL, D_FF), (D_FF, D_MODEL)])
    )
    up, down, gate = (Dense(Weight(f"w{i}", values.astype(np.float32))) for i, values in enumerate(parts))
    graph = Block(D_MODEL, FeedForward(up, down, "silu", gate)).graph()
    x = make_inputs(graph, 40)[0] * np.float32(scale)
    assert worst_error(kernel_for(graph)(x)[0], evaluate(graph, x)) < 2e-6


def test_the_tallest_block_of_the_widest_band_fits():
    graph = make_graph("llama", 32, 6144)
    kernel, (x, _) = kernel_for(graph, threads=1), make_inputs(graph, 1024)
    expected = kernel(x)[0]
    kernel.set_schedule(1024, {"0.block_rows": 1024, "0.tasks_per_thread": 1, "0.band": 4096})
    assert kernel(x)[0].tobytes() == expected.tobytes()


def test_a_schedule_tuned_on_all_threads_can_use_more_elsewhere():
    kernel = kernel_for(make_graph("transformer", D_MODEL, D_FF), threads=2)
    kernel.set_schedule(1024, kernel.schedule(1024))
    kernel.threads = 8
    assert kernel.schedule(1024)["threads"] == 8


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("target", "form", "dtype", "precision"),
    [(*case, None) for case in EXACT_CASES]
    + [(case.values[0], "layer_scale", np.float32, case.values[1]) for case in NARROW],
)
def test_kernels_stay_inside_their_arrays_weights_and_scratch(target, form, dtype, precision, at_end):
    graph = make_graph(form, D_MODEL, D_FF, dtype=dtype)
    kernel = kernel_for(graph, target, precision)

    def fenced(array):
        copy = guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    build = kernel.build
    inside = NativeBlock(dataclasses.replace(build, weights=fenced(build.weights)), 2)
    scratch = guarded(build.shared_scratch + 2 * build.thread_scratch, at_end)
    scratch[:] = 0xFF  # NaN, should anything be read before it is written.
    for tokens in (1, 33, 1024):
        x, residual = make_inputs(graph, tokens)
        expected = run(kernel, x, residual)
        arrays = [fenced(rows) for rows in (x, residual, np.zeros_like(expected)) if rows is not None]
        pool.SPARE_SCRATCH.append((len(scratch), address_of(scratch), scratch))
        inside.run(list(map(address_of, arrays)), tokens)
        assert pool.SPARE_SCRATCH.pop()[2] is scratch
        assert arrays[-1].tobytes() == expected.tobytes()


def test_a_block_holds_little_more_than_its_weights():
    graph = make_graph("bert", 384, 1536)
    kernel = kernel_for(graph)
    assert len(kernel.build.weights) <= 1.01 * sum(weight.nbytes for weight in graph.weights)
    assert not any(weight.values.strides[-1] for weight, _ in kernel.program.places if weight.shape[-1] > 1)
