"""A GPU, through NVIDIA's bindings of the CUDA driver."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from cuda.bindings import driver as cu

from ffncc.ir import Array
from ffncc.support.errors import UnsupportedError
from ffncc_backends.tvm.cuda import cublas
from ffncc_backends.tvm.cuda.launch import KernelSpec, MatmulShape
from ffncc_backends.tvm.cuda.tiles import OLDEST_ARCH

# Writing so many times the L2 cache empties it, and keeps the GPU busy while the timed launches queue up.
_FLUSH_FACTOR = 8
_DRIVER_FOR_CUDA_13 = 13000


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a driver function, checks its status, and returns its result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise UnsupportedError(f"CUDA: {function.__name__} failed: {_explain(status)}")
    return results[0] if results else None


def _explain(status: Any) -> str:
    return str((cu.cuGetErrorString(status)[1] or b"").decode() or status.name)


class Gpu:
    """One device's primary context, which PyTorch and CuPy use too. Work on it goes inside `with gpu:`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, device = ordinal, call(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(cu.cuDeviceGetAttribute, which, device))

        self.name: str = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.arch = f"sm_{capability}"
        if capability < OLDEST_ARCH:
            raise UnsupportedError(
                f"{self.name} is {self.arch}; target 'cuda' needs sm_{OLDEST_ARCH} or later"
            )
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_limit = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._flush_bytes = _FLUSH_FACTOR * attribute("L2_CACHE_SIZE")
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        self._context_address = int(self._context)
        self._functions: dict[tuple[bytes, int], Any] = {}

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        call(cu.cuCtxPopCurrent)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1] or 0) == self._context_address

    def allocate(self, size: int) -> int:
        return int(call(cu.cuMemAlloc, max(size, 1)))

    def free(self, addresses: Sequence[int]) -> None:
        """Frees memory once the kernels under way end. It runs after failures too, so it reports none."""
        # The garbage collector may come here while a graph is being captured, which must survive that.
        with self:
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            status, before = cu.cuThreadExchangeStreamCaptureMode(relaxed)
            for address in addresses:
                cu.cuMemFree(address)
            if not status:
                cu.cuThreadExchangeStreamCaptureMode(before)

    def upload(self, address: int, array: Array) -> None:
        call(cu.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: Array) -> Array:
        call(cu.cuMemcpyDtoH, array.ctypes.data, address, array.nbytes)
        return array

    def synchronize(self) -> None:
        call(cu.cuCtxSynchronize)

    def load(self, spec: KernelSpec, cubin: bytes) -> Any:
        """Loads a kernel for good: layers of one shape share it, and a captured graph may hold it."""
        key = cubin, spec.shared_bytes
        if key not in self._functions:
            with self:
                module = call(cu.cuModuleLoadData, cubin)
                function = call(cu.cuModuleGetFunction, module, spec.name.encode())
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cu.cuFuncSetAttribute, function, limit, spec.shared_bytes)
            self._functions[key] = function
        return self._functions[key]

    @cached_property
    def matmul(self) -> Callable[[MatmulShape], cublas.CublasMatmul]:
        with self:
            return cublas.matmuls()

    def time(self, enqueue: Callable[[], object]) -> float:
        """Times what `enqueue` puts on the default stream, in seconds, from a cold L2 cache."""
        flush, start, end = self._timer
        call(cu.cuMemsetD8Async, flush, 0, self._flush_bytes, 0)
        call(cu.cuEventRecord, start, 0)
        enqueue()
        call(cu.cuEventRecord, end, 0)
        call(cu.cuEventSynchronize, end)
        return float(call(cu.cuEventElapsedTime, start, end)) / 1000

    @cached_property
    def _timer(self) -> tuple[int, Any, Any]:
        return self.allocate(self._flush_bytes), call(cu.cuEventCreate, 0), call(cu.cuEventCreate, 0)


def current_gpu() -> Gpu:
    """Returns the device of this thread's CUDA context, or else the first."""
    try:
        [status] = cu.cuInit(0)
    except RuntimeError as error:
        raise _no_gpu("no NVIDIA driver is installed (libcuda.so.1 does not load)") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise _no_gpu("the NVIDIA driver finds no GPU")
    if status:
        raise _no_gpu(f"the NVIDIA driver does not start ({_explain(status)})")
    if call(cu.cuDriverGetVersion) < _DRIVER_FOR_CUDA_13:
        raise _no_gpu("the NVIDIA driver is too old for CUDA 13, which needs release 580 or later")
    status, device = cu.cuCtxGetDevice()
    return _gpu(0 if status else int(device))


_gpu = cache(Gpu)


def _no_gpu(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"target 'cuda' cannot run here: {reason}. To build for another machine, "
        "use: ffncc compile SOURCE --target cuda --arch sm_90 -o block.ffn"
    )
