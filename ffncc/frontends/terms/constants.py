"""Constants: the arrays that do not depend on the inputs. Their numbers are read only when needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ffncc.ir import Array
from ffncc.support.errors import UnsupportedError

MAX_STEPS = 32  # casts, slices and transposes of one array


@dataclass(frozen=True, eq=False)
class Constant:
    """An array that is read on demand, from its source or from another constant.

    `read` takes the values of `parent`, if there is one. A number written in code has no name.
    `one_more_than` is w, if this was computed as 1 + w.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[..., Array]
    parent: "Constant | None" = None
    steps: int = 0
    one_more_than: "Constant | None" = None

    @classmethod
    def of(cls, name: str, values: Array, one_more_than: "Constant | None" = None) -> "Constant":
        return cls(name, values.shape, values.dtype, lambda: values, one_more_than=one_more_than)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self, loaded: "dict[Constant, Array] | None" = None) -> Array:
        """Reads the numbers. Views that are loaded with the same `loaded` share their memory."""
        loaded = {} if loaded is None else loaded
        if self not in loaded:
            loaded[self] = self.read(self.parent.load(loaded)) if self.parent else self.read()
        return loaded[self]

    def view(self, select: Callable[[Array], Array]) -> "Constant":
        """A transposed, sliced or reshaped form of this constant, still unread."""
        return self.then(select, select(np.broadcast_to(False, self.shape)).shape, self.dtype)

    def then(
        self, step: Callable[[Array], Array], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> "Constant":
        if self.steps == MAX_STEPS:
            raise UnsupportedError(f"converts {self.name!r} over {MAX_STEPS} times; fold its constants first")
        return Constant(self.name, shape, dtype, step, self, self.steps + 1)

    # These two are cached, so that an expression which is written twice is one term.

    @cached_property
    def transposed(self) -> "Constant":
        return self.parent if self.parent and self.read is np.transpose else self.view(np.transpose)

    @cached_property
    def vector(self) -> "Constant":
        return self if len(self.shape) <= 1 else self.view(lambda values: values.reshape(-1))


def memory_of(values: Array) -> tuple[object, ...]:
    """A key that is equal for two views of the same numbers, for as long as they live."""
    return values.__array_interface__["data"][0], values.shape, values.strides, values.dtype
