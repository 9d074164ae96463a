"""Number formats narrower than float32, and what rounding to each one means."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ffncc.ir.numbers import LEAST_STEP, NUMBERS, Float, Integer, NumberType
from ffncc.support.arrays import Array as Array
from ffncc.support.errors import InputError
from ffncc.support.integers import ceil_div

# The largest integer of each format that has groups. Only stored graphs still have such formats.
_GROUPED_LEVELS = {"int16": 4095, "int8": 127}


@dataclass(frozen=True)
class Format:
    """A number format: one of `NUMBERS`. Integers have one scale for each row, or each `group` of a row."""

    kind: str
    group: int = 0

    def __post_init__(self) -> None:
        if self.kind not in NUMBERS:
            raise InputError(f"unknown number format {self.kind!r}")
        if self.group and (self.kind not in _GROUPED_LEVELS or self.group < 0):
            raise InputError(f"{self}: only {' and '.join(_GROUPED_LEVELS)} can have groups")
        if self.group and self.levels**2 * self.group >= 2**31:
            raise InputError(f"{self}: a sum over so large a group could overflow 32 bits")

    def __str__(self) -> str:
        return f"{self.kind}/{self.group}" if self.group else self.kind

    @property
    def number(self) -> NumberType:
        return NUMBERS[self.kind]

    @property
    def is_integer(self) -> bool:
        return isinstance(self.number, Integer)

    @property
    def levels(self) -> int:
        """The largest integer in a group."""
        return _GROUPED_LEVELS[self.kind]

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], ceil_div(shape[-1], self.group or shape[-1]))

    def steps(self, values: Array, weights: bool = False) -> Array:
        """An integer format's float32 scales. One that covers a NaN or an infinity is not finite either."""
        number, values = self.number, values.astype(np.float32, copy=False)
        assert isinstance(number, Integer)
        if self.group:
            starts = np.arange(0, values.shape[-1], self.group)
            return np.maximum.reduceat(np.abs(values), starts, axis=-1) / np.float32(self.levels)
        return np.maximum((number.weight_steps if weights else number.input_steps)(values), LEAST_STEP)

    def encode(self, values: Array, weights: bool = False) -> tuple[Array, Array | None]:
        """Round along the last axis. Integer formats also give their scales."""
        number, values = self.number, values.astype(np.float32, copy=False)
        if isinstance(number, Float):
            return number.round(values), None
        assert isinstance(number, Integer)
        scales = self.steps(values, weights)
        steps = spread(scales, self.group, values.shape[-1])
        usable = np.isfinite(steps) & (steps > 0)
        integers = np.rint(np.divide(values, steps, out=np.zeros_like(values), where=usable))
        if weights and not self.group:
            integers.clip(-number.offset, number.largest, out=integers)
        return integers.astype(number.dtype), scales

    def round(self, values: Array, weights: bool = False) -> Array:
        """The nearest values that this format holds, in the dtype of `values`."""
        return decode(*self.encode(values, weights), self.group, values.dtype)


def spread(scales: Array, group: int, width: int) -> Array:
    """Repeat each group's scale over its columns. The last group may be short."""
    return np.repeat(scales, group, axis=-1)[..., :width] if group else scales


def decode(values: Array, scales: Array | None, group: int, dtype: npt.DTypeLike) -> Array:
    wide = values.astype(dtype, copy=False)
    return wide if scales is None else wide * spread(scales, group, values.shape[-1])


@dataclass(frozen=True)
class Precision:
    """How one matmul rounds its operands. `None` leaves an operand exact; sums are never narrowed."""

    inputs: Format | None = None
    weights: Format | None = None

    def __str__(self) -> str:
        if self.inputs == self.weights:
            return str(self.inputs or "float32")
        return f"{self.inputs or 'float32'} inputs, {self.weights or 'exact'} weights"

    @property
    def is_integer(self) -> bool:
        return bool(self.inputs and self.inputs.is_integer)


BYTES = Precision(Format("int8u"), Format("int8u"))  # what ONNX Runtime multiplies fastest
