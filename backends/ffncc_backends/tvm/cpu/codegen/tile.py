"""What the two kinds of register tile share: their arguments, reading weights, and adding up groups."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ffncc_backends.tvm.cpu.arithmetic import BYTES, Arithmetic
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, instruction, let, pointer, when
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors

# A core gets half as much again from memory through four streams as through one.
STREAMS = 4


class Tile(NamedTuple):
    """sums[row][strip][lane] (+)= inputs × weights, over `chunks` chunks of the sum."""

    inputs: Expr
    line_stride: Expr  # from one line of a row's inputs to its next
    input_scales: Expr
    row_scale_bytes: Expr
    weights: Expr
    strip_bytes: Expr
    weight_scales: Expr
    strip_scale_bytes: Expr
    sums: Expr
    chunks: Expr
    resume: Expr  # whether `sums` holds the earlier part of the sum
    ahead: Expr  # weights to prefetch meanwhile, in strips like these
    stream_bytes: Expr  # of those weights; with fewer strips than streams, a strip is several streams
    pace: Expr  # bytes by which a stream moves on after each prefetch
    staging: Expr  # converted weights
    spare: Expr


def prefetch(base: Expr, offset: Expr, into: Literal["L1 once", "L1", "L2"] = "L2") -> None:
    locality = {"L1 once": 0, "L1": 3, "L2": 2}[into]
    instruction("prefetch", pointer(base, offset), T.int32(0), T.int32(locality), T.int32(1))


class Prefetcher:
    """Prefetches the next weights, a line from each stream in turn."""

    def __init__(self, tile: Tile, strips: int) -> None:
        self._starts = [
            let(tile.ahead + tile.strip_bytes * (stream % strips) + tile.stream_bytes * (stream // strips))
            for stream in range(STREAMS)
        ]
        self._pace, self._offset, self._next = tile.pace, Variable(0), 0

    def fetch(self) -> None:
        """A loop's body must call this a multiple of `STREAMS` times."""
        prefetch(self._starts[self._next], self._offset.get())
        self._next = (self._next + 1) % STREAMS
        if self._next == 0:
            self._offset.add(self._pace)


def widened_weights(v: Vectors, stored: str, strip: Expr, offset: Expr, term: int) -> Expr:
    """One term's weights as float32. `term` counts from the lane-aligned byte `offset` in the strip."""
    if stored in ("float32", "float16"):
        at = offset + term * v.lanes * BYTES[stored]
        return let(T.Cast(v.floats, v.module.load(f"{stored}x{v.lanes}", strip, at)))
    word, place = divmod(term, 4 // BYTES[stored])
    lanes = v.module.load(v.ints, strip, offset + word * v.bytes)
    if stored == "bfloat16":  # It is the top half of a float32.
        return v.from_bits(lanes & v.integer(-(1 << 16)) if place else lanes << v.integer(16))
    top = lanes if place == 3 else lanes << v.integer(24 - 8 * place)
    return let(T.Cast(v.floats, top >> v.integer(24)))


class GroupAdder:
    """Scales one group's sums, and adds them to those of the groups before it."""

    def __init__(self, v: Vectors, arithmetic: Arithmetic, tile: Tile, group: Expr, strips: int) -> None:
        self.v, self.arithmetic, self.tile, self.group = v, arithmetic, tile, group
        self.weight_scales = [
            v.module.load(v.floats, tile.weight_scales + tile.strip_scale_bytes * strip, group * v.bytes)
            for strip in range(strips * arithmetic.scaled_weights)
        ]

    def cases(self) -> Iterator[bool]:
        """Branches on whether there are earlier sums to keep."""
        earlier = let(self.tile.resume + self.group > 0)
        for keep in (True, False):
            with when(earlier if keep else T.Not(earlier)):
                yield keep

    def add(self, row: Expr, totals: list[Expr], keep: bool) -> None:
        v, tile = self.v, self.tile
        scales = self.weight_scales
        if self.arithmetic.integer:
            scale = v.module.load("float32", tile.input_scales, tile.row_scale_bytes * row + self.group * 8)
            scales = [weight_scale * v.splat(scale) for weight_scale in scales]
        for strip, total in enumerate(totals):
            at = (row * len(totals) + strip) * v.bytes
            earlier = v.module.load(v.floats, tile.sums, at) if keep else v.constant(0)
            if scales:
                total = v.fma(T.Cast(v.floats, total), scales[strip], earlier)
            elif keep:
                total = total + earlier
            v.module.store(total, tile.sums, at)
