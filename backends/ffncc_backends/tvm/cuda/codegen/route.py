"""The router: a block for each token, a thread for each expert. Ranks come from counting, not sorting."""

import math
from collections.abc import Callable

from ffncc.ir.routing import NORMALIZE_EPS
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.memory import KernelFrame
from ffncc_backends.tvm.cuda.codegen.tir import Expr
from ffncc_backends.tvm.cuda.plan import RouterStep


class Router:
    """Scores one token's experts, and adds its rows to the lists of those that it chose."""

    def __init__(self, frame: KernelFrame, step: RouterStep) -> None:
        self.frame, self.step, self.rule = frame, step, step.route.rule
        self.experts = step.route.experts
        self.expert = tir.let(tir.smaller(frame.thread, self.experts - 1))
        self.exchanges = 0

    def run(self) -> None:
        frame, step, rule, token = self.frame, self.step, self.rule, self.frame.block_index[0]
        everyone, zero = (0, self.experts, 1), tir.constant(0)
        column = tir.wide(4 * self.expert)
        row = frame.addresses[step.logits] + tir.wide(token) * (4 * step.logits.pitch)
        merit = score = self._score(tir.loaded("global", row + column))
        if step.route.bias:
            merit = score + tir.loaded("global", frame.addresses[step.route.bias] + column)
        if rule.groups > 1:
            size = self.experts // rule.groups
            first = self.expert // size * size
            counts = self._rank(merit, self.expert, (first, size, 1)) < rule.group_top
            group_merit = self._sum(tir.select(counts, merit, zero), (first, size, 1))
            competes = self._rank(group_merit, first, (0, rule.groups, size)) < rule.top_groups
            merit = tir.select(competes, merit, tir.constant(-math.inf))
        rank = self._rank(merit, self.expert, everyone)
        if rule.normalize:
            total = self._sum(tir.select(rank < rule.top_k, score, zero), everyone)
            score = score / (total + tir.constant(NORMALIZE_EPS))

        with tir.when(rank < rule.top_k, frame.thread < self.experts):
            routed = tir.let(token * rule.top_k + rank)
            share = score * tir.constant(rule.scale)
            for table, value in ((step.shares, share), (step.expert_ids, self.expert)):
                tir.store("global", frame.addresses[table] + tir.wide(routed) * 4, [value])
            # The order of a list varies between runs, but no row's result depends on its place.
            place = self.expert * frame.common.tokens + tir.take_ticket(frame.counter(self.expert))
            tir.store("global", frame.addresses[step.expert_rows] + tir.wide(place) * 4, [routed])

    def _score(self, logit: Expr) -> Expr:
        one, everyone = tir.constant(1), (0, self.experts, 1)
        if self.rule.score == "sigmoid":
            return tir.let(one / (one + tir.library("expf", -logit)))
        top = self._fold(logit, everyone, logit, lambda top, other, _: tir.library("fmaxf", top, other))
        power = tir.let(tir.library("expf", logit - top))
        return tir.let(power / self._sum(power, everyone))

    def _sum(self, value: Expr, among: tuple[Expr, int, int]) -> Expr:
        return self._fold(value, among, tir.constant(0), lambda total, other, _: total + other)

    def _rank(self, value: Expr, own: Expr, among: tuple[Expr, int, int]) -> Expr:
        """Counts the values that beat this thread's. NaN comes last, so that no two ranks are ever equal."""
        value = tir.let(tir.library("fmaxf", value, tir.constant(-math.inf)))

        def count(ahead: Expr, other: Expr, expert: Expr) -> Expr:
            return ahead + tir.cast(tir.select(expert < own, other >= value, other > value), "int32")

        return self._fold(value, among, tir.constant(0, "int32"), count, "int32")

    def _fold(
        self,
        value: Expr,
        among: tuple[Expr, int, int],
        start: Expr,
        merge: Callable[[Expr, Expr, Expr], Expr],
        dtype: str = "float32",
    ) -> Expr:
        """Shows `value` to the block, and merges those of the experts `among` = (first, count, stride)."""
        words = self.frame.shared + 4 * self.frame.threads * self.exchanges
        self.exchanges += 1
        tir.store("shared", words + 4 * self.frame.thread, [value])
        tir.barrier()
        first, count, stride = among
        result = tir.registers(1, dtype, start)
        with tir.loop(0, count, unroll=8) as place:
            expert = first + place * stride
            tir.assign(result, 0, merge(result[0], tir.loaded("shared", words + 4 * expert), expert))
        return result[0]
