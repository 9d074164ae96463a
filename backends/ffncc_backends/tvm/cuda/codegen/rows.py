"""Work that needs a whole token: norms, sums and joins, with the elementwise nodes around them."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ffncc.ir import Concat, Node, Norm, Reduce
from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.formula import FormulaEvaluator, NormStatistics
from ffncc_backends.tvm.cuda.codegen.memory import GlobalMatrix, KernelFrame, Quads
from ffncc_backends.tvm.cuda.codegen.tir import Expr, Registers
from ffncc_backends.tvm.cuda.launch import QUAD
from ffncc_backends.tvm.cuda.plan import Formula
from ffncc_backends.tvm.cuda.tiles import WARP

_SMALLEST, _LARGEST = 2.0**-126, 2.0**126  # normal float32 numbers with normal reciprocals
_EXPONENT, _TWO_TO_127 = 0x7F800000, 0x7F000000

Merge = Callable[[Expr, Expr], Expr]


def run_row(frame: KernelFrame, formula: Formula, token: Expr, team: int, at_once: int) -> None:
    """Computes one row of a formula. Among experts, each token has a row for each that it chose."""
    ids = formula.expert_ids
    expert = tir.loaded("global", frame.addresses[ids] + tir.wide(token) * 4, "int32") if ids else 0
    row = partial(TokenRow, frame, formula, token, expert, team, at_once)
    outs, first = [frame.matrix(out) for out in formula.writes], 0
    match formula.nodes[-1:]:
        case [Reduce() as root]:
            row(root.x.width).reduce(root, outs)
        case [Concat(parts=parts)]:
            for part in parts:
                row(part.width).store(part, [out.part(range(first, first + part.width)) for out in outs])
                first += part.width
        case _:
            row(formula.root.width).store(formula.root, outs)


class TokenRow:
    """One token, worked on by a `team` of threads: a warp, or the block. Each holds `at_once` quads."""

    def __init__(
        self,
        frame: KernelFrame,
        formula: Formula,
        token: Expr,
        expert: Expr,
        team: int,
        at_once: int,
        width: int,
    ) -> None:
        self.frame, self.formula, self.token, self.expert = frame, formula, token, expert
        self.team, self.width = team, width
        count = ceil_div(self.width, QUAD * team)
        self.turns = ceil_div(count, at_once)
        self.quads_held = ceil_div(count, self.turns)
        self.statistics: dict[Node, NormStatistics] = {}
        self.held: dict[Node, Registers] = {}
        self.exchanges = 0
        for node in formula.nodes:
            if isinstance(node, Norm):
                self.statistics[node] = self._measure(node)

    def store(self, node: Node, outs: list[GlobalMatrix]) -> None:
        with self._sweep(node) as (quads, values):
            for out in outs:
                out.write(quads, values)

    def reduce(self, node: Reduce, outs: list[GlobalMatrix]) -> None:
        if node.kind == "sum":
            [total] = self._reduce(node.x, operator.add, lambda x: [x])
        else:
            [total] = self._reduce(node.x, partial(tir.computed, "max.NaN.f32"), lambda x: [x], -math.inf)
        quads = Quads(1, lambda _: self.token, lambda _: self.frame.thread % self.team * QUAD)
        for out in outs:
            out.write(quads, tir.registers(QUAD, fill=total))

    @contextmanager
    def _sweep(self, node: Node) -> Iterator[tuple[Quads, Registers]]:
        """Loops over a node's values. A short row stays in registers, and a long one is computed again."""

        def at(turn: Expr) -> tuple[Quads, Registers]:
            first = turn * self.quads_held * self.team + self.frame.thread % self.team
            quads = Quads(
                self.quads_held, lambda _: self.token, lambda quad: (first + quad * self.team) * QUAD
            )
            evaluator = FormulaEvaluator(
                self.frame, self.formula, quads, self.held, self.statistics, self.expert
            )
            return quads, evaluator.compute(node)

        if self.turns == 1:
            quads, self.held[node] = at(0)
            yield quads, self.held[node]
        else:
            with tir.loop(0, self.turns) as turn:
                yield at(turn)

    def _measure(self, norm: Norm) -> NormStatistics:
        # Scaled by a power of two to about 1, no square overflows, and none that matters underflows.
        [peak] = self._reduce(norm.x, partial(tir.library, "fmaxf"), lambda x: [tir.library("fabsf", x)])
        root_eps = min(math.sqrt(norm.eps), _LARGEST)
        peak = tir.library("fmaxf", peak, tir.constant(max(root_eps, _SMALLEST)))
        exponent = tir.as_word(tir.library("fminf", peak, tir.constant(_LARGEST)))
        exponent &= tir.constant(_EXPONENT, "uint32")
        scale = tir.let(tir.as_float(tir.constant(_TWO_TO_127, "uint32") - exponent))

        def averages(terms: Callable[[Expr], list[Expr]], *means: Expr) -> list[Expr]:
            centre = NormStatistics(scale, means).centre
            totals = self._reduce(norm.x, operator.add, lambda x: terms(tir.let(centre(x))))
            return [tir.let(total / tir.constant(self.width)) for total in totals]

        if norm.kind == "layer":
            # The mean of what is left makes up for the rounding of the first mean.
            [mean] = averages(lambda x: [x])
            drift, square = averages(lambda x: [x, x * x], mean)
            means: tuple[Expr, ...] = (mean, drift)
            variance = tir.computed("max.NaN.f32", square - drift * drift, tir.constant(0))
        else:
            means, [variance] = (), averages(lambda x: [x * x])
        if norm.eps:
            scaled = tir.let(scale * tir.constant(root_eps))
            variance += tir.library("fmaxf", scaled * scaled, tir.constant(_SMALLEST))
        return NormStatistics(scale, means, tir.let(tir.constant(1) / tir.library("sqrtf", variance)))

    def _reduce(
        self, node: Node, merge: Merge, terms: Callable[[Expr], list[Expr]], start: float = 0
    ) -> list[Expr]:
        """Merges each of one or two `terms` over the row. Every thread gets the result."""
        totals = tir.registers(2, fill=tir.constant(start))
        with self._sweep(node) as (quads, values), tir.unrolled(self.quads_held * QUAD) as place:
            inside = quads.column(place // QUAD) + place % QUAD < self.width
            found = terms(values[place])
            for kind, term in enumerate(found):
                tir.assign(totals, kind, merge(totals[kind], tir.select(inside, term, tir.constant(start))))
        return [self._across_team(totals[kind], merge) for kind in range(len(found))]

    def _across_team(self, total: Expr, merge: Merge) -> Expr:
        for distance in (16, 8, 4, 2, 1):
            total = tir.let(merge(total, tir.from_lane(total, distance)))
        warps = self.team // WARP
        if warps > 1:
            # Each exchange has words of its own, so one barrier is enough.
            words = self.frame.shared + 4 * warps * self.exchanges
            self.exchanges += 1
            with tir.when(self.frame.thread % WARP == 0):
                tir.store("shared", words + self.frame.thread // WARP * 4, [total])
            tir.barrier()
            total = tir.loaded("shared", words)
            for warp in range(1, warps):
                total = tir.let(merge(total, tir.loaded("shared", words + 4 * warp)))
        return total
