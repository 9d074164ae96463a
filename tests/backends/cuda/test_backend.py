"""`ffncc.compile(..., target="cuda")`, with the emulator as the GPU."""

import dataclasses
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ffncc
from ffncc import ir
from ffncc.backend import DeviceKernel, Tunable, Unpackable
from ffncc.ir import Format, Precision, Weight
from ffncc.ir.block import Block, Dense
from ffncc_backends.tvm.cuda import driver, tiles
from ffncc_backends.tvm.cuda.codegen import generate
from ffncc_backends.tvm.cuda.kernel import TOKENS_AT_ONCE
from ffncc_backends.tvm.cuda.launch import KernelSpec
from ffncc_backends.tvm.cuda.plan import DTYPES, LaunchPlan, without_weights
from tests.backends.cuda import stand_ins
from tests.backends.cuda.graphs import BFLOAT16, default_call, error_of, kernel_for, lowered
from tests.blocks import DENSE_FORMS, make_graph, make_inputs, run


def test_compile_gives_a_checked_block_and_reports_how_it_runs(installed):
    graph = make_graph("bert")
    f = ffncc.compile(graph, target="cuda")
    assert error_of(f, graph, 11) < 1e-5 and f.report.error < 1e-5
    assert f.report.schedule["arithmetic"] == "float32, in our tiles as three TF32 products"
    assert all(isinstance(f.kernel, protocol) for protocol in (DeviceKernel, Tunable, Unpackable))


def test_a_loose_tolerance_buys_bfloat16(installed):
    graph = make_graph("bert")
    f = ffncc.compile(graph, target="cuda", tolerance=1e-2)
    assert set(f.report.precisions.values()) == {"bfloat16"}
    assert error_of(f, graph, 11) < 1e-2


def test_the_tuning_key_follows_the_code_and_the_device_and_nothing_else(emulator, emulated):
    def key(graph, gpu=emulated, edit=""):
        return kernel_for(lowered(graph), gpu, lambda spec: generate(spec) + edit).tuning_key

    x = ir.Input("x", 8)
    graph = ir.Graph(ir.Activation(x, "relu"))
    assert key(graph) == key(ir.Graph(ir.Activation(ir.Input("other", 8), "relu"), "another name"))
    others = (
        key(graph, edit=" "),
        key(graph, emulator.gpu(processors=5)),
        key(ir.Graph(ir.Activation(x, "elu"))),
    )
    assert len({key(graph), *others}) == 4


def test_a_tile_that_the_gpu_cannot_hold_is_never_offered(emulator, emulated):
    small = emulator.gpu(shared_limit=99 << 10, capability=(8, 6))
    kernel = kernel_for(lowered(make_graph("linear"), BFLOAT16), small)
    before, largest = kernel.schedule(8192), len(tiles.ROUNDED_TILES) - 1
    assert kernel.choices(8192)["tile_1"][2:] == tuple(range(largest))
    with pytest.raises(ffncc.UnsupportedError):
        kernel.set_schedule(8192, before | {"tile_1": largest})
    assert kernel.schedule(8192) == before


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ir.BFLOAT16])
@pytest.mark.parametrize("precision", [None, BFLOAT16], ids=str)
def test_weights_come_back_to_the_bit(emulated, dtype, precision):
    graph = lowered(make_graph("gpt_oss", 21, 70, dtype=dtype), precision)
    for found, weight in zip(kernel_for(graph, emulated).unpack(), graph.weights, strict=True):
        assert (found.name, found.format, found.values.dtype) == (
            weight.name,
            weight.format,
            weight.values.dtype,
        )
        np.testing.assert_array_equal(found.values, weight.values)


def test_a_block_keeps_no_matrix_on_the_host_and_frees_the_device_even_during_a_capture(emulator, emulated):
    gc.collect()
    before, graph = emulator.controls.count_allocations(), lowered(make_graph("bare", 37, 301))
    kernel, inputs, matrix = (
        kernel_for(graph, emulated),
        make_inputs(graph, 1),
        weakref.ref(graph.weights[0]),
    )
    del graph
    gc.collect()
    run(kernel, *inputs)
    assert matrix() is None and emulator.controls.count_allocations() == before + 2
    del kernel
    stand_ins.capture(emulator, gc.collect)
    assert emulator.controls.count_allocations() == before


