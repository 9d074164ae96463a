"""Operations that move a tensor's numbers or its axes. None may move a number from one token to another."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from ffncc.frontends.terms.language import NotRowwise
from ffncc.frontends.terms.tensors import MIXES_TOKENS, ROW, Axes, Axis, Tensor, joined_axes
from ffncc.ir import Array

_SPLITS_ROWS = "changes the last axis; take slices of a row instead of giving it several axes"


@dataclass(frozen=True, eq=False)
class Count:
    """The size of an axis of tokens, which code may put in a shape and use for nothing else.

    It is the product of the sizes with these names. With none, it is unknown.
    """

    names: frozenset[str]

    def __mul__(self, other: object) -> "Count":
        if isinstance(other, Count) and not self.names & other.names:
            return Count(self.names | other.names)
        return self if isinstance(other, int) and other == 1 else self._refuse()

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return self.names == other.names if isinstance(other, Count) and self.names else self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotRowwise("depends on the number of tokens")

    __index__ = __int__ = __float__ = __bool__ = __array__ = __neg__ = __pow__ = __mod__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse


def size_of(x: Tensor, axis: int) -> int | Count:
    size = ROW if x.axes is None and axis == -1 else x.known_axes[axis]
    if size is None:
        return Count(frozenset())
    return x.width if size is ROW else Count(size) if isinstance(size, frozenset) else size


def shape_of(x: Tensor) -> tuple[int | Count, ...]:
    return tuple(size_of(x, axis) for axis in range(len(x.known_axes)))


def viewed(x: Tensor, select: Callable[[Array], Array]) -> Tensor:
    return Tensor.stored(x.terms, x.constant.view(select))


def copied(x: Tensor) -> Tensor:
    return replace(x, memory=None)


def columns(x: Tensor, axis: int, cut: slice) -> Tensor:
    if x.is_constant:
        return viewed(x, operator.itemgetter((slice(None),) * range(len(x.constant.shape))[axis] + (cut,)))
    x.require_row(axis)
    term = x.terms.slice(x.term, range(x.width)[cut])
    return replace(x, term=term, memory=x.memory and (x.memory[0], x.memory[1][cut]))


def split(x: Tensor, axis: int, sizes: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Cuts `x` into parts of these sizes, or of this size with a shorter last one."""
    total = length(x, axis)
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise NotRowwise(f"cuts {total} numbers into parts of {list(sizes[:8])}")
    return split_at(x, axis, list(itertools.accumulate(sizes[:-1])))


