"""Reads PyTorch and CuPy tensors in place, and allocates through their own library.

That library's allocator knows the caller's stream and any capture of a CUDA graph, so scratch memory
from it is never shared between calls that could overlap.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.support.arrays import is_torch
from ffncc.support.errors import InputError
from ffncc_backends.tvm.cuda.plan import DTYPES

_ALIGNMENT = 16

# A tensor's shape, dtype and device, and whether it is dense and aligned: all that a call depends on.
Signature = tuple[tuple[int, ...], Any, int, bool]


class TensorLibrary(Protocol):
    """What ffncc needs of PyTorch or CuPy."""

    kind: type[Any]
    names: Mapping[Any, str]  # of the dtypes that kernels read
    address: Callable[[Any], int]
    stream: Callable[[int], int]  # the current one of a device
    empty: Callable[..., Any]  # from a tensor, for its dtype and device, and then the size of each axis

    def must_keep_alive(self, tensor: Any) -> bool:
        """Whether a CUDA graph is being captured, and the allocator would hand its memory out again."""

    def signature(self, tensor: Any) -> Signature: ...

    def copy(self, tensor: Any) -> Any:
        """Makes a dense copy: of the same dtype if kernels read that, and else of float32."""

    def cast_back(self, y: Any, x: Any) -> Any:
        """Gives `y` the dtype of `x`, if that is a float."""


class TorchLibrary:
    def __init__(self, torch: Any) -> None:
        self.torch, self.kind = torch, torch.Tensor
        self.names: Mapping[Any, str] = {getattr(torch, name): name for name in DTYPES}
        self.address, self.empty = torch.Tensor.data_ptr, torch.Tensor.new_empty
        # What Triton and Inductor use. `torch.cuda.current_stream` takes several microseconds.
        self.stream = torch._C._cuda_getCurrentRawStream

    def must_keep_alive(self, tensor: Any) -> bool:
        return False  # Each graph has a pool of its own.

    def signature(self, tensor: Any) -> Signature:
        is_plain = tensor.is_contiguous() and not tensor.is_neg() and not tensor.data_ptr() % _ALIGNMENT
        return tensor.shape, tensor.dtype, tensor.get_device(), is_plain

    def copy(self, tensor: Any) -> Any:
        dtype = tensor.dtype if tensor.dtype in self.names else self.torch.float32
        return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor.detach())

    def cast_back(self, y: Any, x: Any) -> Any:
        return y.to(x.dtype) if x.is_floating_point() else y


class CuPyLibrary:
    def __init__(self, cupy: Any) -> None:
        self.cupy, self.kind = cupy, cupy.ndarray
        self.names: Mapping[Any, str] = {dtype: str(dtype) for dtype in FLOAT_DTYPES}
        self.address: Callable[[Any], int] = lambda tensor: tensor.data.ptr
        self.stream: Callable[[int], int] = lambda device: cupy.cuda.get_current_stream(device).ptr
        self.empty: Callable[..., Any] = self._empty

    def _empty(self, beside: Any, *shape: int) -> Any:
        with beside.device:
            return self.cupy.empty(shape, beside.dtype)

    def must_keep_alive(self, tensor: Any) -> bool:
        return bool(self.cupy.cuda.get_current_stream(tensor.device.id).is_capturing())

    def signature(self, tensor: Any) -> Signature:
        is_plain = tensor.flags.c_contiguous and not tensor.data.ptr % _ALIGNMENT
        return tensor.shape, tensor.dtype, tensor.device.id, is_plain

    def copy(self, tensor: Any) -> Any:
        with tensor.device:
            return tensor.astype(tensor.dtype if tensor.dtype in self.names else "float32", order="C")

    def cast_back(self, y: Any, x: Any) -> Any:
        with x.device:
            return y.astype(x.dtype) if x.dtype.kind == "f" else y


LIBRARIES: dict[type, TensorLibrary] = {}  # by the class of a tensor


def library_of(tensor: Any) -> TensorLibrary:
    if type(tensor) not in LIBRARIES:
        name, kind = ("torch", TorchLibrary) if is_torch(tensor) else ("cupy", CuPyLibrary)
        LIBRARIES[type(tensor)] = kind(sys.modules[name])
    return LIBRARIES[type(tensor)]


def readable(name: str, library: TensorLibrary, tensor: Any, device: int) -> Any:
    """Returns the tensor itself if kernels can read it as it lies, and otherwise a copy on the GPU."""
    if not isinstance(tensor, library.kind):
        raise InputError(
            f"{name}: is a {type(tensor).__name__}, but the first input is a {library.kind.__name__}"
        )
    _, dtype, found, is_plain = library.signature(tensor)
    if found != device:
        raise InputError(
            f"{name}: is on {tensor.device}, but this block's weights are on cuda:{device}; "
            "move it there, or compile while its device is the current one"
        )
    if is_plain and dtype in library.names:
        return tensor
    if "complex" in str(dtype):
        raise InputError(f"{name}: holds {dtype}; expected real numbers")
    return library.copy(tensor)
