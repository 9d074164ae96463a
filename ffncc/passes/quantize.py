"""Write the planner's number formats into the graph, as nodes that any backend can compute."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.ir import Array, Graph, MatMul, Node, Precision, Quantize, Scale, Weight
from ffncc.ir.fused import substitute, walk
from ffncc.passes.driver import Rule


@dataclass(frozen=True, eq=False)
class Rounding:
    """The precision of the matmuls by `matrices`, which read one input.

    That input is divided by `balance` and the matrices' columns are multiplied by it, which changes
    no product but moves range between the two before they are rounded.
    """

    matrices: tuple[str, ...]
    precision: Precision
    balance: Array | None = None


def quantize(roundings: Sequence[Rounding]) -> Rule:
    """Fires at the first node that needs all of a rounding's matmuls, so that they share one input."""

    def rule(node: Node) -> tuple[Node, str] | None:
        exact = {m.w.name: m for m in walk(node) if isinstance(m, MatMul) and precision_of(m) == Precision()}
        for rounding in roundings:
            if rounding.precision != Precision() and exact.keys() >= set(rounding.matrices):
                matmuls = [exact[name] for name in rounding.matrices]
                sources = {m.x: _rounded_input(m.x, rounding) for m in matmuls}
                rounded: dict[Node, Node] = {
                    m: MatMul(sources[m.x], _rounded(m.w, rounding)) for m in matmuls
                }
                change = f"{' and '.join(rounding.matrices)} in {rounding.precision}"
                return substitute(node, rounded), change + ", rescaled" * (rounding.balance is not None)
        return None

    return rule


def _rounded(weight: Weight, rounding: Rounding) -> Weight:
    if rounding.balance is not None:
        weight = Weight(weight.name, weight.dense() * rounding.balance)
    return weight.rounded(rounding.precision.weights) if rounding.precision.weights else weight


def _rounded_input(x: Node, rounding: Rounding) -> Node:
    if rounding.balance is not None:
        factors = np.tile(1 / rounding.balance, (x.route.experts, 1)) if x.route else 1 / rounding.balance
        x = Scale(x, Weight(f"{rounding.matrices[0]}.input_scale", factors))
    return Quantize(x, rounding.precision.inputs) if rounding.precision.inputs else x


def precision_of(matmul: MatMul) -> Precision:
    return Precision(matmul.x.format if isinstance(matmul.x, Quantize) else None, matmul.w.format)


def precisions(graph: Graph) -> dict[str, str]:
    """How each matmul rounds, by its matrix's name."""
    return {matmul.w.name: str(precision_of(matmul)) for matmul in graph.matmuls}