def test_calls_from_several_threads_do_not_mix(emulated):
    graph = make_graph("bert")
    kernel = kernel_for(lowered(graph), emulated)
    run(kernel, *make_inputs(graph, 1))
    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(lambda tokens: error_of(kernel, graph, tokens), range(1, 9))) < 1e-5


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_a_dense_block_takes_at_most_three_launches(form):
    for precision in (None, BFLOAT16):
        for width in (24, 37):
            plan = LaunchPlan(without_weights(lowered(make_graph(form, width), precision)))
            assert all(len(default_call(plan, 5, dtype).launches) <= 3 for dtype in DTYPES)


@pytest.mark.parametrize("precision", [None, BFLOAT16], ids=str)
def test_default_schedules_fill_a_large_gpu_at_any_token_count_within_the_grid_limits(precision):
    plan = LaunchPlan(without_weights(lowered(make_graph("llama", 1024, 4096), precision)))
    for tokens in (1, 8, 32, 128, 1024, TOKENS_AT_ONCE):
        for launch in default_call(plan, tokens, "float32").launches[1:]:
            assert np.prod(launch.shape[:3]) >= 0.9 * 132, (tokens, launch.spec.name)
            assert max(launch.shape[1:3]) < 65536


def test_names_from_a_users_file_never_reach_the_source():
    name = '*/ #include "secret"'
    graph = Block(3, Dense(Weight(name, np.ones((3, 3), np.float32)))).graph(name)
    for spec in KernelSpec.every(LaunchPlan(without_weights(lowered(graph))), 64 << 10):
        assert "secret" not in generate(spec)


@pytest.mark.parametrize("format", [Format("int8", 8), Format("bfloat16x2")], ids=str)
def test_other_number_formats_are_refused_by_name(format):
    with pytest.raises(ffncc.UnsupportedError, match=f"no kernels for {format}"):
        LaunchPlan(without_weights(lowered(make_graph("bare"), Precision(format, format))))


def test_a_rotation_is_refused():
    with pytest.raises(ffncc.UnsupportedError, match="no kernels for guards or rotations"):
        without_weights(ir.Graph(ir.Rotate(ir.Input("x", 64), 64)))


def test_too_many_experts_are_refused():
    graph = make_graph("mixtral", 2, 2)
    route = next(node for node in graph.nodes if isinstance(node, ir.Route))
    x = ir.Input("x", 1025)
    rows = ir.Dispatch(x, dataclasses.replace(route, logits=x))
    with pytest.raises(ffncc.UnsupportedError, match="up to 1024 experts"):
        without_weights(ir.Graph(ir.Combine(rows)))


@pytest.mark.parametrize(
    ("control", "value", "usual", "message"),
    [("set_start_status", 100, 0, "finds no GPU"), ("set_version", 12080, 13000, "is too old for CUDA 13")],
)
def test_the_error_says_what_is_wrong_with_the_driver(emulator, request, control, value, usual, message):
    emulator.controls[control](value)
    request.addfinalizer(lambda: emulator.controls[control](usual))
    with pytest.raises(ffncc.UnsupportedError, match=f"cannot run here: the NVIDIA driver {message}"):
        ffncc.compile(make_graph("bare"), target="cuda")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, driver.__name__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ffncc.UnsupportedError, match=r"pip install 'ffncc\[cuda\]'"):
        ffncc.compile(make_graph("bare"), target="cuda")


def test_the_current_gpu_is_found_through_the_driver_and_made_once(emulated):
    assert driver.current_gpu() is driver.current_gpu()
    assert (driver.current_gpu().name, driver.current_gpu().arch) == ("Emulator", "sm_90")


def test_an_old_gpu_is_refused(emulator):
    with pytest.raises(ffncc.UnsupportedError, match=r"is sm_75; .* needs sm_80 or later"):
        emulator.gpu(capability=(7, 5))
