"""Reads a model's parameters as the IR's weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array, Weight
from ffncc.pytorch.code.modules import FLOATS
from ffncc.support.errors import UnsupportedError

View = Callable[[Tensor], Tensor]
Views = dict[str, View]  # by the name of a graph's weight: the part of a parameter that it is


def to_array(tensor: Tensor) -> Array:
    """Gives a tensor as an array, which on the CPU shares its memory."""
    return LazyTensor.of("a parameter", tensor).read()


@dataclass(frozen=True)
class Slot:
    """The place of a parameter or buffer in a model. `name` is its key in the state dict."""

    module: nn.Module
    key: str
    name: str
    is_tied: bool = False  # Then it stays PyTorch's, and is watched.

    @property
    def tensor(self) -> Tensor:
        value: Tensor = getattr(self.module, self.key)
        return value

    def read(self) -> Weight:
        return Weight(self.name, np.atleast_1d(to_array(self.tensor.detach())))


class Parameters:
    """The slots of a model's parameters and buffers. Tied ones can be packed only `with_ties`."""

    def __init__(self, model: nn.Module, with_ties: bool = False) -> None:
        slots = [
            Slot(module, key, f"{path}.{key}".lstrip("."))
            for path, module in model.named_modules()
            for key in (*module._parameters, *module._buffers)
        ]
        plain = [slot for slot in slots if _is_plain(slot.tensor)]
        users = Counter(slot.tensor.data_ptr() for slot in plain)
        self._slots = {id(s.tensor): replace(s, is_tied=users[s.tensor.data_ptr()] > 1) for s in plain}
        self._with_ties = with_ties
        self._is_finite: dict[int, bool] = {}

    def obstacle(self, tensor: Tensor) -> str | None:
        """Says why a parameter cannot be packed, if it cannot."""
        if not _is_plain(tensor) or id(tensor) not in self._slots:
            return "its weights are not plain tensors"
        if tensor.dtype not in FLOATS:
            return f"its weights are {tensor.dtype}, not float32, bfloat16 or float16"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"its weights are on the {tensor.device.type} device"
        if tensor.numel() == 0:
            return "its weights are empty"
        if self._slots[id(tensor)].is_tied and not (self._with_ties and tensor.is_cpu):
            return "its weights are tied to another module's"
        if id(tensor) not in self._is_finite:  # The extremes tell, with no copy of the tensor.
            self._is_finite[id(tensor)] = all(map(math.isfinite, tensor.detach().aminmax()))
        return None if self._is_finite[id(tensor)] else "its weights hold NaN or infinity"

    def slot(self, tensor: Tensor) -> Slot:
        if obstacle := self.obstacle(tensor):
            raise UnsupportedError(obstacle)
        return self._slots[id(tensor)]


def views_of(slot: Slot, whole: Weight, weights: Iterable[Weight]) -> Views:
    """Finds which of a graph's `weights` lie in `whole`, which was read from the slot, and where."""
    array, views = whole.values, Views()
    is_dense = torch.empty_like(slot.tensor, device="meta").stride() == slot.tensor.stride()
    for weight in weights if is_dense else ():
        values = weight.values
        if np.may_share_memory(values, array) and min(values.strides) > 0:
            strides = [stride // array.itemsize for stride in values.strides]
            at = (values.ctypes.data - array.ctypes.data) // array.itemsize
            views[weight.name] = partial(
                torch.as_strided, size=values.shape, stride=strides, storage_offset=at
            )
    return views


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided


def stored_arrays(model: nn.Module) -> Iterator[tuple[str, Array]]:
    """Yields the bytes of each parameter and saved buffer. Other buffers are caches, which calls change."""
    for path, module in model.named_modules():
        buffers = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
        for key, tensor in (module._parameters | buffers).items():
            if tensor is not None and _is_plain(tensor) and not (tensor.is_meta or tensor.is_quantized):
                yield f"{path}.{key}".lstrip("."), bytes_of(tensor)


def hash_of(tensor: Tensor) -> int:
    return xxhash.xxh3_128_intdigest(bytes_of(tensor).data)


def bytes_of(tensor: Tensor) -> Array:
    # `.numpy()` would forbid the owner to resize the storage for ever.
    return np.from_dlpack(tensor.detach().reshape(-1).contiguous().cpu().view(torch.uint8))
