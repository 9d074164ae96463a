import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ffncc
from ffncc.cli import main
from ffncc.compiler.built import Built
from ffncc.ir import BFLOAT16
from ffncc.ir.reference import evaluate
from ffncc.runtime.targets import TARGETS
from ffncc.support.options import Options
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from tests.backends.cpu.kernels import D_FF, D_MODEL, INT8, planned
from tests.blocks import make_graph, make_inputs, two_ports, worst_error

EXAMPLES = Path(__file__).parents[2] / "examples"
ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def needs(*programs):
    present = platform.machine() == "x86_64" and all(map(shutil.which, programs))
    return pytest.mark.skipif(not present, reason=f"needs {' and '.join(programs)} on x86-64")


def build_example(folder, compiler="cc", example="run_block.c"):
    flags = ["-Wall", "-Wextra", "-Werror", "-I.", "-L.", "-lffn", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([compiler, EXAMPLES / example, *flags, "-o", "run"], cwd=folder, check=True)
    return folder / "run"


def run_example(program, x, *emulator):
    done = subprocess.run([*emulator, program], input=x.tobytes(), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return np.frombuffer(done.stdout, np.float32).reshape(len(x), -1)


def test_the_c_program_gives_the_bits_of_the_python_function(tmp_path):
    graph = make_graph("bert", D_MODEL, D_FF)
    f, (x, _) = ffncc.compile(graph), make_inputs(graph, 150)
    f.export_c(tmp_path)
    assert run_example(build_example(tmp_path), x).tobytes() == f(x).tobytes()
    linked = subprocess.check_output(["ldd", tmp_path / "libffn.so"], text=True)
    assert "tvm" not in linked
    assert "python" not in linked


def test_the_command_exports_a_library(tmp_path):
    assert (
        main(["export", str(EXAMPLES / "worked_example.yaml"), "--format", "c", "-o", str(tmp_path / "c")])
        == 0
    )
    assert run_example(build_example(tmp_path / "c"), np.float32([[2, 1, 3]])).tolist() == [[13, 18, 17]]


def test_bad_arguments_give_error_codes_and_the_last_destroy_ends_the_threads(tmp_path):
    graph = make_graph("parallel", D_MODEL, D_FF)
    f, (x, residual) = ffncc.compile(graph), make_inputs(graph, 99)
    library = ctypes.CDLL(f.export_c(tmp_path, "layer")[0])
    y, threads = np.zeros_like(x), set(Path("/proc/self/task").iterdir())

    def run(block, *arrays, tokens=99):
        pointers = (None if array is None else ctypes.c_void_p(array.ctypes.data) for array in arrays)
        return library.layer_run(block, *pointers, ctypes.c_size_t(tokens))

    first, second = ctypes.c_void_p(), ctypes.c_void_p()
    assert library.layer_create(-1, ctypes.byref(first)) == 1
    assert [library.layer_create(3, ctypes.byref(block)) for block in (first, second)] == [0, 0]
    assert len(set(Path("/proc/self/task").iterdir()) - threads) == 2
    assert [run(None, x, residual, y), run(first, x, None, y), run(first, x, residual, x)] == [1, 1, 1]
    both = np.zeros(2 * x.size, np.float32)
    for shift, status in [(1, 1), (x.size - 1, 1), (x.size, 0)]:
        assert run(first, both, residual, both[shift:]) == run(first, x, both[shift:], both) == status
    assert run(first, None, None, None, tokens=0) == 0
    library.layer_destroy(first)
    assert run(second, x, residual, y) == 0
    assert y.tobytes() == f(x, residual).tobytes()
    library.layer_destroy(second)
    assert (
        len(set(Path("/proc/self/task").iterdir()) - threads) <= 1
    )  # Linux may still list one that was joined.


def test_a_library_with_damaged_weights_fails_its_own_check(tmp_path):
    f = ffncc.compile(make_graph("bert", D_MODEL, D_FF))
    path, weights = f.export_c(tmp_path)[0], f.kernel.build.weights[:4096].tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(4096)))
    assert ctypes.CDLL(path).ffn_create(1, ctypes.byref(ctypes.c_void_p())) == 4


