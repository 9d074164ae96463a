"""Estimates, without PyTorch, how far from float64 PyTorch would be in a 16-bit dtype."""

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.ir import Array, Bias, MatMul, Node, Route
from ffncc.ir.reference import outputs_of, trace
from ffncc.runtime.narrow import NarrowProbes
from ffncc.runtime.probes import relative_errors
from ffncc.support.arrays import side_by_side

_MOST_TOKENS = 256


def narrow_probes(reference: Reference, dtype: str) -> NarrowProbes:
    """Returns probes with a low estimate of PyTorch's error, as it rounds the result of each operator.

    A linear layer, a norm and an activation are one operator each, sums are exact, vectors keep their
    float32 values, and the experts are those of float64. Tokens that overflow the dtype are left out.
    """
    graph = reference.graph

    def round_off(node: Node, value: Array) -> Array:
        readers = graph.readers[node]
        inside = isinstance(node, MatMul) and len(readers) == 1 and isinstance(readers[0], Bias)
        return value if inside and node not in graph.outputs else value.astype(dtype).astype(np.float64)

    with np.errstate(all="ignore"):
        inputs = [rows[:_MOST_TOKENS].astype(dtype).astype(np.float32) for rows in reference.rows]
        values = trace(graph, *inputs)
        exact = side_by_side([values[output] for output in graph.outputs])
        routes: dict[Node, Array] = {node: values[node] for node in graph.nodes if isinstance(node, Route)}
        rounded = side_by_side(outputs_of(graph, *inputs, given=routes, disturb=round_off))
        theirs = relative_errors(rounded, exact, graph.ports)
    finite = np.isfinite(theirs).all(axis=-1)
    return NarrowProbes(tuple(rows[finite] for rows in inputs), exact[finite], theirs[finite])
