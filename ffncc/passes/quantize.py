"""Write the planner's number formats into the graph, as nodes that any backend can compute.

Before integers, a matmul's input is balanced against its weights and both are rotated. That changes no
product, and leaves values so alike that one scale serves a whole token, and one a whole row of weights
(SmoothQuant, arXiv:2211.10438; QuaRot, arXiv:2404.00456).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.ir import Array, Format, Graph, MatMul, Node, Precision, Quantize, Rotate, Scale, Weight
from ffncc.ir.rotation import rotate, size_for
from ffncc.ir.weights import Encoder
from ffncc.passes.compensate import compensated
from ffncc.passes.driver import Changed


@dataclass(frozen=True, eq=False)
class Rounding:
    """The planner's choice of precision for the matmuls by `matrices`, which all read one input.

    For integers, that input is divided by `balance` and the matrices' columns are multiplied by it.
    With `tokens`, some rows of that input, 8-bit and narrower weights round so as to keep their products.
    """

    matrices: tuple[str, ...]
    precision: Precision
    balance: Array | None = None
    tokens: Array | None = None
    shares: Array | None = None  # how much each of the tokens counts, if not all the same

    def _factors(self, width: int) -> Array:
        """Returns the input's scales. Random signs keep likely patterns out of line with the rotation."""
        signs = np.where(np.random.default_rng(0).random(width) < 0.5, -1, 1) / np.sqrt(size_for(width))
        return np.asarray(signs if self.balance is None else signs / self.balance, np.float32)

    @property
    def rotates(self) -> bool:
        return any(
            f and f.is_integer and not f.group for f in (self.precision.inputs, self.precision.weights)
        )

    def rotated_inputs(self, rows: Array) -> Array:
        width = rows.shape[-1]
        return rotate(rows * self._factors(width), size_for(width)) if self.rotates else rows

    def rotated_weights(self, rows: Array) -> Array:
        size, factors = size_for(rows.shape[-1]), self._factors(rows.shape[-1])
        return rotate(rows * (1 / (size * factors)), size) if self.rotates else rows

    def input(self, x: Node) -> Node:
        if self.rotates:
            factors = np.tile(self._factors(x.width), (x.route.experts, 1) if x.route else 1)
            x = Rotate(Scale(x, Weight(f"{self.matrices[0]}.input_scale", factors)), size_for(x.width))
        return Quantize(x, self.precision.inputs) if self.precision.inputs else x

    def weight(self, weight: Weight) -> Weight:
        format = self.precision.weights
        return weight.rounded(format, self.encoder(format)) if format else weight

    def encoder(self, format: Format) -> Encoder:
        if format.number.bits <= 8 and self.tokens is not None:
            encode = compensated(format, self.rotated_inputs(self.tokens), self.shares)
            return lambda rows: encode(self.rotated_weights(rows))
        return lambda rows: format.encode(self.rotated_weights(rows), weights=True)


def quantize(roundings: Sequence[Rounding]) -> Callable[[Graph], Changed]:
    by_matrix = {name: r for r in roundings if r.precision != Precision() for name in r.matrices}

    def run(graph: Graph) -> Changed:
        sources: dict[tuple[Node, Rounding], Node] = {}

        def rounded(_: Node, node: Node) -> Node:
            if not isinstance(node, MatMul) or not (rounding := by_matrix.get(node.w.name)):
                return node
            if (node.x, rounding) not in sources:
                sources[node.x, rounding] = rounding.input(node.x)
            return MatMul(sources[node.x, rounding], rounding.weight(node.w))

        graph = graph.mapped(rounded)
        return graph, tuple(
            f"{' and '.join(r.matrices)} in {r.precision}" + ", rescaled and rotated" * r.rotates
            for _, r in sources
        )

    return run


def precision_of(matmul: MatMul) -> Precision:
    return Precision(matmul.x.format if isinstance(matmul.x, Quantize) else None, matmul.w.format)


def precisions(graph: Graph) -> dict[str, str]:
    """How each matmul rounds, by its matrix's name."""
    return {matmul.w.name: str(precision_of(matmul)) for matmul in graph.matmuls}