@pytest.mark.parametrize("name", ["a; int b", "9a", "", "../up", "host", "w"])
def test_a_name_that_is_no_c_name_is_refused(tmp_path, name):
    with pytest.raises(ffncc.InputError, match="name is"):
        ffncc.compile(make_graph("bare")).export_c(tmp_path, name)


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    f = ffncc.compile(make_graph("bare"))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ffncc.UnsupportedError, match="needs a C compiler"):
        f.export_c(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
@pytest.mark.parametrize(
    ("form", "dtype"), [("transformer", np.float16), ("llama", BFLOAT16), ("deepseek_v3", np.float32)]
)
def test_neon_kernels_are_right_on_an_emulated_arm(tmp_path, form, dtype):
    graph = make_graph(form, D_MODEL, D_FF, dtype=dtype)
    ffncc.compile(graph, target="aarch64").export_c(tmp_path)
    x, _ = make_inputs(graph, 65)
    x[64] = x[0]
    y = run_example(build_example(tmp_path, "aarch64-linux-gnu-gcc"), x, *ARM, "-cpu", "cortex-a53")
    assert worst_error(y, evaluate(graph, x)) < 2e-6
    assert y[64].tobytes() == y[0].tobytes()  # The example runs the last token alone.


@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_neon_dot_products_are_right_and_refused_on_an_arm_without_them(tmp_path):
    graph, target = make_graph("layer_scale", D_MODEL, D_FF), TARGETS["aarch64-dot"]
    narrow, exact = (
        planned(graph, INT8),
        ffncc.compile(graph, tolerance=9e-3, backend="numpy"),
    )
    Built(CpuKernel(narrow, target, 2), narrow, exact.report, Options(target=target.name)).export_c(tmp_path)
    program, (x, _) = build_example(tmp_path, "aarch64-linux-gnu-gcc"), make_inputs(graph, 20)
    errors = np.abs(run_example(program, x, *ARM, "-cpu", "max") - evaluate(narrow, x)).max(axis=1)
    assert np.median(errors) < 1e-5
    old = subprocess.run([*ARM, "-cpu", "cortex-a53", program], input="", capture_output=True, text=True)
    assert (old.returncode, old.stderr.split(":")[0]) == (
        1,
        "this CPU runs none of the library's instruction sets",
    )


@needs("qemu-x86_64")
@pytest.mark.parametrize("cpu", ["Haswell", "qemu64"])
def test_one_library_serves_older_cpus(tmp_path, cpu):
    graph = make_graph("transformer", D_MODEL, D_FF)
    ffncc.compile(graph, target="avx512").export_c(tmp_path, also=["avx2", "generic"])
    x, _ = make_inputs(graph, 9)
    y = run_example(build_example(tmp_path), x, "qemu-x86_64", "-cpu", cpu)
    assert y.tobytes() == ffncc.compile(graph, target="avx2" if cpu == "Haswell" else "generic")(x).tobytes()


def test_a_library_takes_each_port_in_order_and_counts_the_tokens_that_it_redid(tmp_path):
    graph, (x, skip) = two_ports(), np.random.default_rng(0).standard_normal((2, 200, 64), np.float32)
    f = ffncc.compile(graph, tolerance=0.05, sample=(x, skip))
    path, header = f.export_c(tmp_path, "pair")
    assert "const float *x0, const float *x1, float *y0, float *y1, size_t tokens" in header.read_text()
    library, block, x[7] = ctypes.CDLL(path), ctypes.c_void_p(), 1e25
    outputs = [np.empty((200, width), np.float32) for width in (64, 128)]
    ports = [ctypes.c_void_p(array.ctypes.data) for array in (x, skip, *outputs)]
    assert library.pair_create(2, ctypes.byref(block)) == 0
    assert library.pair_run(block, *ports, ctypes.c_size_t(200)) == 0
    assert [y.tobytes() for y in outputs] == [y.tobytes() for y in f(x, skip)]
    assert library.pair_redone(block) == f.redone >= 1
    assert library.pair_run(block, *ports[:3], ports[2], ctypes.c_size_t(200)) == 1
    library.pair_destroy(block)
