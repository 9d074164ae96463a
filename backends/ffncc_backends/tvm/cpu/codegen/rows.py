"""Emits the nodes between matmuls along one row, as an epilogue or as a stage of their own."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ffncc import ir
from ffncc.ir.activations import activate
from ffncc.ir.fused import members_of
from ffncc.ir.numbers import Bfloat16Pair
from ffncc.ir.walk import walk
from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cpu.codegen.context import RowIndex, TaskContext
from ffncc_backends.tvm.cpu.codegen.scalars import compute_scalar
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, intrinsic, let, loop, minimum, select, steps
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.program import RowBuffer
from ffncc_backends.tvm.stages import Stage

ProductReader = Callable[[ir.MatMul, Expr], Expr]

# A sum over a short expression runs as several chains, or it would wait for each addition.
_CHAINS, _SHORT_EXPRESSION = 4, 8
_SAFE_VARIANCE, _RESCALING, _LARGEST = 2.0**100, 2.0**80, 3e38


class _Statistics(NamedTuple):
    """A row's norm: (x × gain − mean − rest) × inverse. `rest` is what float32 loses of the mean."""

    gain: Expr
    mean: Expr
    rest: Expr
    inverse: Expr

    def shifted(self, v: Vectors, x: Expr) -> Expr:
        return v.fma(x, self.gain, v.constant(0) - self.mean)


