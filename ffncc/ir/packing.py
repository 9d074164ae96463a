"""Weights in the order that CPU kernels read them, and back again.

A matrix is cut into strips of `lanes` outputs. A strip runs down the whole sum, so a register tile of any
shape reads a few long streams, which is what hardware prefetchers follow best. Within a strip, the
neighbouring terms that one dot instruction takes lie together in a 32-bit lane.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.ir.numbers import NUMBERS, NumberType
from ffncc.ir.precision import Array
from ffncc.ir.record import Record, described_weights
from ffncc.ir.weights import SLAB_SIZE, Facts, Weight
from ffncc.support.arrays import FLOAT32
from ffncc.support.integers import ceil_div, round_up

_LINE = 64


@dataclass(frozen=True)
class VectorPlace:
    """Where a weight lies as plain float32. A `cold` place is in the memory that only redone tokens read."""

    offset: int
    cold: bool = False

    def pack(self, weight: Weight, memory: Array) -> None:
        _view(memory, self.offset, np.dtype(np.float32), weight.shape)[...] = weight.dense()

    def unpack(self, memory: Array, name: str, facts: Facts) -> Weight:
        return Weight(name, _view(memory, self.offset, np.dtype(np.float32), facts[0]).astype(facts[1]))


@dataclass(frozen=True)
class TablePlace:
    """Where a table lies: row by row, and then any scales of its rows.

    A row of 12-bit integers is each one's high 8 bits, and then their low 4, two to a byte.
    """

    offset: int
    cold: bool = False

    @staticmethod
    def row_bytes(table: Weight) -> int:
        return ceil_div(table.shape[1] * table.number.bits, 8)

    @classmethod
    def scales_offset(cls, table: Weight) -> int:
        return round_up(table.shape[0] * cls.row_bytes(table), _LINE)

    @classmethod
    def size(cls, table: Weight) -> int:
        return cls.scales_offset(table) + (0 if table.scales is None else table.scales.nbytes)

    def _rows(self, like: Weight, memory: Array) -> Array:
        return _view(memory, self.offset, np.dtype(np.uint8), (like.shape[0], self.row_bytes(like)))

    def _scales(self, like: Weight, memory: Array) -> Array:
        return _view(memory, self.offset + self.scales_offset(like), FLOAT32, (like.shape[0], 1))

    def pack(self, weight: Weight, memory: Array) -> None:
        rows, values, width = self._rows(weight, memory), weight.values, weight.shape[1]
        if weight.number.bits == 12:
            rows[:, :width], rows[:, width:] = values >> 4, values[:, ::2] & 15
            rows[:, width : width + width // 2] |= values[:, 1::2].astype(np.uint8) << 4
        else:
            rows.view(values.dtype)[...] = values
        if weight.scales is not None:
            self._scales(weight, memory)[...] = weight.scales

    def unpack(self, memory: Array, name: str, facts: Facts) -> Weight:
        like = Weight.zeros(name, *facts)
        rows, width = self._rows(like, memory), like.shape[1]
        if like.number.bits == 12:
            low = np.stack([rows[:, width:] & 15, rows[:, width:] >> 4], axis=-1).reshape(len(rows), -1)
            values = rows[:, :width].view(np.int8).astype(np.int16) << 4 | low[:, :width]
        else:
            values = rows.view(like.values.dtype).copy()
        return Weight(
            name, values, like.format, None if like.scales is None else self._scales(like, memory).copy()
        )


@dataclass(frozen=True)
class MatrixPlace:
    """Where a packed matrix lies. The strips of `members` matrices alternate, as a gate's and an up's do."""

    offset: int
    scales_offset: int
    stored: str
    zero: int  # what is added to each integer
    lanes: int
    experts: int
    strips: int  # of each member and expert, with padding
    depth: int  # with padding
    groups: int  # scales for each row
    members: int
    member: int = 0
    cold: bool = False

    @property
    def number(self) -> NumberType:
        return NUMBERS[self.stored]

    @property
    def strip_bytes(self) -> int:
        return self.depth * self.lanes * self.number.bits // 8

    @property
    def all_strips(self) -> int:
        return self.experts * self.strips * self.members

    def _words(self, memory: Array) -> Array:
        """A view of shape (experts, strips, lanes, runs, words), with each row's bytes in order."""
        number = self.number
        shape = (self.experts, self.strips, self.members, self.depth // number.run, number.words, self.lanes)
        whole = _view(memory, self.offset, np.dtype(f"u{number.word_bytes}"), shape)
        return whole[:, :, self.member].transpose(0, 1, 4, 2, 3)

    def _scales(self, memory: Array) -> Array:
        shape = (self.experts, self.strips, self.members, self.groups, self.lanes)
        return _view(memory, self.scales_offset, np.dtype(np.float32), shape)[:, :, self.member].swapaxes(
            2, 3
        )

    def pack(self, weight: Weight, memory: Array) -> None:
        packed = self._words(memory)
        step = max(1, SLAB_SIZE // (self.depth * self.lanes))
        for expert, index in enumerate(np.ndindex(weight.shape[:-2])):
            for first in range(0, self.strips, step):
                target = packed[expert, first : first + step]
                rows = weight.values[index][first * self.lanes : (first + step) * self.lanes]
                runs = _padded(rows, len(target) * self.lanes, self.depth).reshape(-1, self.number.run)
                target[...] = self.number.pack(runs, self.zero).view(packed.dtype).reshape(target.shape)
            if weight.scales is not None:
                target = self._scales(memory)[expert]
                target[...] = _padded(weight.scales[index], self.strips * self.lanes, self.groups).reshape(
                    target.shape
                )

    def unpack(self, memory: Array, name: str, facts: Facts) -> Weight:
        shape, dtype, format = facts
        out, depth = shape[-2:]
        runs = np.array(self._words(memory), order="C").view(np.uint8)
        values = self.number.unpack(runs, self.zero).astype(dtype, copy=False)
        values = values.reshape(self.experts, -1, self.depth)[:, :out, :depth].reshape(shape)
        if not self.groups:
            return Weight(name, values, format)
        scales = self._scales(memory).reshape(self.experts, -1, self.groups)[:, :out]
        return Weight(name, values, format, scales.reshape(*shape[:-1], self.groups).copy())


Place = VectorPlace | TablePlace | MatrixPlace
Places = Sequence[tuple[int, Place]]  # each with the number of its weight, which may lie in several


def places_from(entries: Sequence[tuple[int, Mapping[str, Any]]]) -> Places:
    """The places that a saved file's header lists."""
    return [(index, (MatrixPlace if "strips" in each else VectorPlace)(**each)) for index, each in entries]


def pack_weights(weights: Sequence[Weight], places: Places, hot: Array, cold: Array) -> None:
    """Writes each weight to all of its places."""
    for index, place in places:
        place.pack(weights[index], cold if place.cold else hot)


def unpack_weights(
    record: Record, names: Sequence[str], places: Places, hot: Array, cold: Array
) -> list[Weight]:
    """Copies of the weights of the graph that `record` describes."""
    found = dict(places)
    return [
        found[index].unpack(cold if found[index].cold else hot, names[index], facts)
        for index, facts in enumerate(described_weights(record))
    ]


def _view(memory: Array, offset: int, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    return memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    if matrix.shape == (rows, columns):
        return matrix
    padded = np.zeros((rows, columns), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded
