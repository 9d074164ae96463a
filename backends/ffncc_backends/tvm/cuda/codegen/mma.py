"""A warp's arithmetic. Weights are the instruction's 16-row operand and tokens its 8-column one."""

import math
from collections.abc import Callable

from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.tir import Expr, Registers
from ffncc_backends.tvm.cuda.plan import MatmulStep

GROUP = 8  # tokens in one instruction
_TF32_BITS = 0xFFFFE000


class WarpMatmul:
    """A warp's sums for `slabs` of weights times `groups` of tokens, taken half a line at a time.

    `weights` and `tokens` hold that half line in the order of the instruction's registers.
    """

    def __init__(self, matmul: MatmulStep, slabs: int, groups: int) -> None:
        self.matmul, self.slabs, self.groups = matmul, slabs, groups
        self.loads_per_slab = 1 if matmul.is_widened else 2
        self.weights = tir.registers(4 * self.loads_per_slab * slabs, "uint32")
        self.tokens = tir.registers(4 * groups, "uint32")
        self._sums = tir.registers(4 * slabs * groups, fill=tir.constant(0))
        if matmul.is_float32:
            self._corrections = tir.registers(4 * slabs * groups, fill=tir.constant(0))

    @property
    def is_crowded(self) -> bool:
        """Whether the sums take half of all registers. ptxas then spills if it can overlap two half lines."""
        return self.slabs * self.groups * (1 + self.matmul.is_float32) >= 32

    def accumulate(self) -> None:
        if self.matmul.is_float32:
            self.accumulate_split(lambda slab: None)
            return
        kind = tir.PTX_TYPES[self.matmul.operand.dtype]
        with tir.unrolled(2) as turn, tir.unrolled(self.slabs) as slab, tir.unrolled(self.groups) as group:
            sums = tir.span(self._sums, self._place(slab, group))
            weights = tir.span(self.weights, 8 * slab + 4 * turn)
            tokens = tir.span(self.tokens, 4 * group + 2 * turn, 2)
            instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
            tir.ptx(instruction, *sums, *weights, *tokens, *sums)

    def result(self, slab: Expr, group: Expr, register: Expr) -> Expr:
        """Returns a sum. Lane 4g + t has row g + 8 (register // 2) of token 2t + register % 2."""
        place = self._place(slab, group) + register
        if not self.matmul.is_float32:
            return self._sums[place]
        # Splitting an infinity gives NaN, which only the corrections see.
        finite = tir.library("fabsf", self._sums[place]) < tir.constant(math.inf)
        return tir.select(finite, self._sums[place] + self._corrections[place], self._sums[place])

    def _place(self, slab: Expr, group: Expr) -> Expr:
        return 4 * (slab * self.groups + group)

    def accumulate_split(self, load_slab: Callable[[Expr], None]) -> None:
        """Computes x w = x_high w_high + x_low w_high + x_high w_low, to about 2^-21, in TF32.

        Tensor cores round their sums towards zero, and over a long sum that bias would pass the
        tolerance. So each large product starts from zero and is added with ordinary rounding. The
        corrections are 2^-10 of the whole, and can stay in the tensor core.
        """
        tokens_high, tokens_low = _split(self.tokens, 0, 4 * self.groups)
        with tir.unrolled(self.slabs) as slab:
            load_slab(slab)
            if self.matmul.is_widened:
                high = self._widen(slab)  # TF32 holds any 16-bit weight exactly.
                small = [(high, tokens_low)]
            else:
                high, low = _split(self.weights, 8 * slab, 8)
                small = [(high, tokens_low), (low, tokens_high)]
            fresh = tir.registers(4 * self.groups, fill=tir.constant(0))
            first = self._place(slab, 0)
            with tir.unrolled(2) as turn:
                self._multiply(fresh, 0, high, tokens_high, turn)
                for weights, tokens in small:
                    self._multiply(self._corrections, first, weights, tokens, turn)
            with tir.unrolled(4 * self.groups) as place:
                tir.assign(self._sums, first + place, self._sums[first + place] + fresh[place])

    def _multiply(
        self, into: Registers, first: Expr, weights: Registers, tokens: Registers, turn: Expr
    ) -> None:
        with tir.unrolled(self.groups) as group:
            sums = tir.span(into, first + 4 * group)
            operands = (*tir.span(weights, 4 * turn), *tir.span(tokens, 4 * group + 2 * turn, 2))
            tir.ptx("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", *sums, *operands, *sums)

    def _widen(self, slab: Expr) -> Registers:
        """Converts 16-bit weights to TF32. Each word's two serve the instruction's columns t and t + 4."""
        words = tir.registers(8, "uint32")
        with tir.unrolled(2) as turn, tir.unrolled(2) as lower:
            for half in range(2):
                value = tir.widen(self.weights[4 * slab + 2 * turn + lower], half, self.matmul.panel.dtype)
                tir.assign(words, 4 * turn + 2 * half + lower, tir.as_word(value))
        return words


def _split(words: Registers, first: Expr, count: int) -> tuple[Registers, Registers]:
    """Splits float32 into TF32 high and low parts. The high one is cut, so it cannot overflow."""
    high, low = tir.registers(count, "uint32"), tir.registers(count, "uint32")
    with tir.unrolled(count) as place:
        tir.assign(high, place, words[first + place] & tir.constant(_TF32_BITS, "uint32"))
        tir.assign(low, place, tir.as_word(tir.as_float(words[first + place]) - tir.as_float(high[place])))
    return high, low
