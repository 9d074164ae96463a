"""The constants of a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType

import numpy as np
import numpy.typing as npt

from ffncc.ir.numbers import BFLOAT16, NUMBERS, NumberType
from ffncc.ir.precision import Array, Format, decode
from ffncc.support.errors import InputError, ShapeError

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)

# Work on a large matrix goes in slabs of this many values, which stay in cache and bound the memory.
SLAB_SIZE = 1 << 18

Encoder = Callable[[Array], tuple[Array, Array | None]]  # from some rows to their values and scales
Facts = tuple[tuple[int, ...], str, Format | None]  # all but the name and the values: shape, dtype and format
Index = int | slice | tuple[int | slice, ...] | EllipsisType | Array


@dataclass(frozen=True, eq=False)
class Weight:
    """A named, read-only array. Matrices are (out, in); experts add a leading axis.

    `format` says that the values were rounded on purpose, and `scales` goes with its integer kinds.
    The array is not copied: use `Weight.checked` for one that comes from outside.
    """

    name: str
    values: Array
    format: Format | None = None
    scales: Array | None = None

    def __post_init__(self) -> None:
        view = self.values.view()
        view.flags.writeable = False
        object.__setattr__(self, "values", view)
        if self.values.size == 0 or self.values.ndim == 0:
            raise ShapeError(f"{self.name}: has shape {self.shape}; every size must be at least 1")
        if self.format and self.format.is_integer:
            groups = self.format.scales_shape(self.shape)
            if self.values.dtype != self.number.dtype or self.scales is None or self.scales.shape != groups:
                raise ShapeError(f"{self.name}: {self.format} needs integers and scales of shape {groups}")
        elif self.values.dtype not in FLOAT_DTYPES:
            raise InputError(f"{self.name}: is {self.values.dtype}; use float32, float16 or bfloat16")

    @classmethod
    def checked(cls, name: str, values: npt.ArrayLike, *, copy: bool = True) -> "Weight":
        """Take real, finite numbers of any dtype. Pass `copy=False` only if nobody else can edit them."""
        try:
            array = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name}: is not a rectangular array of numbers ({error})") from error
        if array.dtype not in FLOAT_DTYPES and array.dtype.kind not in "fiu":
            raise InputError(f"{name}: holds {array.dtype}; expected real numbers")
        with np.errstate(over="ignore"):
            array = array.astype(array.dtype if array.dtype in FLOAT_DTYPES else np.float32, copy=copy)
        weight = cls(name, array)
        if not weight.is_finite():
            raise InputError(f"{name}: holds NaN or infinity; expected numbers that are finite in float32")
        return weight

    @classmethod
    def zeros(
        cls, name: str, shape: tuple[int, ...], dtype: npt.DTypeLike, format: Format | None
    ) -> "Weight":
        """A placeholder, which takes no memory."""
        scales = None
        if format and format.is_integer:
            scales = np.broadcast_to(np.float32(0), format.scales_shape(shape))
        return cls(name, np.broadcast_to(np.zeros((), dtype), shape), format, scales)

    @property
    def facts(self) -> "Facts":
        return self.shape, self.values.dtype.name, self.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def number(self) -> NumberType:
        return self.format.number if self.format else NUMBERS[self.values.dtype.name]

    @property
    def nbytes(self) -> int:
        return self.values.size * self.number.bits // 8 + (0 if self.scales is None else self.scales.nbytes)

    @property
    def storage(self) -> str:
        return str(self.format or self.values.dtype)

    def is_finite(self) -> bool:
        return all(np.isfinite(self.dense(np.float32, slab)).all() for slab in self.slabs())

    def slabs(self, size: int = SLAB_SIZE) -> list[Index]:
        """Indices of small runs of whole rows that cover the array, in order."""
        if self.values.ndim == 1:
            return [...]
        rows = max(1, size // self.shape[-1])
        return [
            (*expert, slice(start, start + rows))
            for expert in np.ndindex(self.shape[:-2])
            for start in range(0, self.shape[-2], rows)
        ]

    def dense(self, dtype: npt.DTypeLike = np.float32, index: Index = ...) -> Array:
        """The numbers that the weight stands for. `index` picks experts and rows, never columns."""
        scales = None if self.scales is None else self.scales[index]
        return decode(self.values[index], scales, self.format.group if self.format else 0, dtype)

    def rounded(self, format: Format, encode: Encoder | None = None) -> "Weight":
        """Returns the weight rounded to `format`. A given `encode` rounds instead, and may pad the rows."""
        encode = encode or partial(format.encode, weights=True)
        wide = format.number.bits <= 8  # Compensated rounding takes a Python step for each column of a slab.
        parts = [encode(self.dense(np.float32, slab)) for slab in self.slabs(SLAB_SIZE * (32 if wide else 1))]
        values = np.concatenate([values for values, _ in parts]).reshape(*self.shape[:-1], -1)
        scales = [scales for _, scales in parts if scales is not None]
        joined = np.concatenate(scales).reshape(*self.shape[:-1], -1) if scales else None
        return Weight(self.name, values, format, joined)
