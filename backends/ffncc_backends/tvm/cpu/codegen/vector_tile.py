"""The register tile for vector units: one dot instruction for each row and strip, on every target."""

from collections.abc import Sequence

from ffncc.ir.numbers import Int8
from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc.support import integers
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.codegen.tile import (
    Tile,
    add_sums,
    integer_weights,
    keeping,
    prefetch,
    widened_weights,
)
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    branch,
    call,
    ceil_div,
    intrinsic,
    let,
    loop,
    minimum,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm, TileShape

_WORDS_IN_A_CHUNK = LINE // 4
_WORDS_IN_A_SPAN = Int8.SPAN // 4

# With this many rows to share them, weights that need converting are converted once, into the staging area.
_ROWS_WORTH_STAGING = 24


def emit_vector_tile(target: Target, form: MatMulForm, shape: TileShape) -> Module:
    module = Module()
    _VectorTile(Vectors(module, target), form, shape).define()
    return module


class _VectorTile:
    def __init__(self, v: Vectors, form: MatMulForm, shape: TileShape) -> None:
        self.v, self.module, self.form, self.shape = v, v.module, form, shape
        self.turns_in_a_chunk = _WORDS_IN_A_CHUNK // shape.unroll
        self.turn_bytes = form.chunk_bytes(v.lanes) // self.turns_in_a_chunk  # of one strip

    def define(self) -> None:
        module, tallest = self.module, self.shape.rows
        stages = self.form.converts_weights and tallest > 2
        for rows in range(1, tallest + 1):
            with module.function(f"rows{rows}", len(Tile._fields)) as arguments:
                self._multiply(Tile(*arguments), rows, staged=False)
        if stages:
            with module.function("rows0", len(Tile._fields)) as arguments:
                with when((tile := Tile(*arguments)).index < 1):
                    self._stage(tile)
                self._multiply(tile, tallest, staged=True)
        with module.function("tile", len(Tile._fields)) as arguments:
            tile = Tile(*arguments)
            staged = T.And(tile.tiles * tile.in_turn * tallest >= _ROWS_WORTH_STAGING, tile.rows >= tallest)
            variant = select(staged, 0, tile.rows) if stages else tile.rows
            branch(variant, range(not stages, tallest + 1), lambda rows: call(f"rows{rows}", *tile))

    def _weights(self, strip: Expr, turn: Expr, word: int) -> Expr:
        read = widened_weights if self.form.instruction == forms.FMA else integer_weights
        return read(self.v, self.form.stored, strip, turn * self.turn_bytes, word)

    def _staged_at(self, turn: Expr, word: int, strip: int) -> Expr:
        return ((turn * self.shape.unroll + word) * self.shape.vectors + strip) * self.v.bytes

    def _stage(self, tile: Tile) -> None:
        with loop(tile.chunks * self.turns_in_a_chunk) as turn:
            for word in range(self.shape.unroll):
                for strip in range(self.shape.vectors):
                    weights = self._weights(tile.weights + tile.strip_bytes * strip, turn, word)
                    self.module.store(weights, tile.staging, self._staged_at(turn, word, strip))

    def _multiply(self, tile: Tile, rows: int, staged: bool) -> None:
        v, module, form, shape = self.v, self.module, self.form, self.shape
        strips = [let(tile.weights + tile.strip_bytes * strip) for strip in range(shape.vectors)]
        starts = [
            let(tile.inputs + row * (form.line_bytes if shape.packed else tile.row_bytes))
            for row in range(rows)
        ]
        line_stride = tile.line_stride if shape.packed else form.line_bytes
        kind = "float32" if form.instruction == forms.FMA else "int32"
        turns = let(tile.chunks * self.turns_in_a_chunk)
        # Between them the tiles fetch all of the next panel, as slowly as they can.
        pace = ceil_div(self.turn_bytes, tile.tiles) if shape.prefetch else 0
        ahead = Variable(tile.ahead - tile.weights + tile.index * turns * pace)

        def fetch(turn: Expr, word: int) -> None:
            """This word's share of a turn's prefetches."""
            near = integers.ceil_div(self.turn_bytes, LINE) * bool(shape.distance and not staged)
            wanted = [(strip, line, True) for line in range(shape.prefetch) for strip in strips]
            wanted += [(strip, line, False) for line in range(near) for strip in strips]
            for strip, line, is_next in wanted[word :: shape.unroll]:
                if is_next:
                    prefetch(strip, ahead.get() + line * LINE)
                else:
                    prefetch(strip, turn * self.turn_bytes + (shape.distance + line * LINE), shape.hint)

        def step(turn: Expr, line: Expr, word: int, sums: list[list[Variable]]) -> None:
            fetch(turn, word)
            columns = [
                module.load(f"{kind}x{v.lanes}", tile.staging, self._staged_at(turn, word, place))
                if staged
                else self._weights(strip, turn, word)
                for place, strip in enumerate(strips)
            ]
            for start, totals in zip(starts, sums, strict=True):
                self._dot(totals, v.splat(module.load(kind, start, line + 4 * word)), columns)

        def place_in_line(turn: Expr) -> tuple[Expr, Expr]:
            shift = self.turns_in_a_chunk.bit_length() - 1
            return let((turn >> shift) * line_stride), let(
                (turn & (self.turns_in_a_chunk - 1)) * shape.unroll
            )

        if form.short_sums:
            totals = [
                [(row * shape.vectors + strip) * v.bytes for strip in range(shape.vectors)]
                for row in range(rows)
            ]
            for at in (at for row in totals for at in row):
                module.store(v.integer(0), tile.spare, at)
            with steps(0, turns, 1) as turn:
                line, first = place_in_line(turn)
                for span in range(0, shape.unroll, _WORDS_IN_A_SPAN):
                    entry = let(line + (LINE + span // 2) + (first >> 1))
                    begins = [v.splat(module.load("int32", start, entry)) for start in starts]
                    sums = [[Variable(begin) for _ in strips] for begin in begins]
                    for word in range(span, span + _WORDS_IN_A_SPAN):
                        step(turn, let(line + first * 4), word, sums)
                    self._widen(tile, sums, totals)
                ahead.add(pace)
            for keep in keeping(tile.resume):
                for row, places in enumerate(totals):
                    part = tile._replace(sums=tile.sum_at(row, 0))
                    add_sums(v, part, [[module.load(v.ints, tile.spare, at) for at in places]], keep)
            return
        group = form.group // form.chunk * self.turns_in_a_chunk or turns
        with steps(0, turns, group) as begin:
            sums = [
                [Variable(v.integer(0) if form.integer else v.constant(0)) for _ in strips] for _ in starts
            ]
            with steps(begin, minimum(begin + group, turns), 1) as turn:
                line, first = place_in_line(turn)
                for word in range(shape.unroll):
                    step(turn, let(line + first * 4), word, sums)
                ahead.add(pace)
            for keep in keeping(tile.resume + begin):
                add_sums(v, tile, [[total.get() for total in row] for row in sums], keep)

    def _widen(self, tile: Tile, sums: list[list[Variable]], places: list[list[int]]) -> None:
        """Adds each pair of 16-bit sums to its 32-bit total."""
        v, module = self.v, self.module
        ones = v.pinned(v.integer(0x10001))
        for row, row_places in zip(sums, places, strict=True):
            for total, at in zip(row, row_places, strict=True):
                module.store(
                    self._pairs(total.get(), ones) + module.load(v.ints, tile.spare, at), tile.spare, at
                )

    def _as(self, bits: int, value: Expr) -> Expr:
        return T.reinterpret(f"int{bits}x{self.v.lanes * 32 // bits}", value)

    def _pairs(self, a: Expr, b: Expr) -> Expr:
        name = "x86.avx512.pmaddw.d.512" if self.v.lanes == 16 else "x86.avx2.pmadd.wd"
        return intrinsic(self.v.ints, name, self._as(16, a), self._as(16, b))

    def _dot(self, totals: Sequence[Variable], x: Expr, columns: Sequence[Expr]) -> None:
        """Adds to each total the products within each 32-bit lane."""
        v, instruction = self.v, self.form.instruction
        if instruction in (forms.SHORT_SUMS, forms.INT16_PAIRS):
            # Two products and then their sums: Zen spreads that order best over its ports.
            for first in range(0, len(columns), 2):
                products = [v.pinned(self._product(x, w)) for w in columns[first : first + 2]]
                for total, product in zip(totals[first:], products, strict=False):
                    bits = 16 if self.form.short_sums else 32
                    total.set(v.pinned(self._as(32, self._as(bits, total.get()) + self._as(bits, product))))
            return
        for total, w in zip(totals, columns, strict=True):
            total.set(v.pinned(self._fused(total.get(), x, w)))

    def _product(self, x: Expr, w: Expr) -> Expr:
        if not self.form.short_sums:
            return self._pairs(x, w)
        name = "x86.avx512.pmaddubs.w.512" if self.v.lanes == 16 else "x86.avx2.pmadd.ub.sw"
        return intrinsic(f"int16x{2 * self.v.lanes}", name, self._as(8, w), self._as(8, x))

    def _fused(self, total: Expr, x: Expr, w: Expr) -> Expr:
        v, bits = self.v, self.form.operand.bits
        match self.form.instruction:
            case forms.FMA:
                return v.fma(x, w, total)
            case forms.BFLOAT16_DOT:
                return v.bfloat16_dot(total, x, w)
            case forms.ARM_DOT:
                return intrinsic(v.ints, "aarch64.neon.sdot", total, self._as(8, w), self._as(8, x))
            case forms.VNNI_INT8 | forms.VNNI_INT16:
                name = f"x86.avx512.{'vpdpbusd' if bits == 8 else 'vpdpwssd'}.{32 * v.lanes}"
                return intrinsic(v.ints, name, total, self._as(bits, w), self._as(bits, x))
        for shift in range(0, 32, bits):
            a, b = (let(lanes << v.integer(shift) >> v.integer(32 - bits)) for lanes in (x, w))
            total = total + a * b
        return total
