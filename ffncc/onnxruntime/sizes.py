"""Sizes that are known only when a model runs, and what can be proved of them before."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True)
class Symbolic:
    """A size that is `factor` times some unknowns, each to a power. Equal ones are equal in every run."""

    unknowns: frozenset[tuple[Hashable, int]]
    factor: int = 1

    def __mul__(self, other: "Size") -> "Size":
        powers = _powers(self)
        powers.update(_powers(other))
        return _from_powers(_factor(other) * self.factor, powers)

    __rmul__ = __mul__


Size = int | Symbolic
Dims = tuple[Size, ...]


@dataclass(frozen=True)
class _Broadcast:
    """The unknown to which these sizes broadcast."""

    sizes: frozenset[Size]


@dataclass(frozen=True)
class _AtMost:
    """The unknown that is the lesser of `size` and a positive `limit`."""

    size: Size
    limit: int


def unknown(name: Hashable) -> Symbolic:
    return Symbolic(frozenset({(name, 1)}))


def at_most(size: Symbolic, limit: int) -> Symbolic:
    return unknown(_AtMost(size, limit))


def _factor(size: Size) -> int:
    return size if isinstance(size, int) else size.factor


def _powers(size: Size) -> Counter[Hashable]:
    return Counter({} if isinstance(size, int) else dict(size.unknowns))


def _from_powers(factor: int, powers: Counter[Hashable]) -> Size:
    return Symbolic(frozenset((+powers).items()), factor) if factor and +powers else factor


def _sole_unknown(size: Size) -> Hashable:
    """Gives the name of the one unknown that a size is, or None if it is anything more."""
    return next((name for name in _powers(size) if size == unknown(name)), None)


def quotient(whole: Size, part: Size) -> Size | None:
    """Divides one size by another, or gives None if that may leave a remainder."""
    if not _factor(part) or _factor(whole) % _factor(part) or not _powers(part) <= _powers(whole):
        return None
    return _from_powers(_factor(whole) // _factor(part), _powers(whole) - _powers(part))


def is_count(size: object) -> bool:
    """Says whether a size is known not to be negative."""
    return isinstance(size, int | Symbolic) and _factor(size) >= 0


def _broadcast_axis(sizes: Iterable[Size]) -> Size:
    members: set[Size] = set()
    for size in sizes:
        members |= lone.sizes if isinstance(lone := _sole_unknown(size), _Broadcast) else {size} - {1}
    if numbers := [size for size in members if isinstance(size, int)]:
        return numbers[0]
    # Position embeddings are cut to the length of the input, and a model fails on a longer one.
    members -= {
        size for size in members if isinstance(lone := _sole_unknown(size), _AtMost) and lone.size in members
    }
    return unknown(_Broadcast(frozenset(members))) if len(members) > 1 else next(iter(members), 1)


def broadcast(shapes: Sequence[Dims]) -> Dims:
    """Gives the shape to which these broadcast, supposing that they do."""
    return tuple(map(_broadcast_axis, zip_longest(*(dims[::-1] for dims in shapes), fillvalue=1)))[::-1]
