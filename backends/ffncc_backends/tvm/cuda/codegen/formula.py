"""Generates the code of elementwise graph nodes: the epilogue of a matmul, or the body of a row kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ffncc import ir
from ffncc.ir.activations import activate
from ffncc.ir.walk import walk
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.memory import KernelFrame, Quads
from ffncc_backends.tvm.cuda.codegen.scalars import SCALARS
from ffncc_backends.tvm.cuda.codegen.tir import Expr, Registers
from ffncc_backends.tvm.cuda.launch import QUAD
from ffncc_backends.tvm.cuda.plan import Formula


@dataclass(frozen=True)
class GpuFloat:
    """A float32 expression with the arithmetic that activation formulas use."""

    value: Expr

    def __add__(self, other: "GpuFloat") -> "GpuFloat":
        return GpuFloat(self.value + other.value)

    def __sub__(self, other: "GpuFloat") -> "GpuFloat":
        return GpuFloat(self.value - other.value)

    def __mul__(self, other: "GpuFloat") -> "GpuFloat":
        return GpuFloat(self.value * other.value)

    def __truediv__(self, other: "GpuFloat") -> "GpuFloat":
        # Within 2 ulp over the whole range, and without the branch of a correctly rounded division.
        return GpuFloat(tir.computed("div.full.f32", self.value, other.value))


class GpuOps:
    """The operations of activation formulas, as CUDA expressions."""

    def constant(self, value: float) -> GpuFloat:
        return GpuFloat(tir.constant(value))

    def fma(self, a: GpuFloat, b: GpuFloat, c: GpuFloat) -> GpuFloat:
        return GpuFloat(tir.library("fmaf", a.value, b.value, c.value))

    def abs(self, x: GpuFloat) -> GpuFloat:
        return GpuFloat(tir.library("fabsf", x.value))

    def at_least(self, x: GpuFloat, floor: float) -> GpuFloat:
        return GpuFloat(tir.computed("max.NaN.f32", x.value, tir.constant(floor)))

    def at_most(self, x: GpuFloat, ceiling: float) -> GpuFloat:
        return GpuFloat(tir.computed("min.NaN.f32", x.value, tir.constant(ceiling)))

    def exp2(self, x: GpuFloat) -> GpuFloat:
        return GpuFloat(tir.computed("ex2.approx.ftz.f32", x.value))

    def if_negative(self, x: GpuFloat, then: GpuFloat, otherwise: GpuFloat) -> GpuFloat:
        return GpuFloat(tir.select(x.value < tir.constant(0), then.value, otherwise.value))

    def share(self, x: GpuFloat) -> GpuFloat:
        return GpuFloat(tir.let(x.value))


@dataclass(frozen=True)
class NormStatistics:
    """A row's statistics for a norm, which computes (x * `scale` - each of `means`) * `factor`."""

    scale: Expr
    means: tuple[Expr, ...] = ()
    factor: Expr | None = None

    def centre(self, x: Expr) -> Expr:
        x = x * self.scale
        for mean in self.means:
            x = x - mean
        return x


class FormulaEvaluator:
    """Computes nodes of `formula` at a thread's `quads`. `known` has those that it holds already."""

    def __init__(
        self,
        frame: KernelFrame,
        formula: Formula,
        quads: Quads,
        known: Mapping[ir.Node, Registers],
        statistics: Mapping[ir.Node, NormStatistics],
        expert: Expr = 0,
    ) -> None:
        self.frame, self.formula, self.quads, self.expert = frame, formula, quads, expert
        self.known, self.statistics = dict(known), statistics

    def compute(self, root: ir.Node) -> Registers:
        nodes = walk(root, (*self.known, *self.formula.sources))
        for node in nodes:
            if isinstance(node, ir.Combine | ir.Slice | ir.Dispatch):
                self.known[node] = self._gather(node)
        nodes = tuple(node for node in nodes if node not in self.known)
        for leaf in (root, *(source for node in nodes for source in node.inputs)):
            if leaf in self.formula.sources and leaf not in self.known:
                self.known[leaf] = self.frame.matrix(self.formula.sources[leaf]).read(self.quads)
        if root in self.known:
            return self.known[root]

        count = 1 if self.quads.one_column else self.quads.count
        columns = replace(self.quads, count=count, row=lambda _: self.expert)
        vectors = {w: self.frame.matrix(w).read(columns) for node in nodes for w in node.weights}
        self.known[root] = result = tir.registers(self.quads.count * QUAD)
        with tir.unrolled(self.quads.count * QUAD) as place:
            values: dict[ir.Node | ir.Weight, Expr] = {
                node: array[place] for node, array in self.known.items()
            }
            values |= {weight: array[place % (count * QUAD)] for weight, array in vectors.items()}
            for node in nodes:
                values[node] = tir.let(self._apply(node, values))
            tir.assign(result, place, values[root])
        return result

    def _gather(self, node: ir.Combine | ir.Slice | ir.Dispatch) -> Registers:
        """Computes a node that reads other rows or columns than its own."""
        source = self.frame.matrix(self.formula.sources[node.x])
        if isinstance(node, ir.Slice):
            return source.part(node.channels).read(self.quads)
        if isinstance(node, ir.Dispatch):
            tokens = replace(self.quads, row=lambda quad: self.quads.row(quad) // node.choice.width)
            return source.read(tokens)
        return self._combine(node)

    def _combine(self, node: ir.Combine) -> Registers:
        total = tir.registers(self.quads.count * QUAD, fill=tir.constant(0))
        with tir.loop(0, node.choice.width, unroll=2) as rank:
            routed = replace(self.quads, row=lambda quad: self.quads.row(quad) * node.choice.width + rank)
            rows, shares = (
                self.frame.matrix(self.formula.sources[source]).read(routed)
                for source in (node.x, node.choice)
            )
            with tir.unrolled(self.quads.count * QUAD) as place:
                tir.assign(total, place, total[place] + rows[place] * shares[place])
        return total

    def _apply(self, node: ir.Node, values: dict[ir.Node | ir.Weight, Expr]) -> Expr:
        x, ops = values[node.inputs[0]], GpuOps()
        match node:
            case ir.Bias(b=term) | ir.Residual(skip=term):
                return x + values[term]
            case ir.Scale(s=factor) | ir.Multiply(by=factor):
                return x * values[factor]
            case ir.Activation(function=function, form=form, slope=slope):
                return activate(ops, GpuFloat(x), function, form, slope).value
            case ir.Clip(low=low, high=high):
                return ops.at_most(GpuFloat(x) if low is None else ops.at_least(GpuFloat(x), low), high).value
            case ir.Pointwise(function=function, operands=operands):
                given = (values[o] if isinstance(o, ir.Node | ir.Weight) else tir.opaque(o) for o in operands)
                return SCALARS[function](*given)
            case ir.Quantize():
                return tir.widen(tir.narrow(x, x, "bfloat16"), 1, "bfloat16")
        assert isinstance(node, ir.Norm)
        x = self.statistics[node].centre(x) * self.statistics[node].factor
        if node.scale:
            x = x * (values[node.scale] + tir.constant(1) if node.unit_offset else values[node.scale])
        return x + values[node.bias] if node.bias else x
