"""Plans the strided copies that turn one target's packed weights into another's, from their places alone."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ffncc.ir.packing import MatrixPlace, Place, Places
from ffncc.runtime.abi import Conversion
from ffncc.runtime.block import CopyTable

_WIDENINGS = {"bfloat16x2": Conversion.BFLOAT16_PAIRS, "float16": Conversion.FLOAT16}
_SOURCE, _DESTINATION = 0, 2  # Each side's hot memory has this number, and its cold memory the next.


@dataclass(frozen=True)
class Layout:
    """Where a build's weights lie, and the bytes of its hot and its cold memory."""

    places: Places
    sizes: tuple[int, int]

    @cached_property
    def _starts(self) -> list[tuple[bool, int]]:
        starts = [(place.cold, place.offset) for _, place in self.places]
        return sorted([*starts, (False, self.sizes[0]), (True, self.sizes[1])])

    def room(self, place: Place) -> int:
        """The bytes from a place to the next."""
        return self._starts[bisect_right(self._starts, (place.cold, place.offset))][1] - place.offset


def copy_table(source: Layout, destination: Layout) -> CopyTable:
    """The rows of `ffncc.runtime.abi.Copy` that fill every place of `destination`.

    A matrix of the source must have the destination's numbers, or narrower ones where that has float32.
    Any other kind of place is plain bytes, which are the same on every target.
    """
    stored: dict[int, list[Place]] = defaultdict(list)
    for index, place in source.places:
        stored[index].append(place)
    rows = []
    for index, to in destination.places:
        if isinstance(to, MatrixPlace):
            matrices = (place for place in stored[index] if isinstance(place, MatrixPlace))
            rows += _matrix_copies(min(matrices, key=lambda place: place.stored != to.stored), to)
        else:
            place = next(place for place in stored[index] if type(place) is type(to))
            size = min(source.room(place), destination.room(to))
            rows.append([Conversion.NONE, 0, 1, 1, 1, size, *_run(place, _SOURCE), *_run(to, _DESTINATION)])
    return np.array(rows, np.int64)


def _run(place: Place, memory: int) -> list[int]:
    """One side of a copy of contiguous bytes."""
    return [memory + place.cold, place.offset, 0, 0, 1, 0, 0]


def _matrix_copies(source: MatrixPlace, to: MatrixPlace) -> list[list[int]]:
    """One copy for the values, and one for any scales."""
    conversion = Conversion.NONE if source.stored == to.stored else _WIDENINGS[source.stored]
    lanes, number = min(source.lanes, to.lanes), source.number
    pieces = min(source.strips * source.lanes, to.strips * to.lanes) // lanes
    words_at_once = number.words if conversion == Conversion.BFLOAT16_PAIRS else 1
    words = min(source.depth, to.depth) // number.run * number.words // words_at_once

    def side(place: MatrixPlace, memory: int, offset: int, strip_bytes: int, word_bytes: int) -> list[int]:
        stride = strip_bytes * place.members
        start = [memory + place.cold, offset + place.member * strip_bytes, place.strips * stride, stride]
        return [*start, place.lanes // lanes, lanes * word_bytes, place.lanes * word_bytes]

    values = [conversion, to.zero - source.zero, to.experts, pieces, words, lanes * number.word_bytes]
    scales = [Conversion.NONE, 0, to.experts, pieces, to.groups, lanes * 4]
    for place, memory in ((source, _SOURCE), (to, _DESTINATION)):
        values += side(place, memory, place.offset, place.strip_bytes, place.number.word_bytes)
        values[-1] *= words_at_once
        scales += side(place, memory, place.scales_offset, place.groups * place.lanes * 4, 4)
    return [values, scales] if to.groups else [values]
