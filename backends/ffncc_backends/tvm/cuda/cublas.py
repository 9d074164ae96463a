"""Calls cuBLASLt. NVIDIA's bindings leave that library out, so its few calls go through ctypes."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from ffncc.support.errors import UnsupportedError
from ffncc_backends.tvm.cuda.launch import MatmulShape

# From cublasLt.h, by the names there.
CONSTANTS = {
    "CUDA_R_32F": 0,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,  # Sums are float32, and float32 operands are never cut to TF32.
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
}
_TYPES = {"float32": "CUDA_R_32F", "float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF"}
_PREFERENCES: dict[str, Any] = {
    "MAX_WORKSPACE_BYTES": c_uint64(32 << 20),  # what NVIDIA recommends from Hopper on
    # The parts of a split sum are added in float32, and in a fixed order.
    "REDUCTION_SCHEME_MASK": c_uint32(CONSTANTS["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]),
    **{f"MIN_ALIGNMENT_{operand}_BYTES": c_uint32(16) for operand in "BCD"},  # of a caller's tensor
}
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
_SHAPES_KEPT = 4096


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t: an algorithm that the library proposes."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


class Descriptors:
    """cuBLASLt's description of a matmul. Its matrices go by columns, so it computes the transpose: w xᵀ."""

    def __init__(self, library: ctypes.CDLL, shape: MatmulShape) -> None:
        self._library = library
        operands, sums = (CONSTANTS[_TYPES[dtype]] for dtype in (shape.dtype, shape.out_dtype))
        self.operation = self._make("MatmulDesc", CONSTANTS["CUBLAS_COMPUTE_32F"], CONSTANTS["CUDA_R_32F"])
        self._set("MatmulDesc", self.operation, "DESC_TRANSA", c_int(CONSTANTS["CUBLAS_OP_T"]))
        self.weights = self._layout(operands, shape.depth, shape.rows, shape.weight_pitch)
        self.operand = self._layout(operands, shape.depth, shape.tokens, shape.operand_pitch)
        self.out = self._layout(sums, shape.rows, shape.tokens, shape.out_pitch)
        self.preference = self._make("MatmulPreference")
        for name, value in _PREFERENCES.items():
            self._set("MatmulPreference", self.preference, f"PREF_{name}", value)

    def _layout(self, dtype: int, rows: int, columns: int, pitch: int) -> c_void_p:
        return self._make("MatrixLayout", dtype, c_uint64(rows), c_uint64(columns), c_int64(pitch))

    def _make(self, kind: str, *arguments: object) -> c_void_p:
        _call(self._library, f"{kind}Create", byref(made := c_void_p()), *arguments)
        weakref.finalize(self, self._library[f"cublasLt{kind}Destroy"], made).atexit = False
        return made

    def _set(self, kind: str, target: c_void_p, name: str, value: Any) -> None:
        attribute, size = CONSTANTS[f"CUBLASLT_MATMUL_{name}"], c_size_t(ctypes.sizeof(value))
        _call(self._library, f"{kind}SetAttribute", target, attribute, byref(value), size)


class CublasMatmul:
    """A matmul of one shape, by the algorithm that cuBLASLt proposes first."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p, shape: MatmulShape) -> None:
        self._library, self._handle = library, handle
        self._described = described = Descriptors(library, shape)
        self._chosen, count = Heuristic(), c_int()
        matrices = (described.weights, described.operand, described.out, described.out)
        wanted = (described.preference, 1, byref(self._chosen), byref(count))
        _call(library, "MatmulAlgoGetHeuristic", handle, described.operation, *matrices, *wanted)
        if not count.value:
            raise UnsupportedError(f"cuBLASLt has no algorithm for {shape}")
        self.workspace_bytes: int = self._chosen.workspaceSize

    def enqueue(
        self, weights: c_void_p, operand: c_void_p, out: c_void_p, workspace: c_void_p, stream: c_void_p
    ) -> None:
        of = self._described
        matrices = (_ONE, weights, of.weights, operand, of.operand, _ZERO, out, of.out, out, of.out)
        how = (byref(self._chosen), workspace, c_size_t(self.workspace_bytes), stream)
        _call(self._library, "Matmul", self._handle, of.operation, *matrices, *how)


def matmuls() -> Callable[[MatmulShape], CublasMatmul]:
    """Returns a cached maker of matmuls for the current device, so that layers of one shape share one."""
    library, handle = load_library(), c_void_p()
    _call(library, "Create", byref(handle))
    return functools.lru_cache(_SHAPES_KEPT)(functools.partial(CublasMatmul, library, handle))


def load_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except RuntimeError as error:
        raise UnsupportedError(
            "cuBLASLt does not load; install it with: pip install 'ffncc[cuda]'"
        ) from error


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, f"cublasLt{name}")(*arguments):
        library.cublasLtGetStatusString.restype = ctypes.c_char_p
        reason = library.cublasLtGetStatusString(status).decode()
        raise UnsupportedError(f"CUDA: cublasLt{name} failed: {reason}")
