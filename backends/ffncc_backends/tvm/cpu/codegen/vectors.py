"""Emits arithmetic on one vector register of float32, for any target."""

from collections.abc import Callable, Sequence

import numpy as np

from ffncc.ir.activations import EXP2_TERMS, polynomial
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.tir import Expr, Module, T, Variable, dtype_of, intrinsic, let, when

# Adding this leaves a number's nearest integer in the low bits.
ROUNDER = 1.5 * 2**23


class Vectors:
    """Implements the `Ops` of activation formulas, and what the stages need beside them."""

    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target, self.lanes = module, target, target.lanes
        self.floats, self.ints = f"float32x{target.lanes}", f"int32x{target.lanes}"
        self.doubles = f"float64x{target.lanes}"
        self.bytes = 4 * target.lanes

    def splat(self, scalar: Expr) -> Expr:
        return T.Broadcast(scalar, self.lanes)

    def joined(self, scalars: list[Expr]) -> Expr:
        return T.Shuffle(scalars, list(range(self.lanes)))

    def constant(self, value: float) -> Expr:
        with np.errstate(over="ignore"):  # TVM refuses a literal that should round to an infinity.
            return self.splat(T.float32(float(np.float32(value))))

    def integer(self, value: int) -> Expr:
        return self.splat(T.int32(value))

    def bits(self, x: Expr) -> Expr:
        return T.reinterpret(self.ints, x)

    def from_bits(self, bits: Expr) -> Expr:
        return let(T.reinterpret(self.floats, bits))

    def shift_right(self, bits: Expr, count: int) -> Expr:
        """Shifts right, filling with zeros."""
        unsigned = T.reinterpret(f"u{self.ints}", bits) >> self.splat(T.uint32(count))
        return T.reinterpret(self.ints, unsigned)

    def share(self, x: Expr) -> Expr:
        return let(x)

    def pinned(self, x: Expr) -> Expr:
        """Forces `x` to be computed here. LLVM would put off a tile's arithmetic until its loads spill."""
        register = "v" if self.target.machine == "x86_64" else "w"
        return self.module.assembly(dtype_of(x), "", f"={register},0", x)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return intrinsic(dtype_of(a), "fmuladd", a, b, c)

    def abs(self, x: Expr) -> Expr:
        return intrinsic(self.floats, "fabs", x)

    # TVM's max(a, b) is a > b ? a : b, so a NaN in b comes through.
    def at_least(self, x: Expr, floor: float) -> Expr:
        return let(T.Max(self.constant(floor), x))

    def at_most(self, x: Expr, ceiling: float) -> Expr:
        return let(T.Min(self.constant(ceiling), x))

    def maximum(self, a: Expr, b: Expr) -> Expr:
        """Returns the larger value, or NaN if either is NaN."""
        a = let(a)
        return let(T.Select(T.EQ(a, a), T.Max(a, b), a))

    def if_negative(self, x: Expr, then: Expr, otherwise: Expr) -> Expr:
        return let(T.Select(T.LT(x, self.constant(0)), then, otherwise))

    def exp2(self, x: Expr, terms: Sequence[float] = EXP2_TERMS, least: int = -127) -> Expr:
        """2^x for x <= 0, by a polynomial with `terms`. It is 0 from `least` down."""
        x = self.at_least(x, least)  # There the exponent field, and so the result, is 0.
        shifted = let(x + self.constant(ROUNDER - least))
        fraction = let(x - (shifted - self.constant(ROUNDER - least)))
        rest = polynomial(self, fraction, [term * 2.0 ** (127 + least) for term in terms])
        return let(rest * self.from_bits(self.bits(shifted) << self.integer(23)))

    def leading_bfloat16(self, x: Expr) -> Expr:
        """Rounds towards zero, so that it never overflows and the rest is exact."""
        return self.from_bits(self.bits(x) & self.integer(-(1 << 16)))

    def nearest_bfloat16(self, x: Expr) -> Expr:
        x = let(x)
        half = self.integer(0x7FFF) + (self.shift_right(self.bits(x), 16) & self.integer(1))
        return let(T.Select(T.EQ(x, x), self.leading_bfloat16(self.from_bits(self.bits(x) + half)), x))

    def as_bfloat16(self, x: Expr) -> Expr:
        """Rounds to bfloat16, and gives its 16 bits for each lane."""
        return T.Cast(f"int16x{self.lanes}", self.shift_right(self.bits(self.nearest_bfloat16(x)), 16))

    def widened_float16(self, halves: Expr) -> Expr:
        """The float32 bits of finite float16 numbers, with no need of F16C."""
        integer = self.integer
        size = let(halves & integer(0x7FFF))
        normal = (size << integer(13)) + integer((127 - 15) << 23)
        subnormal = self.bits(T.Cast(self.floats, size) * self.constant(2.0**-24))
        return let(T.Select(size < integer(0x400), subnormal, normal) | (halves - size) << integer(16))

    def interleaved(self, a: Expr, b: Expr, half: int) -> Expr:
        """Within each four lanes, takes one half of `a` and of `b` in turns."""
        firsts = range(2 * half, self.lanes, 4)
        order = [first + lane + side for first in firsts for lane in (0, 1) for side in (0, self.lanes)]
        return let(T.Shuffle([a, b], order))

    def leading_halves(self) -> Callable[[Expr, Expr], Expr]:
        """Returns a function that pairs two vectors' leading bfloat16 in each lane. Needs AVX-512."""
        # One masked byte shuffle. Left to itself, LLVM picks a permutation that costs three times as much.
        order = self.pinned(T.Ramp(T.int32(0x0302), T.int32(0x0404), 16) & self.integer(0x0F0F))
        mask = self.module.assembly("int64", "", "=k,0", 0x3333333333333333)
        text, constraints = "vpshufb $3, $2, $0 {$4}", "=v,0,v,v,^Yk"
        return lambda low, high: self.module.assembly(self.floats, text, constraints, high, low, order, mask)

    def two_bfloat16(self, low: Expr, high: Expr) -> Expr:
        """Rounds two vectors to bfloat16, and joins them into one. Needs AVX512-BF16."""
        name = "<32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        body = f"%h = call {name}(<16 x float> %a0, <16 x float> %a1)\n"
        body += "%r = bitcast <32 x bfloat> %h to <16 x i32>"
        return self.module.llvm(self.ints, body, high, low)

    def bfloat16_dot(self, total: Expr, x: Expr, w: Expr) -> Expr:
        """Returns `total` plus the two products within each lane. Needs AVX512-BF16."""
        body = "%x = bitcast <16 x i32> %a1 to <32 x bfloat>\n%w = bitcast <16 x i32> %a2 to <32 x bfloat>\n"
        body += "%r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512"
        body += "(<16 x float> %a0, <32 x bfloat> %w, <32 x bfloat> %x)"
        return self.module.llvm(self.floats, body, total, x, w)

    def across(self, x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Folds a vector's lanes, by halves, into a scalar."""
        lanes = self.lanes
        while lanes > 1:
            lanes //= 2
            x = let(x)
            x = combine(T.Shuffle([x], list(range(lanes))), T.Shuffle([x], list(range(lanes, 2 * lanes))))
        return let(x)

    def inside(self, column: Expr, width: Expr) -> Expr:
        """Returns the mask of the lanes from `column` on that are below `width`."""
        return T.LT(T.Ramp(T.int32(0), T.int32(1), self.lanes), self.splat(T.Cast("int32", width - column)))

    def load_row(self, row: Expr, column: Expr, width: Expr, ragged: bool) -> Expr:
        """Loads a vector. With `ragged`, lanes past `width` are 0 and their memory is not touched."""
        if not ragged:
            return self.module.load(self.floats, row, column * 4)
        value = Variable(self.constant(0))
        with when(column + self.lanes <= width):
            value.set(self.module.load(self.floats, row, column * 4))
        with when(column + self.lanes > width):
            masked = f"@llvm.masked.load.v{self.lanes}f32.p0(ptr %p, i32 4, <{self.lanes} x i1> %a1, "
            body = f"%p = inttoptr i64 %a0 to ptr\n%r = call <{self.lanes} x float> {masked}"
            body += f"<{self.lanes} x float> zeroinitializer)"
            value.set(self.module.llvm(self.floats, body, row + column * 4, self.inside(column, width)))
        return let(value.get())

    def store_row(self, value: Expr, row: Expr, column: Expr, width: Expr) -> None:
        with when(column + self.lanes <= width):
            self.module.store(value, row, column * 4)
        if not isinstance(width, int) or width % self.lanes:
            with when(column + self.lanes > width):
                masked = f"@llvm.masked.store.v{self.lanes}f32.p0(<{self.lanes} x float> %a2, ptr %p, i32 4, "
                body = f"%p = inttoptr i64 %a0 to ptr\ncall void {masked}<{self.lanes} x i1> %a1)"
                self.module.llvm("void", body, row + column * 4, self.inside(column, width), value)