class RowValues:
    """Computes any node of `stage` a vector at a time. The constructor emits the row's addresses and norms.

    Columns are asked for in runs of `span`. Those past the node's width hold anything.
    """

    def __init__(
        self,
        context: TaskContext,
        stage: Stage,
        row: RowIndex,
        span: int,
        product: ProductReader | None = None,
    ) -> None:
        self.context, self.stage, self.row, self.span, self.product = context, stage, row, span, product
        self.vectors, buffers = context.vectors, context.section.buffers
        self._buffers = {
            value: buffer
            for value in stage.reads
            if isinstance(value, ir.Node) and isinstance(buffer := buffers.get(value), RowBuffer)
        }
        inside = set(stage.members)
        self._outside = {source for node in inside for source in node.inputs if source not in inside}
        combined = {member.x for member in stage.members if isinstance(member, ir.Combine)}
        self._addresses = {
            node: context.row_address(buffer, row.index(node.route))
            for node, buffer in self._buffers.items()
            if node not in combined
        }
        # Where one number stands for a whole row, it is read once.
        self._fixed = {node: self.stored(node, 0) for node in self._addresses if node.width == 1}
        self._statistics = {node: self._measure(node) for node in stage.members if isinstance(node, ir.Norm)}

    def __call__(self, node: ir.Node, column: Expr) -> Expr:
        known = dict(self._fixed)

        def value(source: ir.Node) -> Expr:
            if source not in known:
                known[source] = self.stored(source, column)
            return known[source]

        if node in self._buffers:
            return value(node)
        root = members_of(node)[-1]
        for member in walk(root, self._outside):
            known[member] = let(self._compute(member, column, value))
        return known[root]

    def masked(self, value: Expr, column: Expr, width: int, fill: Expr) -> Expr:
        """Returns `value` with `fill` in the lanes past `width`."""
        return let(T.Select(self.vectors.inside(column, width), value, fill)) if width % self.span else value

    def fold(
        self, width: int, term: Callable[[Expr], Expr], start: Expr, combine: Callable[[Expr, Expr], Expr]
    ) -> Expr:
        """Combines all of a row's terms into a scalar."""
        v, count = self.vectors, ceil_div(width, self.vectors.lanes)
        short = len(self.stage.members) <= _SHORT_EXPRESSION
        chains = next(chains for chains in (_CHAINS if short else 1, 2, 1) if count % chains == 0)
        totals = [Variable(start) for _ in range(chains)]
        with steps(0, count * v.lanes, chains * v.lanes) as first:
            for place, total in enumerate(totals):
                column = let(first + place * v.lanes)
                total.set(combine(self.masked(let(term(column)), column, width, start), total.get()))
        return v.across(functools.reduce(combine, (total.get() for total in totals)), combine)

    def stored(self, node: ir.Node, column: Expr, first: int = 0, width: int = 0) -> Expr:
        """Loads from the buffer of `node`, or from its `width` channels that start at `first`."""
        return self._load(self._addresses[node] + 4 * first, column, width or node.width, self._buffers[node])

    def _load(self, address: Expr, column: Expr, width: int, buffer: RowBuffer | None = None) -> Expr:
        if width == 1:
            return self.vectors.splat(self.context.module.load("float32", address))
        # Only the caller's rows are not padded.
        ragged = bool(buffer and buffer.memory == "port" and width % self.span)
        return self.vectors.load_row(address, column, width, ragged)

    def _vector(self, weight: ir.Weight, node: ir.Node, column: Expr) -> Expr:
        start = self.context.vector_address(weight)
        return self._load(
            start + self.row.expert * (4 * node.width) if node.route else start, column, node.width
        )

    def _measure(self, norm: ir.Norm) -> _Statistics:
        """Sums in float32. If the squares overflow or vanish, it sums again with the row scaled by 2^±80."""
        v, centres = self.vectors, norm.kind == "layer"

        def mean_of(term: Callable[[Expr], Expr]) -> Expr:
            total = self.fold(norm.width, lambda at: term(self.stored(norm.x, at)), v.constant(0), T.Add)
            return let(T.Cast("float64", total) / T.float64(norm.width))

        def spread(number: Expr) -> Expr:
            return v.splat(let(T.Cast("float32", number)))

        found = [Variable(v.constant(0)) for _ in _Statistics._fields]
        gain, tries = Variable(T.float64(1)), Variable(2)
        with T.While(tries.get() > 0):
            row = _Statistics(spread(gain.get()), v.constant(0), v.constant(0), None)
            rest = T.float64(0)
            if centres:
                row = row._replace(mean=spread(mean_of(lambda x: x * row.gain)))
                rest = mean_of(lambda x: row.shifted(v, x))
            squares = mean_of(lambda x: (shifted := row.shifted(v, x)) * shifted) - rest * rest
            variance = let(T.Max(T.float64(0), squares) + T.float64(norm.eps) * gain.get() * gain.get())
            inverse = T.Min(T.float64(_LARGEST), T.float64(1) / intrinsic("float64", "sqrt", variance))
            inverse = T.Select(variance > T.float64(0), inverse, T.FloatImm("float64", math.nan))
            for variable, value in zip(
                found, row._replace(rest=spread(rest), inverse=spread(inverse)), strict=True
            ):
                variable.set(value)
            is_small = variance < T.float64(_SAFE_VARIANCE**-1)
            tries.set(
                select(T.And(T.Not(is_small), variance < T.float64(_SAFE_VARIANCE)), 0, tries.get() - 1)
            )
            gain.set(T.Select(is_small, T.float64(_RESCALING), T.float64(1 / _RESCALING)))
        return _Statistics(*(variable.get() for variable in found))

    def _compute(self, node: ir.Node, column: Expr, value: Callable[[ir.Node], Expr]) -> Expr:
        v = self.vectors

        def operand(each: ir.Node | ir.Weight | float) -> Expr:
            if isinstance(each, ir.Weight):
                return self._vector(each, node, column)
            return value(each) if isinstance(each, ir.Node) else v.constant(each)

        match node:
            case ir.MatMul() if self.product:
                return self.product(node, column)
            case ir.Bias(x, other) | ir.Residual(x, other):
                return value(x) + operand(other)
            case ir.Scale(x, factor) | ir.Multiply(x, factor):
                return value(x) * operand(factor)
            case ir.Activation(x, function, form, slope):
                return activate(v, value(x), function, form, slope)
            case ir.Clip(x, low, high):
                capped = v.at_most(value(x), high)
                return capped if low is None else v.at_least(capped, low)
            case ir.Pointwise(function, operands):
                return compute_scalar(v, function, *(let(operand(each)) for each in operands))
            case ir.Norm(x, scale=scale, bias=bias):
                row, y = self._statistics[node], self.stored(x, column)
                y = (row.shifted(v, y) - row.rest if node.kind == "layer" else y * row.gain) * row.inverse
                if scale:
                    y = y * (operand(scale) + v.constant(1) if node.unit_offset else operand(scale))
                return y + operand(bias) if bias else y
            case ir.Slice(x, start):
                contiguous = node.step == 1 or node.width == 1
                return self.stored(x, column, start, node.width) if contiguous else self._gather(node, column)
            case ir.Dispatch(x):
                return value(x)
            case ir.Combine():
                return self._combine(node, column)
        raise AssertionError(f"{node!r} has no place in a row")

    def rounded(self, node: ir.Quantize, column: Expr) -> Expr:
        """Returns the value rounded to a 16-bit float or a pair of bfloat16, held as float32."""
        v, x = self.vectors, self(node.x, column)
        if node.format.kind == "float16":
            return let(T.Cast(v.floats, T.Cast(f"float16x{v.lanes}", x)))
        high = v.nearest_bfloat16(x)
        return (
            let(high + v.nearest_bfloat16(x - high)) if isinstance(node.format.number, Bfloat16Pair) else high
        )

    def _gather(self, node: ir.Slice, column: Expr) -> Expr:
        start = self._addresses[node.x] + 4 * node.start
        channels = (minimum(column + lane, node.width - 1) for lane in range(self.vectors.lanes))
        values = [
            self.context.module.load("float32", start, channel * (4 * node.step)) for channel in channels
        ]
        return self.vectors.joined(values)

    def _combine(self, node: ir.Combine, column: Expr) -> Expr:
        v, context, route = self.vectors, self.context, node.choice
        tables = context.section.tables[route]
        total = Variable(v.constant(0))
        with loop(route.width) as choice:
            pair = let(self.row.token * route.width + choice)
            share = context.module.load("float32", context.job + tables.shares, pair * 4)
            address = context.row_address(
                self._buffers[node.x], context.module.word(context.job + tables.slots, pair)
            )
            share = v.splat(share * share if node.squares else share)
            total.set(v.fma(share, self._load(address, column, node.width), total.get()))
        return total.get()
