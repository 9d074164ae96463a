"""Tensors: terms with the axes that their source gives them, and arithmetic that keeps tokens apart."""

import enum
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.frontends.terms.builder import Terms
from ffncc.frontends.terms.constants import Constant
from ffncc.frontends.terms.language import NotRowwise, Term
from ffncc.ir import Array


class _Row(enum.Enum):
    """The type of ROW, which marks the axis that holds a token's channels."""

    ROW = "row"


ROW: Final = _Row.ROW
# The channels of a token, or an axis over tokens. The size of that is a number, the product of some
# named sizes, or unknown.
Axis = _Row | int | frozenset[str] | None
Axes = tuple[Axis, ...]

BOOL = np.dtype(np.bool_)
_COMPARISONS = ("less", "less_equal", "equal", "isnan")
MIXES_TOKENS = "mixes tokens"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A term with the axes and the type that its source gives it.

    `axes` lacks ROW if each token has one bare number. If it is None, all that is known is that ROW is last.
    A constant's axes are its shape.

    `memory` says that this is a view: of which storage, and of which channels. `narrowed` says that a cast to
    16 bits made it, and nothing was computed since.
    """

    terms: Terms
    term: Term
    axes: Axes | None = None
    dtype: np.dtype[Any] | None = None
    memory: tuple[Any, range] | None = None
    narrowed: bool = False

    @classmethod
    def input(
        cls, terms: Terms, name: str, width: int | None, axes: Axes | None = None, dtype: Any = None
    ) -> "Tensor":
        return cls(terms, terms.make("input", detail=name, width=width), axes, dtype)

    @classmethod
    def stored(cls, terms: Terms, constant: Constant) -> "Tensor":
        return cls(terms, terms.constant(constant), constant.shape, constant.dtype)

    @classmethod
    def literal(cls, terms: Terms, values: Array | np.generic, name: str = "constant") -> "Tensor":
        return cls.stored(terms, Constant.of(name, np.asarray(values)))

    @property
    def is_constant(self) -> bool:
        return self.term.is_constant

    @property
    def is_bool(self) -> bool:
        return self.dtype is not None and self.dtype == BOOL

    @property
    def is_rows(self) -> bool:
        """Whether this tensor is laid out as a graph's inputs and outputs are."""
        return not self.is_constant and (self.axes is None or self.axes[-1:] == (ROW,))

    @property
    def constant(self) -> Constant:
        if not self.is_constant:
            raise NotRowwise("takes a computed value where ffncc needs a constant")
        constant: Constant = self.term.detail
        return constant

    @property
    def rank(self) -> int | None:
        return None if self.axes is None else len(self.axes)

    @property
    def width(self) -> int:
        if self.term.width is None:
            raise NotRowwise("needs the length of a row, which is not known")
        return self.term.width

    @property
    def known_axes(self) -> Axes:
        if self.axes is None:
            raise NotRowwise("needs the number of its operand's axes, which is not known")
        return self.axes

    def require_row(self, axis: int | Sequence[int] | None) -> None:
        """Refuses an operation along `axis`, or along all if that is None, unless it stays within a token."""
        if self.is_constant:
            raise NotRowwise("works on a constant; fold the model's constants first")
        axes = [axis] if isinstance(axis, int | np.integer) else list(axis or [])
        if len(axes) == 1 and (axes[0] == -1 if self.axes is None else self.axes[axes[0]] is ROW):
            return
        which = f"axes {axes[:8]}" if axes else "all axes"
        if self.axes is None and len(axes) == 1 and axes[0] > 0:
            raise NotRowwise(f"works along {which}, which may not be the last, since the rank is not known")
        raise NotRowwise(f"{MIXES_TOKENS}: it works along {which}, and not along the last alone")

    def derived(self, op: str, width: int | None, detail: Hashable = None) -> "Tensor":
        if self.is_constant:
            raise NotRowwise("works on a constant; fold the model's constants first")
        return self.holding(self.terms.make(op, self.term, detail=detail, width=width))

    def holding(self, term: Term) -> "Tensor":
        """A new tensor with the axes of this one."""
        return Tensor(self.terms, term, self.axes, None if self.is_bool else self.dtype)

    def __add__(self, other: "Operand") -> "Tensor":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Tensor":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Tensor":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Tensor":
        return apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Tensor":
        return apply("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Tensor":
        return apply("divide", other, self)

    def __neg__(self) -> "Tensor":
        return apply("multiply", self, -1)

    def __lt__(self, other: "Operand") -> "Tensor":
        return apply("less", self, other)

    def __gt__(self, other: "Operand") -> "Tensor":
        return apply("less", other, self)


Operand = Tensor | float


def apply(op: str, *operands: Operand, detail: Hashable = None) -> Tensor:
    """Applies one of ELEMENTWISE to tensors and numbers, with broadcasting."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    terms = tensors[0].terms
    if op == "add" and len(tensors) == 2 and all(tensor.is_bool for tensor in tensors):
        op = "maximum"
    all_constant = all(tensor.is_constant for tensor in tensors)
    axes = None if all_constant else _broadcast_axes(tensors)
    args = (term_of(terms, operand, as_vector=not all_constant) for operand in operands)
    term = terms.apply(op, *args, detail=detail)
    if all_constant:
        return Tensor.stored(terms, term.detail)
    logical = op in ("maximum", "minimum", "multiply") and len(tensors) == 2
    if op in _COMPARISONS or (logical and all(tensor.is_bool for tensor in tensors)):
        return Tensor(terms, term, axes, BOOL)
    dtypes = (t.dtype for t in tensors if t.dtype is not None and t.dtype.kind not in "biu")
    return Tensor(terms, term, axes, next(dtypes, None))


def term_of(terms: Terms, operand: Operand, as_vector: bool = True) -> Term:
    if not isinstance(operand, Tensor):
        return terms.number(operand)
    return terms.constant(operand.constant.vector) if as_vector and operand.is_constant else operand.term


def _broadcast_axes(tensors: Sequence[Tensor]) -> Axes | None:
    computed = [tensor.axes for tensor in tensors if not tensor.is_constant]
    axes = joined_axes(computed)
    for shape in (tensor.constant.shape for tensor in tensors if tensor.is_constant):
        for size, axis in itertools.zip_longest(shape[::-1], (axes or (ROW,))[::-1], fillvalue=1):
            if size != 1 and axis is not ROW:
                raise NotRowwise(f"has a constant of shape {shape}, which differs from token to token")
        axes = axes and (1,) * (len(shape) - len(axes)) + axes
    return axes


def joined_axes(several: Sequence[Axes | None]) -> Axes | None:
    """The axes of a result whose operands have these, if broadcasting pairs each token with itself."""
    known = [axes for axes in several if axes is not None]
    if len(known) < len(several):
        if any(axes[-1:] != (ROW,) for axes in known):
            raise NotRowwise(f"{MIXES_TOKENS}: it broadcasts an axis of tokens against a row")
        return None
    joined = []
    for column in itertools.zip_longest(*(axes[::-1] for axes in known), fillvalue="absent"):
        sizes = {1 if axis == "absent" else axis for axis in column}
        # An operand with one number for each token fits any row.
        sizes -= {1} if ROW in sizes else set()
        if len(sizes - {None}) > 1 or (None in sizes and (ROW in sizes or "absent" in column)):
            raise NotRowwise(f"{MIXES_TOKENS}: it broadcasts between tensors of different ranks or axes")
        joined.append(next(iter(sizes - {None}), None))
    return tuple(joined[::-1])  # type: ignore[arg-type]


def broadcast(value: Operand, like: Tensor) -> Tensor:
    """Broadcasts `value` to the shape of `like`."""
    term = term_of(like.terms, value)
    if isinstance(value, Tensor):
        _broadcast_axes([like, value])
    if term.width not in (1, like.term.width):
        raise NotRowwise(f"puts a row of width {term.width} into one of width {like.term.width}")
    return replace(like, term=like.terms.broadcast(term, like.term.width), memory=None)


def product(x: Tensor, matrix: Constant) -> Tensor:
    """Multiplies each row by a matrix that is stored as (out, in)."""
    if len(matrix.shape) != 2 or not 0 < min(matrix.shape) <= max(matrix.shape) <= MAX_WIDTH:
        raise NotRowwise(f"has weights of shape {matrix.shape}; a matrix has two sides of 1 to {MAX_WIDTH:,}")
    result = x.derived("matmul", matrix.shape[0], matrix)
    return replace(result, dtype=matrix.dtype) if result.dtype is None else result
