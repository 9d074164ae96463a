"""The kinds of number that a matmul's operands can be: what each means, how it is packed, what it costs."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ffncc.support.arrays import Array
from ffncc.support.integers import round_up

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class NumberType:
    """A type of number, and how a row of weights of that type is packed.

    A dot instruction takes `terms` neighbouring terms of a sum in each 32-bit lane. Packed, a row's lanes
    come in runs of `words` lanes, which hold `run` terms.
    """

    name: str
    bits: int  # that one weight takes in memory
    dtype: np.dtype[np.generic]  # in which a graph holds it
    terms: int

    @property
    def run(self) -> int:
        return math.lcm(self.terms, 32 // math.gcd(self.bits, 32)) if self.bits % 8 else self.terms

    @property
    def word_bytes(self) -> int:
        """The bytes of one row in one vector. Only float16, which is widened on load, has under 4."""
        return min(4, self.run * self.bits // 8)

    @property
    def words(self) -> int:
        return self.run * self.bits // 8 // self.word_bytes

    def pack(self, runs: Array, offset: int) -> Array:
        """Converts (..., run) numbers to their bytes. `offset` is added to each integer."""
        return np.ascontiguousarray(runs, self.dtype).view(np.uint8)

    def unpack(self, packed: Array, offset: int) -> Array:
        return packed.view(self.dtype)


@dataclass(frozen=True)
class Float(NumberType):
    """A floating-point type. It is exactly a sum of `pieces` bfloat16; rounding errs by about `noise`."""

    pieces: int
    noise: float

    def round(self, values: Array) -> Array:
        return values.astype(self.dtype)


@dataclass(frozen=True)
class Bfloat16Pair(Float):
    """The sum of two bfloat16. A run has the first pieces of two terms, and then their second pieces."""

    def round(self, values: Array) -> Array:
        high = values.astype(BFLOAT16).astype(np.float32)
        return np.asarray(high + (values - high).astype(BFLOAT16).astype(np.float32))

    def pack(self, runs: Array, offset: int) -> Array:
        high = runs.astype(BFLOAT16)
        return np.concatenate([high, (runs - high.astype(np.float32)).astype(BFLOAT16)], -1).view(np.uint8)

    def unpack(self, packed: Array, offset: int) -> Array:
        high, low = np.split(packed.view(BFLOAT16).astype(np.float32), 2, axis=-1)
        return np.asarray(high + low)


# Squares of smaller numbers vanish in float32, so no row's step is finer.
LEAST_STEP = 2.0**-60


@dataclass(frozen=True)
class Integer(NumberType):
    """An integer type, with one scale (its step) for each row. Weights lie from `-offset` to `largest`."""

    largest: int
    offset: int

    def input_steps(self, rows: Array) -> Array:
        """The finest step for each token with which no sum against such weights can overflow."""
        raise NotImplementedError(f"{self.name} is only for weights")

    def weight_steps(self, rows: Array) -> Array:
        raise NotImplementedError

    def pack(self, runs: Array, offset: int) -> Array:
        return super().pack(runs + self.dtype.type(offset - 256 * (offset > 127)) if offset else runs, 0)

    def unpack(self, packed: Array, offset: int) -> Array:
        values = super().unpack(packed, 0)
        return values - self.dtype.type(offset - 256 * (offset > 127)) if offset else values


def _largest(values: Array) -> Array:
    return np.asarray(values.max(axis=-1, keepdims=True))


def _norm(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.square(rows).sum(axis=-1, keepdims=True)))


@dataclass(frozen=True)
class Int16(Integer):
    """16-bit integers. A token's norm is under 2^15 and a row's under 2^16, so any sum fits 32 bits."""

    @staticmethod
    def input_norm(width: int) -> float:
        return 2**15 - 2 - math.sqrt(width) / 2 - width / 256  # Rounding, and float32's sum, add the rest.

    def input_steps(self, rows: Array) -> Array:
        return _norm(rows) / np.float32(self.input_norm(rows.shape[-1]))

    def weight_steps(self, rows: Array) -> Array:
        return np.asarray(np.maximum(self.input_steps(rows) / 2, _largest(np.abs(rows)) / self.largest))


@dataclass(frozen=True)
class Int8(Integer):
    """8-bit integers, in a range that lets AVX2's only 8-bit product keep its sums in 16 bits for a while.

    Of each `SPAN` terms, a 16-bit lane sums the even pairs or the odd ones. That cannot overflow if both
    operands' 16 terms have a norm of at most 181. Nor can one pair saturate, against weights that are
    offset to 0 … 192, if its inputs have a norm of at most 120. Every target takes the same integers.
    """

    SPAN = 32
    LANE_NORM = 178.9  # Rounding adds up to 2.
    PAIR_NORM = 119.2  # and to this, up to 0.71

    def _squares(self, rows: Array) -> tuple[Array, Array]:
        """Returns each row's largest sum of squares over a pair, and over a lane."""
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, round_up(rows.shape[-1], self.SPAN) - rows.shape[-1])]
        squares = np.square(np.pad(rows, padding) if padding[-1][1] else rows)
        pairs = squares[..., ::2] + squares[..., 1::2]
        spans = pairs.reshape(*rows.shape[:-1], -1, self.SPAN // 4, 2)
        lanes = spans.swapaxes(-1, -2) @ np.ones(8, np.float32)
        return _largest(pairs), _largest(lanes.reshape(*rows.shape[:-1], -1))

    def input_steps(self, rows: Array) -> Array:
        pairs, lanes = self._squares(rows)
        return np.asarray(np.sqrt(np.maximum(pairs / self.PAIR_NORM**2, lanes / self.LANE_NORM**2)))

    def weight_steps(self, rows: Array) -> Array:
        by_lanes = np.sqrt(self._squares(rows)[1]) / self.LANE_NORM
        return np.asarray(np.maximum(by_lanes, _largest(np.abs(rows)) / self.largest))


@dataclass(frozen=True)
class Int8Unsigned(Integer):
    """8-bit integers for runtimes that add 128 to each input, and on AVX2 add product pairs in 16 bits.

    No pair saturates, since two neighbouring weights of one sign add up to at most 128 after rounding.
    That keeps half a bit more than weights of 7 bits do. The inputs have all 8, and a cheap step.
    """

    def input_steps(self, rows: Array) -> Array:
        return np.asarray(_largest(np.abs(rows)) / self.largest)

    def weight_steps(self, rows: Array) -> Array:
        pairs = np.add.reduceat(rows, np.arange(0, rows.shape[-1], 2), axis=-1)
        return np.asarray(np.maximum(self.input_steps(rows), self.input_steps(pairs)))


@dataclass(frozen=True)
class PackedInteger(Integer):
    """Weights whose bits do not fill the 8 or 16 that an instruction takes, so the rest hold more weights.

    A run is units of `unit` bits, of offset weights. Each unit's low `bits` are a term in order, and the bits
    above them are parts of the terms of one more lane, lowest part first.
    """

    @property
    def unit(self) -> int:
        return 32 // self.terms

    def weight_steps(self, rows: Array) -> Array:
        """Under 8 bits, the step is finer if clipping the rare large weight loses less."""
        unclipped = _largest(np.abs(rows)) / self.largest
        if self.bits > 8:
            return np.asarray(np.maximum(unclipped, _norm(rows) / (2 * Int16.input_norm(rows.shape[-1]))))
        candidates = [unclipped * np.float32(share) for share in (1, 0.88, 0.77, 0.67, 0.58)]

        def loss(step: Array) -> Array:
            levels = rows / np.maximum(step, LEAST_STEP)
            return _norm(levels - np.rint(levels).clip(-self.offset, self.largest)) * step

        return np.asarray(np.choose(np.argmin(list(map(loss, candidates)), axis=0), candidates))

    def pack(self, runs: Array, offset: int) -> Array:
        shifts = self._shifts()
        words = (runs + offset).astype(shifts.dtype).reshape(*runs.shape[:-1], self.words + 1, self.terms)
        parts = words[..., -1:, :] >> shifts << self.bits
        return np.asarray(words[..., :-1, :] | parts).reshape(*runs.shape[:-1], -1).view(np.uint8)

    def unpack(self, packed: Array, offset: int) -> Array:
        shifts = self._shifts()
        words = packed.view(shifts.dtype).reshape(*packed.shape[:-1], self.words, self.terms)
        last = np.bitwise_or.reduce(words >> self.bits << shifts, axis=-2, keepdims=True)
        whole = np.concatenate([words & (1 << self.bits) - 1, last], axis=-2)
        return whole.reshape(*packed.shape[:-1], -1).astype(self.dtype) - offset

    def _shifts(self) -> Array:
        """Where each word's part lies in a term of the last lane."""
        return np.arange(self.words, dtype=f"u{self.unit // 8}")[:, None] * (self.unit - self.bits)


NUMBERS: dict[str, NumberType] = {
    number.name: number
    for number in (
        Float("float32", 32, np.dtype(np.float32), 1, pieces=3, noise=0),
        Float("float16", 16, np.dtype(np.float16), 1, pieces=2, noise=2.5e-4),
        Float("bfloat16", 16, BFLOAT16, 2, pieces=1, noise=2e-3),
        Bfloat16Pair("bfloat16x2", 32, np.dtype(np.float32), 2, pieces=2, noise=8e-6),
        Int16("int16", 16, np.dtype(np.int16), 2, largest=32767, offset=32767),
        Int8("int8", 8, np.dtype(np.int8), 4, largest=96, offset=96),
        Int8Unsigned("int8u", 8, np.dtype(np.int8), 4, largest=127, offset=127),
        PackedInteger("int12", 12, np.dtype(np.int16), 2, largest=2047, offset=2048),
        PackedInteger("int6", 6, np.dtype(np.int8), 4, largest=31, offset=32),
        PackedInteger("int4", 4, np.dtype(np.int8), 4, largest=7, offset=8),
    )
}
