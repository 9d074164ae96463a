"""Layers whose weights differ, but which all compute one function, so that one reference checks them all."""

import dataclasses

import numpy as np

from ffncc.ir import Activation, Bias, Clip, Graph, MatMul, Multiply, Node, Scale, Weight
from ffncc.ir.record import from_record, to_record

_ELEMENTWISE = Activation | Bias | Clip | Multiply | Scale


def variant(graph: Graph, number: int) -> Graph:
    """`graph`, in new memory, with its hidden units rotated by `number` places."""
    axes: dict[Weight, int] = {}
    for down in graph.matmuls:
        if hidden := _hidden_nodes(down.x):
            axes[down.w] = -1
            axes |= {w: -2 if isinstance(node, MatMul) else -1 for node in hidden for w in node.weights}
    weights = [
        dataclasses.replace(w, values=np.roll(w.values, number, axes[w]) if w in axes else w.values.copy())
        for w in graph.weights
    ]
    return from_record(to_record(graph), weights, graph.name)


def _hidden_nodes(node: Node) -> list[Node]:
    """The nodes back to the matmuls that make this value, or none if anything else goes into it."""
    if isinstance(node, MatMul):
        return [node]
    sources = [_hidden_nodes(source) for source in node.inputs] if isinstance(node, _ELEMENTWISE) else [[]]
    return [node, *(found for source in sources for found in source)] if all(sources) else []
