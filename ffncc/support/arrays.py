"""Converts whatever a user passes to the float32 rows that a kernel takes, and back."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ffncc.support.errors import InputError, ShapeError

Array = npt.NDArray[Any]
FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Ports:
    """The width of each input, by name and in the order of a call, and of each output."""

    inputs: Mapping[str, int]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        named = ", ".join(f"{name}: {width}" for name, width in self.inputs.items())
        return f"{named if len(self.inputs) > 1 else self.d_model} -> {', '.join(map(str, self.outputs))}"

    @property
    def d_model(self) -> int:
        return next(iter(self.inputs.values()))

    @property
    def output_names(self) -> list[str]:
        """`y`, or `y0`, `y1` and so on; with underscores after them if an input has such a name."""
        names = [f"y{place}" for place in range(len(self.outputs))] if len(self.outputs) > 1 else ["y"]
        while self.inputs.keys() & names:
            names = [f"{name}_" for name in names]
        return names

    def bind(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """A call's arguments in the inputs' order. None stands for one that is left out."""
        names = list(self.inputs)
        given = {name: value for name, value in named.items() if value is not None}
        for place, value in enumerate(arrays):
            name = names[place] if place < len(names) else "residual" if place == 1 else f"input {place + 1}"
            if value is not None and given.setdefault(name, value) is not value:
                raise InputError(f"{name}: is given twice, by position and by name")
        for name in given.keys() - names:
            has = "no parallel residual" if name == "residual" else f"only the inputs {', '.join(names)}"
            raise InputError(f"{name}: this block has {has}; leave it out")
        for name in (name for name in names if name not in given):
            has = "a parallel residual" if name == "residual" else f"the inputs {', '.join(names)}"
            raise InputError(f"{name}: is missing; this block has {has}, so pass that too")
        return [given[name] for name in names]

    def check(self, arrays: Sequence[Any]) -> None:
        """Refuse arrays or tensors, one for each input, of shapes that the block does not take."""
        first, x = next(iter(self.inputs)), arrays[0]
        if not x.ndim or x.shape[-1] != self.d_model:
            raise ShapeError(
                f"{first}: has shape {tuple(x.shape)}; expected a last axis of d_model = {self.d_model}"
            )
        for (name, width), array in zip(self.inputs.items(), arrays, strict=True):
            if tuple(array.shape) != (expected := (*x.shape[:-1], width)):
                raise ShapeError(
                    f"{name}: has shape {tuple(array.shape)}; expected {expected}, to match {first}"
                )

    def rows(self, /, *arrays: Any, **named: Any) -> tuple[tuple[int, ...], list[Array]]:
        """A call's leading shape, and each input as float32 of shape (tokens, width)."""
        clean = list(map(as_float32, self.inputs, self.bind(arrays, named)))
        self.check(clean)
        return clean[0].shape[:-1], [array.reshape(-1, array.shape[-1]) for array in clean]

    def split(self, outputs: Array) -> list[Array]:
        """Splits outputs that were joined by `side_by_side`."""
        return np.split(outputs, np.cumsum(self.outputs[:-1], dtype=int), axis=-1)


def side_by_side(outputs: Sequence[Array]) -> Array:
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=-1)


def _is_instance(value: object, module: str, name: str) -> bool:
    # Whoever holds a tensor has imported its library, so this never needs to.
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_torch(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_cupy(value: object) -> bool:
    return _is_instance(value, "cupy", "ndarray")


def is_on_gpu(value: Any) -> bool:
    return bool(value.is_cuda) if is_torch(value) else is_cupy(value)


def as_float32(name: str, value: Any) -> Array:
    """An aligned, C-contiguous float32 array in host memory: `value`'s own memory if it already is one."""
    try:
        if is_torch(value):
            value = (value.detach().float() if value.is_floating_point() else value).numpy(force=True)
        elif is_cupy(value):
            value = value.get()
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name}: is not a dense, rectangular array of numbers ({error})") from error
    if array.dtype == FLOAT32 and array.flags.c_contiguous and array.flags.aligned:
        return array
    if not np.can_cast(array.dtype, FLOAT32, "same_kind"):
        raise InputError(f"{name}: holds {array.dtype}; expected real numbers")
    with np.errstate(over="ignore"):
        return array.astype(FLOAT32, order="C")


def like(x: Any, y: Array) -> Any:
    """`y` as a tensor of the kind, dtype and device of `x`, if that is one. Integers give float32."""
    if is_torch(x):
        tensor = sys.modules["torch"].from_numpy(y)
        return tensor.to(x.device, x.dtype if x.is_floating_point() else None)
    if is_cupy(x):
        with x.device:
            return sys.modules["cupy"].asarray(y, x.dtype if x.dtype.kind == "f" else None)
    return y