def split_at(x: Tensor, axis: int, places: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Cuts `x` at these places, or into this many parts, the longer ones first."""
    if not isinstance(places, Sequence):
        size, longer = divmod(length(x, axis), places)
        places = [part * size + min(part, longer) for part in range(1, places)]
    return tuple(columns(x, axis, slice(*cut)) for cut in itertools.pairwise([0, *places, None]))


def length(x: Tensor, axis: int) -> int:
    if x.is_constant:
        return x.constant.shape[axis]
    x.require_row(axis)
    return x.width


def rearranged(x: Tensor, axis: int | Sequence[int] | None, move: Callable[[Array], Array]) -> Tensor:
    """Puts the channels in the order into which `move` puts their numbers."""
    x.require_row(axis)
    channels = move(np.arange(x.width))
    if channels.ndim != 1:
        raise NotRowwise(_SPLITS_ROWS)
    return replace(x, term=x.terms.gather([(x.term, channel) for channel in channels.tolist()]), memory=None)


def concatenate(parts: Sequence[Tensor], axis: int | None) -> Tensor:
    for part in parts:
        part.require_row(axis)
    first = parts[0]
    term = first.terms.concat([part.term for part in parts])
    return replace(first.holding(term), axes=joined_axes([part.axes for part in parts]))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    if any(ROW in part.known_axes for part in parts):
        raise NotRowwise(_SPLITS_ROWS)
    return concatenate([unsqueeze(part, axis) for part in parts], axis)


def _with_axes(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Gives `x` these axes. A last axis of size 1 becomes the row, if the row has one number."""
    if axes and axes[-1] == 1 and x.term.width == 1:
        axes = [*(1 if axis is ROW else axis for axis in axes[:-1]), ROW]
    return replace(x, axes=tuple(axes))


def unsqueeze(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    if x.is_constant:
        return viewed(x, lambda values: np.expand_dims(values, axis))
    added = np.expand_dims(np.empty((0,) * len(x.known_axes)), axis).shape
    old = iter(x.known_axes)
    return _with_axes(x, [1 if size else next(old) for size in added])


def squeeze(x: Tensor, axis: int | Sequence[int] | None) -> Tensor:
    places = axis if isinstance(axis, Sequence) else None if axis is None else [axis]
    if x.is_constant:
        return viewed(x, lambda values: values.squeeze(None if places is None else tuple(places)))
    if places is None:
        raise NotRowwise("drops an axis of tokens if there is only one; name the axis")
    dropped = {range(len(x.known_axes))[place] for place in places}
    for size in (x.known_axes[place] for place in dropped):
        if (x.width if size is ROW else size) not in (1, None):
            raise NotRowwise("drops an axis whose size is not 1")
    return replace(x, axes=tuple(size for place, size in enumerate(x.known_axes) if place not in dropped))


def permute(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    if x.is_constant:
        reverses = order is None or [place % 2 for place in order] == [1, 0]
        return (
            Tensor.stored(x.terms, x.constant.transposed)
            if reverses
            else viewed(x, lambda a: a.transpose(order))
        )
    places = range(len(x.known_axes))
    order = places[::-1] if order is None else [places[place] for place in order]
    tokens = [place for place in order if x.known_axes[place] not in (ROW, 1)]
    if sorted(order) != list(places) or tokens != sorted(tokens):
        raise NotRowwise(f"{MIXES_TOKENS}: it changes their order")
    return replace(x, axes=tuple(x.known_axes[place] for place in order))


def swap(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(len(x.known_axes)))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def reshape(x: Tensor, sizes: Sequence[int | Count]) -> Tensor:
    if x.is_constant:
        return viewed(x, lambda values: values.reshape(sizes))
    if x.axes and ROW in x.axes and any(axis != 1 for axis in x.axes[x.axes.index(ROW) + 1 :]):
        raise NotRowwise(f"{MIXES_TOKENS}: they are its operand's columns")
    tokens = frozenset[str]().union(*(axis for axis in x.axes or () if isinstance(axis, frozenset)))
    axes: list[Axis] = [size.names if isinstance(size, Count) else operator.index(size) for size in sizes]
    if not tokens:  # Their number is fixed or unknown, so only the last size can be checked.
        if axes[-1:] != [x.width]:
            raise NotRowwise(_SPLITS_ROWS)
        return replace(x, axes=(*(None if axis in (-1, frozenset()) else axis for axis in axes[:-1]), ROW))
    named = [axis for axis in axes if isinstance(axis, frozenset)]
    if -1 in axes:
        rest = x.width // math.prod(axis for axis in axes if isinstance(axis, int) and axis > 0)
        axes[axes.index(-1)] = tokens.difference(*named) or rest
    kept = [axis for axis in axes if axis != 1]
    counts = kept[: len(kept) - (x.width > 1)]
    if kept[len(counts) :] not in ([], [x.width]) or not all(isinstance(axis, frozenset) for axis in counts):
        raise NotRowwise(_SPLITS_ROWS)
    if sorted(name for axis in counts if isinstance(axis, frozenset) for name in axis) != sorted(tokens):
        raise NotRowwise("depends on the number of tokens")
    return _with_axes(x, [ROW if axis == x.width != 1 else axis for axis in axes])


def index(x: Tensor, key: Any) -> Tensor:
    """Translates x[key]."""
    items = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(item, Tensor) and not item.is_constant for item in items):
        raise NotRowwise("picks numbers by their values; use `where`")
    items = [item.constant.load() if isinstance(item, Tensor) else item for item in items]
    if x.is_constant:
        return viewed(x, lambda values: np.asarray(values[tuple(items)]))
    if x.axes is None and len(items) == 2 and items[0] is ... and isinstance(items[1], slice):
        return columns(x, -1, items[1])
    rest = [slice(None)] * (len(x.known_axes) - sum(item is not None and item is not ... for item in items))
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    old = iter(enumerate(x.known_axes))
    axes: Axes = ()
    for item in [*items[:gap], *rest, *items[gap + 1 :]]:
        place, axis = (0, 1) if item is None else next(old, (0, None))
        is_number = isinstance(item, int | np.integer)
        if axis is ROW and isinstance(item, int | np.integer):
            channel = range(x.width)[int(item)]
            x = columns(x, place, slice(channel, channel + 1))
        elif axis is ROW:
            x = (
                columns(x, place, item)
                if isinstance(item, slice)
                else rearranged(x, place, operator.itemgetter(item))
            )
        elif not (item is None or _is_whole(item) or (axis == 1 and is_number and item in (0, -1))):
            raise NotRowwise(f"{MIXES_TOKENS}: it picks some of them, or changes their order")
        axes += () if is_number else (axis,)
    return _with_axes(x, axes)


def _is_whole(item: object) -> bool:
    return (
        isinstance(item, slice) and item.start in (None, 0) and item.stop is None and item.step in (None, 1)
    )


def padded(x: Tensor, before: int, after: int, value: float) -> Tensor:
    x.require_row(-1)
    if min(before, after) < 0:
        raise NotRowwise("pads by a negative number; use a slice")
    left, right = (
        [x.holding(x.terms.broadcast(x.terms.number(value), n))] * bool(n) for n in (before, after)
    )
    return concatenate([*left, x, *right], -1)
