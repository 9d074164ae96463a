"""Shipped files serve every usual CPU from one copy of the weights."""

import ctypes
import platform

import numpy as np
import pytest

import ffncc
from ffncc.compiler.built import Built
from ffncc.compiler.repacking import Layout, copy_table
from ffncc.ir import BFLOAT16, Format, Precision
from ffncc.ir.packing import pack_weights
from ffncc.ir.reference import evaluate
from ffncc.runtime.block import Build, repacked
from ffncc.runtime.container import reading
from ffncc.runtime.load import read_build
from ffncc.runtime.targets import TARGETS, find_target
from ffncc.support.options import Options
from ffncc_backends.tvm.cpu.backend import distinct_targets
from ffncc_backends.tvm.cpu.builder import repack_image
from ffncc_backends.tvm.cpu.lower import lower
from tests.backends.cpu.kernels import D_FF, D_MODEL, INT4, INT8, INT16, kernel_for, planned
from tests.blocks import make_graph, make_inputs, two_ports, worst_error

pytestmark = pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="needs AVX2")

PAIRS = Precision(Format("bfloat16x2"), Format("bfloat16x2"))
PLANS = {
    "float32": (np.float32, None),
    "float16": (np.float16, None),
    "bfloat16": (BFLOAT16, None),
    "bfloat16x2": (np.float32, PAIRS),
    "int16": (np.float32, INT16),
    "int8": (np.float32, INT8),
    "int6": (np.float32, Precision(Format("int8"), Format("int6"))),
    "int4": (np.float32, INT4),
}


def packed(graph, target):
    """The layout for a target, and the hot and cold weights as NumPy packs them."""
    program = lower(graph, target)
    places = [(graph.all_weights.index(weight), place) for weight, place in program.places]
    layout = Layout(places, (program.weight_bytes, program.cold_weight_bytes))
    memories = [np.zeros(size, np.uint8) for size in layout.sizes]
    pack_weights(graph.all_weights, places, *memories)
    return layout, memories


@pytest.mark.parametrize("form", ["sandwich", "gpt_oss"])
@pytest.mark.parametrize("plan", PLANS)
def test_repacking_gives_every_target_the_weights_that_packing_does(form, plan):
    dtype, precision = PLANS[plan]
    graph = planned(make_graph(form, 70, 107, dtype=dtype), precision)
    layouts = {name: packed(graph, target) for name, target in TARGETS.items()}
    narrowest = {"bfloat16x2": ["amx"], "float16": [name for name in TARGETS if name != "generic"]}
    for name in narrowest.get(plan, TARGETS):
        source, stored = layouts[name]
        for layout, expected in layouts.values():
            code = Build(
                find_target("native"), repack_image(platform.machine()), None, *expected, 0, 0, (), {}
            )
            build = repacked(code, copy_table(source, layout), *stored)
            for index, place in layout.places:
                weight = graph.all_weights[index]
                facts = weight.shape, weight.values.dtype, weight.format
                found = place.unpack(build.weights, weight.name, facts)
                np.testing.assert_array_equal(found.dense(), weight.dense())
            if not precision:  # Padding must be zeros, or it would turn a sum into NaN.
                np.testing.assert_array_equal(build.weights, expected[0])


@pytest.mark.parametrize(
    ("precision", "names"),
    [
        (None, {"amx", "avx512", "avx2"}),
        (INT8, {"amx", "avx512-vnni", "avx512", "avx2-vnni", "avx2"}),
    ],
)
def test_a_target_is_left_out_only_if_a_lesser_one_has_its_instructions(precision, names):
    graph = planned(make_graph("bare", D_MODEL, D_FF), precision)
    assert {target.name for target in distinct_targets([graph], "x86_64")} == names


def test_a_file_holds_all_usual_targets_and_the_weights_once_unless_one_is_named(tmp_path):
    graph = make_graph("bare", 512, 1024)
    for target, names in [("native", {"amx", "avx512", "avx2"}), ("avx2", {"avx2"})]:
        f = ffncc.compile(graph, target=target)
        f.save(path := tmp_path / "block.ffn")
        with reading(path) as file:
            assert {build["target"] for build in file.header["builds"]} == names | {
                f.kernel.build.target.name
            }
        for written in (path, f.export_c(tmp_path)[0]):
            assert written.stat().st_size < 1.25 * f.report.weight_bytes


def test_a_wider_cpu_gets_right_answers_from_a_file_written_here(tmp_path):
    """The file's weights, repacked by the file's code, under emulated AVX-512."""
    graph = make_graph("transformer", D_MODEL, D_FF)
    f, (x, _) = ffncc.compile(graph), make_inputs(graph, 20)
    f.save(tmp_path / "block.ffn")
    with reading(tmp_path / "block.ffn") as file:
        [entry] = (each for each in file.header["builds"] if each["target"] == "avx512")
        build = read_build(file, entry, f.ports)
    kernel = kernel_for(graph, "avx512")
    kernel.build.weights[:] = build.weights
    assert worst_error(kernel(x)[0], evaluate(graph, x)) < 2e-6


@pytest.mark.parametrize(("plan", "target"), [("bfloat16x2", "avx2"), ("float16", "generic")])
def test_a_kernel_that_widened_its_weights_is_saved_with_the_narrow_ones(plan, target, tmp_path):
    dtype, precision = PLANS[plan]
    graph = make_graph("bare", 64, 128, dtype=dtype)
    narrow, exact = planned(graph, precision), ffncc.compile(graph, tolerance=1e-4, backend="numpy")
    f = Built(kernel_for(graph, target, precision), narrow, exact.report, Options(target=target))
    f.save(tmp_path / "block.ffn", also=["amx"])
    with reading(tmp_path / "block.ffn") as file:
        assert [bool(build["repack"]) for build in file.header["builds"]] == [False, True]
    x, _ = make_inputs(graph, 9)
    assert worst_error(ffncc.load_compiled(tmp_path / "block.ffn")(x), evaluate(narrow, x)) < 1e-5
    for found, weight in zip(ffncc.load(tmp_path / "block.ffn").weights, narrow.weights, strict=True):
        np.testing.assert_array_equal(found.values, weight.values)


def test_a_guarded_block_from_another_cpu_gives_this_ones_bits_in_python_and_in_c(tmp_path):
    graph, (x, skip) = two_ports(), np.random.default_rng(0).standard_normal((2, 200, 64), np.float32)
    f = ffncc.compile(graph, tolerance=0.05, sample=(x, skip), target="avx512-vnni")
    f.save(tmp_path / "block.ffn", also=["avx2"])
    f.save(tmp_path / "plain.ffn")
    x[7] = 1e25
    loaded = ffncc.load_compiled(tmp_path / "block.ffn")
    direct = ffncc.compile(ffncc.load(tmp_path / "plain.ffn"), tolerance=0.05, target=loaded.report.target)
    expected = [y.tobytes() for y in direct(x, skip)]
    assert [y.tobytes() for y in loaded(x, skip)] == expected and loaded.redone >= 1
    library, block = ctypes.CDLL(f.export_c(tmp_path, "other", also=["avx2"])[0]), ctypes.c_void_p()
    outputs = [np.empty((200, width), np.float32) for width in (64, 128)]
    ports = [ctypes.c_void_p(array.ctypes.data) for array in (x, skip, *outputs)]
    assert library.other_create(2, ctypes.byref(block)) == 0
    assert library.other_run(block, *ports, ctypes.c_size_t(200)) == 0
    assert [y.tobytes() for y in outputs] == expected
    library.other_destroy(block)
