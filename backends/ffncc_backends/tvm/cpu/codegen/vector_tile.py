"""Emits the register tile for vector units: one dot instruction for each row and strip, on any target."""

from collections.abc import Sequence

from ffncc.ir.numbers import Int8
from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc.support import integers
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.codegen.tile import (
    Tile,
    add_sums,
    branch_on_resume,
    integer_weights,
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
    v, tallest, arity = Vectors(module, target), shape.rows, len(Tile._fields)
    can_stage = form.converts_weights and tallest > 2
    for rows in range(1, tallest + 1):
        with module.function(f"rows{rows}", arity) as arguments:
            VectorTile(v, form, shape, Tile(*arguments)).multiply(rows)
    if can_stage:
        with module.function("rows0", arity) as arguments:
            VectorTile(v, form, shape, Tile(*arguments), staged=True).multiply(tallest)
    with module.function("tile", arity) as arguments:
        tile = Tile(*arguments)
        staged = T.And(tile.tiles * tile.in_turn * tallest >= _ROWS_WORTH_STAGING, tile.rows >= tallest)
        variant = select(staged, 0, tile.rows) if can_stage else tile.rows
        branch(variant, range(not can_stage, tallest + 1), lambda rows: call(f"rows{rows}", *tile))
    return module


class VectorTile:
    """Emits one variant of a tile. Each turn of its loop takes `shape.unroll` 32-bit words of each row."""

    def __init__(
        self, v: Vectors, form: MatMulForm, shape: TileShape, tile: Tile, staged: bool = False
    ) -> None:
        self.v, self.module, self.form, self.shape = v, v.module, form, shape
        self.tile, self.staged = tile, staged
        self.turns_in_a_chunk = _WORDS_IN_A_CHUNK // shape.unroll
        self.turn_bytes = form.chunk_bytes(v.lanes) // self.turns_in_a_chunk  # of one strip

    def multiply(self, rows: int, turns: Expr = None) -> None:
        """Sums the tile's chunks or, for a sum that is not whole chunks, so many `turns`."""
        tile, form, shape = self.tile, self.form, self.shape
        if self.staged:
            with when(tile.index < 1):
                self._stage_weights()
        self.strips = [let(tile.weights + tile.strip_bytes * strip) for strip in range(shape.vectors)]
        row_bytes = form.line_bytes if shape.packed else tile.row_bytes
        self.rows = [let(tile.inputs + row * row_bytes) for row in range(rows)]
        self.turns = let(tile.chunks * self.turns_in_a_chunk) if turns is None else turns
        # Between them the tiles prefetch all of the next panel, spread evenly over their turns.
        self.pace = ceil_div(self.turn_bytes, tile.tiles) if shape.prefetch else 0
        self.ahead = Variable(tile.ahead - tile.weights + tile.index * self.turns * self.pace)
        (self._sum_in_16_bits if form.short_sums else self._sum_in_32_bits)()

    def _sum_in_32_bits(self) -> None:
        v, form = self.v, self.form
        group = form.group // form.chunk * self.turns_in_a_chunk or self.turns
        zero = v.integer(0) if form.integer else v.constant(0)
        with steps(0, self.turns, group) as begin:
            sums = [[Variable(zero) for _ in self.strips] for _ in self.rows]
            with steps(begin, minimum(begin + group, self.turns), 1) as turn:
                line, first = self._line_and_word(turn)
                for word in range(self.shape.unroll):
                    self._multiply_word(turn, let(line + first * 4), word, sums)
                self.ahead.add(self.pace)
            for keep in branch_on_resume(self.tile.resume + begin):
                add_sums(v, self.tile, [[total.get() for total in row] for row in sums], keep)

    def _sum_in_16_bits(self) -> None:
        """Sums each span in 16-bit registers, and adds those to 32-bit totals in the spare memory."""
        v, module, tile, vectors = self.v, self.module, self.tile, self.shape.vectors
        totals = [[(row * vectors + i) * v.bytes for i in range(vectors)] for row in range(len(self.rows))]
        for at in (at for row in totals for at in row):
            module.store(v.integer(0), tile.spare, at)
        with steps(0, self.turns, 1) as turn:
            line, first = self._line_and_word(turn)
            for span in range(0, self.shape.unroll, _WORDS_IN_A_SPAN):
                entry = let(line + (LINE + span // 2) + (first >> 1))
                begins = [v.splat(module.load("int32", row, entry)) for row in self.rows]
                sums = [[Variable(begin) for _ in self.strips] for begin in begins]
                for word in range(span, span + _WORDS_IN_A_SPAN):
                    self._multiply_word(turn, let(line + first * 4), word, sums)
                self._widen(sums, totals)
            self.ahead.add(self.pace)
        for keep in branch_on_resume(tile.resume):
            for row, places in enumerate(totals):
                part = tile._replace(sums=tile.sum_at(row, 0))
                add_sums(v, part, [[module.load(v.ints, tile.spare, at) for at in places]], keep)

    def _line_and_word(self, turn: Expr) -> tuple[Expr, Expr]:
        """Returns the offset of the line of inputs that a turn reads, and its first word in that line."""
        stride = self.tile.line_stride if self.shape.packed else self.form.line_bytes
        line = let((turn >> self.turns_in_a_chunk.bit_length() - 1) * stride)
        return line, let((turn & (self.turns_in_a_chunk - 1)) * self.shape.unroll)

    def _multiply_word(self, turn: Expr, line: Expr, word: int, sums: list[list[Variable]]) -> None:
        v, kind = self.v, "float32" if self.form.instruction == forms.FMA else "int32"
        self._prefetch(turn, word)
        columns = [
            self.module.load(f"{kind}x{v.lanes}", self.tile.staging, self._staged_at(turn, word, place))
            if self.staged
            else self._weights(strip, turn, word)
            for place, strip in enumerate(self.strips)
        ]
        for row, totals in zip(self.rows, sums, strict=True):
            self._dot(totals, v.splat(self.module.load(kind, row, line + 4 * word)), columns)

    def _prefetch(self, turn: Expr, word: int) -> None:
        """Emits this word's share of a turn's prefetches: of the next panel, and of the present one."""
        shape = self.shape
        near = integers.ceil_div(self.turn_bytes, LINE) * bool(shape.distance and not self.staged)
        wanted = [(strip, line, True) for line in range(shape.prefetch) for strip in self.strips]
        wanted += [(strip, line, False) for line in range(near) for strip in self.strips]
        for strip, line, is_next in wanted[word :: shape.unroll]:
            if is_next:
                prefetch(strip, self.ahead.get() + line * LINE)
            else:
                prefetch(strip, turn * self.turn_bytes + (shape.distance + line * LINE), shape.hint)

    def _weights(self, strip: Expr, turn: Expr, word: int) -> Expr:
        if self.form.instruction == forms.FMA:
            return widened_weights(self.v, self.form.stored, strip, turn * self.turn_bytes, word)
        return integer_weights(self.v, self.form, strip, turn * self.turn_bytes, word)

    def _staged_at(self, turn: Expr, word: int, strip: int) -> Expr:
        return ((turn * self.shape.unroll + word) * self.shape.vectors + strip) * self.v.bytes

    def _stage_weights(self) -> None:
        tile = self.tile
        with loop(tile.chunks * self.turns_in_a_chunk) as turn:
            for word in range(self.shape.unroll):
                for strip in range(self.shape.vectors):
                    weights = self._weights(tile.weights + tile.strip_bytes * strip, turn, word)
                    self.module.store(weights, tile.staging, self._staged_at(turn, word, strip))

    def _widen(self, sums: list[list[Variable]], places: list[list[int]]) -> None:
        """Adds each pair of 16-bit sums to its 32-bit total."""
        v, module, spare = self.v, self.module, self.tile.spare
        ones = v.pinned(v.integer(0x10001))
        for row, row_places in zip(sums, places, strict=True):
            for total, at in zip(row, row_places, strict=True):
                module.store(self._pairs(total.get(), ones) + module.load(v.ints, spare, at), spare, at)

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
            case forms.VNNI_INT8 | forms.VNNI_INT16 | forms.VNNI_UNSIGNED_INPUTS:
                if self.form.instruction == forms.VNNI_UNSIGNED_INPUTS:
                    x, w = w, x
                name = f"x86.avx512.{'vpdpbusd' if bits == 8 else 'vpdpwssd'}.{32 * v.lanes}"
                return intrinsic(v.ints, name, total, self._as(bits, w), self._as(bits, x))
        for shift in range(0, 32, bits):
            a, b = (let(lanes << v.integer(shift) >> v.integer(32 - bits)) for lanes in (x, w))
            total = total + a * b
        return total
