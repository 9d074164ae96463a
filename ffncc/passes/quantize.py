"""Write the planner's number formats into the graph, as nodes that any backend can compute."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.ir import Array, Graph, MatMul, Node, Precision, Quantize, Scale, Weight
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
    by_matrix = {name: rounding for rounding in roundings for name in rounding.matrices}
    sources: dict[tuple[Node, Rounding], Node] = {}  # A gate and an up share their rounded input.

    def rule(node: Node) -> tuple[Node, str] | None:
        if not isinstance(node, MatMul) or precision_of(node) != Precision():
            return None
        rounding = by_matrix.get(node.w.name)
        if rounding is None or rounding.precision == Precision():
            return None
        source = sources.setdefault((node.x, rounding), _rounded_input(node.x, rounding))
        weight, change = node.w, f"{node.w.name} in {rounding.precision}"
        if rounding.balance is not None:
            weight, change = Weight(weight.name, weight.dense() * rounding.balance), f"{change}, rescaled"
        if rounding.precision.weights:
            weight = weight.rounded(rounding.precision.weights)
        return MatMul(source, weight), change

    return rule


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
