"""The hidden units as key–value memories (Geva and others 2021, arXiv:2012.14913).

A unit's row of the first matrix is its key, and its column of the last is its value. It fires when its
activation's input is positive, and what it recalls is its value times its hidden number.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.ir import Activation, Array, Graph, MatMul, Node, Weight
from ffncc.ir.reference import trace

_LISTED_UNITS, _LISTED_WORDS = 10, 6
_MOST_OF_THE_RECALL = 0.9


@dataclass(frozen=True)
class Unit:
    """One hidden unit's statistics on the sample."""

    name: str
    firing: float  # the share of tokens
    recall: float  # its mean share of a token's squared recall
    words: list[str]  # that fire it, strongest first


@dataclass(frozen=True)
class Memories:
    """The statistics of a block's hidden units on the sample."""

    count: int
    firing: float  # the mean share of the units that a token reaches
    zero: float  # the share of hidden numbers that are exactly 0
    silent: int  # units that no token fires
    concentration: Array
    most_often: list[Unit]
    most_strongly: list[Unit]

    @property
    def enough(self) -> int:
        """How many of a token's strongest units carry most of its recall."""
        return min(int(np.sum(self.concentration < _MOST_OF_THE_RECALL)) + 1, len(self.concentration))


def study(reference: Reference, words: Sequence[str] = ()) -> Memories | None:
    """Measures the hidden units, or gives None if the block has none. `words` has each token's text."""
    graph = reference.graph
    layers = [
        (node, down)
        for node in graph.nodes
        if isinstance(node, Activation) and (down := _next_matmul(graph, node))
    ]
    if not layers:
        return None
    activation, down = max(layers, key=lambda layer: layer[1].w.values.size)
    values = trace(graph, *reference.rows, dtype=np.float32)
    tokens, width, lengths = reference.tokens, down.x.width, _value_lengths(down.w)
    experts = values[down.route] if down.route else np.zeros((tokens, 1), int)
    units = (experts[..., None] * width + np.arange(width)).reshape(tokens, -1)
    hidden, fires = values[down.x].reshape(tokens, -1), values[activation.x].reshape(tokens, -1) > 0
    recall = np.square(hidden * lengths[units])
    recall /= np.maximum(recall.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    rates, strengths = (np.bincount(units.ravel(), v.ravel(), len(lengths)) / tokens for v in (fires, recall))

    def triggers(unit: int) -> list[str]:
        rows, places = np.nonzero((units == unit) & fires) if words else np.empty((2, 0), int)
        strongest = rows[np.argsort(-np.abs(hidden[rows, places]), kind="stable")]
        return list(dict.fromkeys(words[row] for row in strongest))[:_LISTED_WORDS]

    def ranked(scores: Array) -> list[Unit]:
        best = np.lexsort((-strengths, -scores))[:_LISTED_UNITS]
        names = [f"{unit % width} of expert {unit // width}" if down.route else str(unit) for unit in best]
        return [
            Unit(name, rates[unit], strengths[unit], triggers(unit))
            for name, unit in zip(names, best, strict=True)
        ]

    return Memories(
        count=len(lengths),
        firing=float(fires.mean()),
        zero=float(np.mean(hidden == 0)),
        silent=int(np.sum(rates == 0)),
        concentration=np.sort(recall)[:, ::-1].cumsum(axis=1).mean(axis=0),
        most_often=ranked(rates),
        most_strongly=ranked(strengths),
    )


def _next_matmul(graph: Graph, start: Node) -> MatMul | None:
    readers = graph.readers[start]
    while readers and not isinstance(readers[0], MatMul):
        readers = graph.readers[readers[0]]
    return next((node for node in readers if isinstance(node, MatMul) and node.x.width == start.width), None)


def _value_lengths(down: Weight) -> Array:
    matrices = (down.dense(np.float64, expert) for expert in np.ndindex(down.shape[:-2]))
    return np.concatenate([np.linalg.norm(matrix, axis=0) for matrix in matrices])
