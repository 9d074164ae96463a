"""Arrays whose shape is known before their numbers are read."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ffncc.ir import Array
from ffncc.support.errors import InputError, ShapeError

MAX_WIDTH = 1 << 20  # GPT-3's d_ff is 49,152.

Region = tuple[slice, ...]
View = Callable[[Array], Array]


@dataclass(frozen=True)
class LazyTensor:
    """An array whose numbers are read on demand.

    `name` is what the user's file calls it. `whole` gives a new array, or a view of someone else's.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    whole: Callable[[], Array]

    @staticmethod
    def of(name: str, values: Any) -> "LazyTensor":
        """Wraps an array, nested lists or a PyTorch tensor."""
        try:
            _check_entries(values)
            array = _from_torch(values) if hasattr(values, "detach") else np.asarray(values)
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise InputError(f"{name} is not a rectangular array of numbers ({error})") from error
        return LazyTensor(name, array.shape, array.dtype, array.view)

    @staticmethod
    def zeros(name: str, shape: tuple[int, ...]) -> "LazyTensor":
        return LazyTensor.of(name, np.broadcast_to(np.float32(0), shape))

    def read(self, region: Region = ()) -> Array:
        return self.whole()[region] if region else self.whole()

    def placeholder(self) -> Array:
        """Zeros of this shape that take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def viewed(self, view: View) -> "LazyTensor":
        """A lazy view of this tensor. `view` slices or swaps the last two axes, and copies nothing."""
        return LazyTensor(self.name, view(self.placeholder()).shape, self.dtype, lambda: view(self.whole()))


@dataclass(frozen=True)
class ExpertStack(LazyTensor):
    """A stack of one tensor for each expert. Reading some of the experts leaves the others unread."""

    parts: Sequence[LazyTensor]

    @staticmethod
    def join(name: str, parts: Sequence[LazyTensor]) -> "ExpertStack":
        first = parts[0]
        for part in parts:
            if part.shape != first.shape:
                raise ShapeError(f"{part.name} has shape {part.shape}, but {first.name} has {first.shape}")
        dtype = first.dtype if all(part.dtype == first.dtype for part in parts) else np.dtype(np.float32)
        stack: ExpertStack = ExpertStack(name, (len(parts), *first.shape), dtype, lambda: stack.read(), parts)
        return stack

    def read(self, region: Region = ()) -> Array:
        values = np.empty(self.placeholder()[region].shape, self.dtype)
        for row, part in zip(values, self.parts[region[0]] if region else self.parts, strict=True):
            row[...] = part.read(region[1:])
        return values

    def viewed(self, view: View) -> "ExpertStack":
        return ExpertStack.join(self.name, [part.viewed(view) for part in self.parts])


def _check_entries(values: Any) -> None:
    """Refuses words and flags in nested lists, since NumPy would take `true` for 1 and pad the words."""
    if isinstance(values, list | tuple):
        for entry in values:
            _check_entries(entry)
    elif isinstance(values, str | bool | dict | None):
        raise TypeError(f"it holds {reprlib.repr(values)}")


def _from_torch(tensor: Any) -> Array:
    import torch

    tensor = tensor.detach().cpu()
    # NumPy has bfloat16 and the float8 types only through ml_dtypes, which uses PyTorch's names.
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if narrow is None:
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    return np.asarray(bits.numpy().view(narrow))
