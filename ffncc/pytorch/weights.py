"""A model's parameters as the IR's weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import nn

from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array, Weight
from ffncc.support.errors import UnsupportedError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
Dtypes = tuple[torch.dtype, ...]
View = Callable[[torch.Tensor], torch.Tensor]


def to_array(tensor: torch.Tensor) -> Array:
    """On the CPU, the array shares the tensor's memory."""
    return LazyTensor.of("a parameter", tensor).read()


@dataclass(frozen=True)
class Slot:
    """Where a parameter lives. `name` is its key in the state dict."""

    module: nn.Module
    key: str
    name: str
    is_tied: bool = False  # Then it stays PyTorch's, and is watched.

    @property
    def tensor(self) -> torch.Tensor:
        value: torch.Tensor = getattr(self.module, self.key)
        return value


@dataclass(frozen=True)
class Part:
    """The weight named `name` is `view` of the parameter in `slot`."""

    name: str
    slot: Slot
    view: View


class Parameters:
    """Makes weights from a model's parameters, and remembers where each came from."""

    def __init__(self, model: nn.Module, with_ties: bool = False) -> None:
        slots = [
            Slot(module, key, f"{path}.{key}".lstrip("."))
            for path, module in model.named_modules()
            for key, _ in (
                *module.named_parameters("", False, False),
                *module.named_buffers("", False, False),
            )
        ]
        plain = [slot for slot in slots if _is_plain(slot.tensor)]
        users = Counter(slot.tensor.data_ptr() for slot in plain)
        self._slots = {id(s.tensor): replace(s, is_tied=users[s.tensor.data_ptr()] > 1) for s in plain}
        self._with_ties = with_ties
        self._parts: dict[int, tuple[Weight, Part]] = {}

    def obstacle(self, tensor: torch.Tensor) -> str | None:
        """Why a parameter cannot be packed."""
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
        return None

    def weight(self, tensor: torch.Tensor, view: View = torch.Tensor.detach, suffix: str = "") -> Weight:
        if obstacle := self.obstacle(tensor):
            raise UnsupportedError(obstacle)
        slot = self._slots[id(tensor)]
        weight = Weight(slot.name + suffix, to_array(view(tensor.detach())))
        self._parts[id(weight)] = weight, Part(weight.name, slot, view)
        return weight

    def parts_of(self, tensor: torch.Tensor, array: Array, weights: Iterable[Weight]) -> list[Part]:
        """Those of `weights` that are views of `array`, which has the parameter's values.

        If all were computed from it, the one part has no name.
        """
        slot, parts = self._slots[id(tensor)], []
        is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
        for weight in weights if is_dense else ():
            values = weight.values
            if np.may_share_memory(values, array) and min(values.strides) > 0:
                strides = [stride // array.itemsize for stride in values.strides]
                start = (values.ctypes.data - array.ctypes.data) // array.itemsize
                view = partial(torch.as_strided, size=values.shape, stride=strides, storage_offset=start)
                parts.append(Part(weight.name, slot, view))
        return parts or [Part("", slot, torch.Tensor.detach)]

    def parts(self, weights: Iterable[Weight]) -> list[Part]:
        return [self._parts[id(weight)][1] for weight in weights if id(weight) in self._parts]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided


def stored_arrays(model: nn.Module) -> Iterator[tuple[str, Array]]:
    """The bytes of each parameter and saved buffer. Other buffers are caches, which calls may change."""
    for path, module in model.named_modules():
        buffers = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
        for key, tensor in (module._parameters | buffers).items():
            if tensor is not None and _is_plain(tensor) and not (tensor.is_meta or tensor.is_quantized):
                yield f"{path}.{key}".lstrip("."), bytes_of(tensor)


def hash_of(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_128_intdigest(bytes_of(tensor).data)


def bytes_of(tensor: torch.Tensor) -> Array:
    # `.numpy()` would forbid the owner to resize the storage for ever.
    return np.from_dlpack(tensor.detach().reshape(-1).contiguous().cpu().view(torch.uint8))
