"""NVIDIA's own software, none of which needs a GPU: NVRTC, cuBLASLt's descriptors and the driver."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ffncc
from ffncc import ir
from ffncc.ir.scalars import SCALARS
from ffncc_backends.tvm.cuda import cublas, nvrtc
from ffncc_backends.tvm.cuda.codegen import generate
from ffncc_backends.tvm.cuda.launch import KernelSpec, MatmulShape
from ffncc_backends.tvm.cuda.plan import plans_for
from ffncc_backends.tvm.cuda.sources import shared_limit_of
from tests.backends.cuda.emulator import WHEELS
from tests.backends.cuda.graphs import BFLOAT16, lowered
from tests.blocks import make_graph

ARCHS = ("sm_80", "sm_90", "sm_120")
# Each kernel is built for one architecture, in rotation, unless this asks for all three.
EVERY_ARCH = bool(os.environ.get("EVERY_ARCH"))
REAL_DRIVER = Path(sys.prefix, "cuda-driver", "cuda-compat")  # where .ci/run puts it


def specs(graph, precision=None, plans=slice(None)):
    return [
        v for plan in plans_for(lowered(graph, precision))[plans] for v in KernelSpec.every(plan, 1 << 20)
    ]


def build_without_spills(specs):
    for turn, spec in enumerate(specs[::-1]):
        archs = [arch for arch in ARCHS if spec.shared_bytes <= shared_limit_of(arch)]
        for arch in archs if EVERY_ARCH else [archs[(turn + 1) % len(archs)]]:
            cubin, log = nvrtc.build(generate(spec), arch, "--ptxas-options=-v")
            assert cubin.startswith(b"\x7fELF") and f"'{spec.name}' for '{arch}'" in log
            assert "0 bytes stack frame, 0 bytes spill stores" in re.findall(r"\d+ bytes stack.*stores", log)
            assert int(re.search(r"Used (\d+) registers", log)[1]) * spec.threads <= 65536


@pytest.mark.parametrize(("dtype", "plan"), [(np.float32, 0), (ir.BFLOAT16, 1)], ids=["float32", "bfloat16"])
def test_every_tile_builds_without_spills(dtype, plan):
    """This step has the most code: split sums, a residual of any dtype, and a norm as its tail."""
    every = specs(make_graph("bert", 768, 1536, dtype=dtype), plans=slice(plan, plan + 1))
    build_without_spills([spec for spec in every if spec.name.startswith("ffncc_2")])


def test_norms_routers_and_gated_experts_build_without_spills():
    every = specs(make_graph("mixtral", 768, 64, dtype=np.float16))
    build_without_spills([v for v in every if re.match(r"ffncc_(0|1_widen|2|3_matmul_128x128s3|5)", v.name)])


def test_ragged_experts_and_their_sum_in_an_epilogue_build_without_spills():
    every = specs(make_graph("deepseek_v2", 37, 301))
    build_without_spills([v for v in every if re.match(r"ffncc_[46]_matmul_128x", v.name)])


def test_odd_sizes_build_without_spills():
    """They move single numbers, by instructions that no other size has."""
    every = specs(make_graph("parallel", 37, 301), BFLOAT16)
    build_without_spills([spec for spec in every if not spec.tile or spec.tile.rows == 256])


def test_every_scalar_function_builds():
    value = x = ir.Input("x", 4)
    for name, scalar in SCALARS.items():
        value = ir.Pointwise(name, (value, x, np.inf)[: scalar.operands])
    [spec] = specs(ir.Graph(ir.Reduce(value, "max")))
    assert " 0 bytes spill stores" in nvrtc.build(generate(spec), "sm_120", "--ptxas-options=-v")[1]


def test_a_second_build_comes_from_the_cache_and_a_failure_says_why(monkeypatch):
    source = generate(specs(make_graph("linear"))[0])
    first = nvrtc.cubin_for(source, "sm_86")
    with pytest.raises(ffncc.UnsupportedError, match=r"cannot build a kernel for sm_81: .*gpu-architecture"):
        nvrtc.cubin_for(source, "sm_81")
    monkeypatch.delattr(nvrtc, "build")
    assert nvrtc.cubin_for(source, "sm_86") == first


def test_the_real_cublaslt_takes_our_descriptors_and_reads_them_back():
    library = cublas.load_library()
    described = cublas.Descriptors(library, MatmulShape(80, 3, 21, 24, 32, 1 << 33, "bfloat16", "float32"))

    def read(kind, target, attribute, size):
        value, function = ctypes.c_int64(), library[f"cublasLt{kind}GetAttribute"]
        assert not function(target, attribute, ctypes.byref(value), ctypes.c_size_t(size), None)
        return value.value

    layouts = [
        [read("MatrixLayout", layout, *field) for field in ((0, 4), (2, 8), (3, 8), (4, 8))]
        for layout in (described.weights, described.operand, described.out)
    ]
    assert layouts == [[14, 21, 80, 24], [14, 21, 3, 32], [0, 80, 3, 1 << 33]]  # type, rows, columns, pitch
    assert [read("MatmulDesc", described.operation, field, 4) for field in (0, 3, 4)] == [68, 1, 0]
    assert read("MatmulPreference", described.preference, 1, 8) == 32 << 20


WITH_THE_REAL_DRIVER = """
import re, sys
sys.modules["torch"] = None  # TVM would import it.
from cuda.bindings import driver as cu
from ffncc.cli import main
from ffncc_backends.tvm.cuda import driver

if cu.cuInit(0)[0] != cu.CUresult.CUDA_ERROR_NO_DEVICE:
    sys.exit(77)
assert main(["compile", "block.json", "--target", "cuda"]) == 2
assert main(["compile", "block.json", "--target", "cuda", "--arch", "sm_90", "--emit", "out"]) == 0
for name in set(re.findall(r"cu\\.(cu\\w+)", open(driver.__file__).read())):
    assert cu.cuGetProcAddress(name.encode(), 13000, 0)[1], name
"""


@pytest.mark.skipif(not REAL_DRIVER.exists(), reason="needs conda-forge's cuda-compat-impl; see .ci/run")
def test_the_real_driver_has_every_function_says_that_it_has_no_gpu_and_breaks_nothing(tmp_path):
    """Where a driver loads, TVM would build the source itself, and fail."""
    (tmp_path / "block.json").write_text(
        json.dumps({"d_model": 8, "d_ff": 8, "activation": "relu", "weights": "random"})
    )
    libraries = f"{REAL_DRIVER}:{WHEELS / 'lib'}"
    environment = os.environ | {"LD_LIBRARY_PATH": libraries, "FFNCC_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", WITH_THE_REAL_DRIVER],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode == 77:
        pytest.skip("this machine has a GPU")
    assert done.returncode == 0 and "the NVIDIA driver finds no GPU" in done.stderr, done.stderr
