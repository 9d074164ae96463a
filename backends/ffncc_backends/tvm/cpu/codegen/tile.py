"""Emits what all kinds of register tile share: their arguments, reading weights, and adding up sums."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ffncc.ir.numbers import NumberType, PackedInteger
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, instruction, let, pointer, when
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm

READ_ONCE, INTO_L2, INTO_L1 = 0, 2, 3  # LLVM's degrees of locality


class Tile(NamedTuple):
    """The arguments of a tile: sums[row][strip][lane] (+)= inputs × weights, over `chunks` chunks."""

    inputs: Expr
    line_stride: Expr  # from one line of a row's inputs to its next
    row_bytes: Expr  # from one row's inputs to the next's, unless they are packed
    weights: Expr
    strip_bytes: Expr
    sums: Expr
    sums_row_bytes: Expr
    sums_strip_bytes: Expr
    chunks: Expr
    resume: Expr  # whether `sums` holds the earlier part of the sum
    ahead: Expr  # weights to prefetch meanwhile, in strips like these. Each of the tiles takes its share.
    rows: Expr
    index: Expr  # This is tile `index` of `tiles` that use these weights,
    tiles: Expr
    in_turn: Expr  # one straight after another if this is 1, so that the first can convert them for all.
    staging: Expr  # converted weights
    spare: Expr

    def sum_at(self, row: Expr, strip: int) -> Expr:
        return self.sums + row * self.sums_row_bytes + strip * self.sums_strip_bytes


def prefetch(base: Expr, offset: Expr, locality: int = INTO_L2) -> None:
    instruction("prefetch", pointer(base, offset), T.int32(0), T.int32(locality), T.int32(1))


def widened_weights(v: Vectors, stored: NumberType, strip: Expr, offset: Expr, term: int) -> Expr:
    """Loads one term's weights as float32. `term` counts from the run at byte `offset` in the strip."""
    if stored.run == 1:
        at = offset + term * v.lanes * stored.word_bytes
        return let(T.Cast(v.floats, v.module.load(f"{stored.name}x{v.lanes}", strip, at)))
    lanes = v.module.load(v.ints, strip, offset + term // 2 * v.bytes)
    # A bfloat16 is the top half of a float32.
    return v.from_bits(lanes & v.integer(-(1 << 16)) if term % 2 else lanes << v.integer(16))


def integer_weights(v: Vectors, form: MatMulForm, strip: Expr, offset: Expr, word: int) -> Expr:
    """Loads a word of the instruction's terms for each lane. `word` counts from the run at byte `offset`."""
    if form.stored.terms == form.operand.terms:
        return _unpacked(v, form.stored, strip, offset, word)
    four = T.reinterpret(f"int8x{v.bytes}", _unpacked(v, form.stored, strip, offset, word // 2))
    firsts = range(word % 2 * 2, v.bytes, 4)
    order = [place for first in firsts for place in (first, v.bytes, first + 1, v.bytes)]
    return let(T.reinterpret(v.ints, T.Shuffle([let(four), T.Broadcast(T.int8(0), v.bytes)], order)))


def _unpacked(v: Vectors, stored: NumberType, strip: Expr, offset: Expr, word: int) -> Expr:
    if not isinstance(stored, PackedInteger):
        return v.module.load(v.ints, strip, offset + word * v.bytes)
    every_unit = 0x01010101 if stored.unit == 8 else 0x00010001

    def bits(place: int, shift: int, mask: int) -> Expr:
        loaded = v.module.load(v.ints, strip, offset + (run * stored.words + place) * v.bytes)
        return (v.shift_right(loaded, shift) if shift else loaded) & v.integer(mask * every_unit)

    run, place = divmod(word, stored.words + 1)
    if place < stored.words:
        return let(bits(place, 0, (1 << stored.bits) - 1))
    size = stored.unit - stored.bits
    parts = [
        bits(part, stored.bits - part * size, (1 << size) - 1 << part * size) for part in range(stored.words)
    ]
    return let(sum(parts[1:], parts[0]))


def branch_on_resume(earlier: Expr) -> Iterator[bool]:
    """Branches on whether there are earlier sums to keep."""
    earlier = let(earlier > 0)
    for keep in (True, False):
        with when(earlier if keep else T.Not(earlier)):
            yield keep


def add_sums(v: Vectors, tile: Tile, totals: Sequence[Sequence[Expr]], keep: bool) -> None:
    for row, strips in enumerate(totals):
        for strip, total in enumerate(strips):
            at = tile.sum_at(row, strip)
            v.module.store(total + v.module.load(str(total.ty.dtype), at) if keep else total, at)
