"""cuBLASLt with our epilogue after it: the default for each matmul where ours is not measured to win."""

import itertools

import numpy as np
import pytest

import ffncc
from ffncc import ir
from ffncc.tuning import recall, tune
from ffncc_backends.tvm.cuda.launch import CublasLaunch
from ffncc_backends.tvm.cuda.schedules import CUBLAS, ESTIMATED_TILE
from tests.backends.cuda.graphs import BFLOAT16, default_call, error_of, force, kernel_for, lowered
from tests.backends.cuda.test_graphs import between_attention_calls, errors_of, slices_and_joins
from tests.blocks import DENSE_FORMS, Parts, make_graph


@pytest.fixture
def gpu(gpu, monkeypatch):
    """A real one may have defaults of its own, which would leave cuBLASLt out."""
    monkeypatch.setattr(gpu, "name", "Unmeasured")
    return gpu


def tiles_of(kernel, tokens):
    return [value for knob, value in kernel.schedule(tokens).items() if knob.startswith("tile")]


@pytest.mark.parametrize("form", ["bare", "bert", "parallel", "layer_scale", "sandwich", "qwen2_moe"])
def test_it_has_float32_accuracy(gpu, form):
    graph = make_graph(form, *((37, 301) if form in DENSE_FORMS else (21, 18)))
    assert error_of(kernel_for(lowered(graph), gpu, ours=False), graph, 7) < 5e-6


@pytest.mark.parametrize("make", [between_attention_calls, slices_and_joins])
def test_it_serves_any_graph(gpu, make):
    graph = make(Parts())
    assert max(errors_of(kernel_for(lowered(graph), gpu, ours=False), graph)) < 5e-6


@pytest.mark.parametrize("precision", [None, BFLOAT16], ids=str)
def test_unmeasured_every_dense_matmul_is_the_librarys(emulator, installed, precision):
    kernel = kernel_for(lowered(make_graph("mixtral"), precision), installed, ours=False)
    assert all(tiles_of(kernel, n) == [CUBLAS, ESTIMATED_TILE, ESTIMATED_TILE] for n in kernel.token_ranges)
    f = ffncc.compile(make_graph("bert"), target="cuda", tolerance=1e-2 if precision else 1e-5)
    before = emulator.controls.count_library_matmuls()
    f(np.ones(24))
    assert emulator.controls.count_library_matmuls() == before + 2
    assert f.report.schedule["matmuls"] == "cuBLASLt, cuBLASLt"


@pytest.mark.parametrize(
    ("name", "in_float32", "in_16_bits"),
    [("NVIDIA H100 80GB HBM3", 8192, 64), ("NVIDIA H20", 256, 0), ("NVIDIA GeForce RTX 4090", 256, 0)],
)
def test_our_tiles_are_the_default_where_they_were_measured_to_win(emulated, name, in_float32, in_16_bits):
    emulated.name = name
    kernel = kernel_for(lowered(make_graph("llama", dtype=np.float16)), emulated, ours=False)
    for program, most in ((kernel, in_float32), (kernel.narrow["float16"], in_16_bits)):
        for tokens in program.token_ranges:
            assert tiles_of(program, tokens) == [ESTIMATED_TILE if tokens <= most else CUBLAS] * 2


def test_in_16_bits_a_matmul_that_would_also_normalise_soon_goes_to_it(emulated):
    emulated.name = "NVIDIA H100 80GB HBM3"
    program = kernel_for(lowered(make_graph("sandwich"), BFLOAT16), emulated, ours=False)
    assert [tiles_of(program, n) for n in (8, 9)] == [[ESTIMATED_TILE] * 2, [ESTIMATED_TILE, CUBLAS]]


def test_16_bit_weights_are_widened_for_it(gpu):
    graph = make_graph("llama", 21, 18, dtype=np.float16)
    kernel = kernel_for(lowered(graph), gpu, ours=False)
    force(kernel, 3, CUBLAS)
    assert error_of(kernel, graph, 3) < 5e-6


def test_it_mixes_with_our_tiles_split_sums_and_tails(gpu):
    graph = make_graph("bert", 37, 301)
    kernel = kernel_for(lowered(graph), gpu)
    for up, down in itertools.permutations((CUBLAS, 0)):
        kernel.set_schedule(8, {"tile_1": up, "splits_1": 2, "tile_2": down, "splits_2": 2})
        assert error_of(kernel, graph, 3) < 5e-6


def test_a_router_that_reads_x_still_has_its_counters_cleared(gpu):
    parts = Parts()
    graph = ir.block.Block(24, parts.mixture(24, 8, ir.Routing(2))).graph()
    assert error_of(kernel_for(lowered(graph), gpu, ours=False), graph, 3) < 5e-6


@pytest.mark.parametrize(("form", "expected"), [("bare", "LkL"), ("bert", "LkLk"), ("llama", "kLkLk")])
def test_no_kernel_follows_it_that_has_nothing_to_do(emulated, form, expected):
    call = default_call(kernel_for(lowered(make_graph(form)), emulated).plan, 5, "float32", ours=False)
    assert "".join("L" if isinstance(launch, CublasLaunch) else "k" for launch in call.launches) == expected


@pytest.mark.parametrize(("ours_is_faster", "expected"), [(True, ESTIMATED_TILE), (False, CUBLAS)])
def test_only_a_measured_win_replaces_it_and_only_in_that_range(
    emulated, tmp_path, monkeypatch, ours_is_faster, expected
):
    monkeypatch.setenv("FFNCC_CACHE_DIR", str(tmp_path))
    graph = lowered(make_graph("linear", 24, 9))
    kernel = kernel_for(graph, emulated, ours=False)
    assert kernel.time(3) == pytest.approx(2e-3)  # The emulator's clock ticks once for each launch.
    monkeypatch.setattr(kernel, "choices", lambda tokens: {"tile_1": (CUBLAS, ESTIMATED_TILE, 0)})
    timer = None if ours_is_faster else lambda tokens: 2 - (tiles_of(kernel, tokens) == [CUBLAS])
    tune(kernel, 1000, lambda count: error_of(kernel, graph, count) < 1e-5, tokens=3, timer=timer)
    later = kernel_for(graph, emulated, ours=False)
    monkeypatch.setattr(later, "tuning_key", kernel.tuning_key)
    recall(later)
    assert (tiles_of(later, 8), tiles_of(later, 9)) == ([expected], [CUBLAS])
