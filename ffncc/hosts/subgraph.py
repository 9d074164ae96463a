"""The subgraphs that a host cuts from a model for the planner, with the sample's tokens at each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.hosts.outputs import Padding
from ffncc.ir import Array, Graph
from ffncc.support.options import Options

Rows = dict[str, Array]  # by the name of each input

# A subgraph is calibrated on so many of its tokens, and checked on fewer, among them the largest.
_CALIBRATED, _CHECKED, _LARGEST = 1536, 256, 4
_FEWEST = MIN_TOKENS // 4  # that differ. Half of a short sample is held out.


@dataclass(eq=False)
class Subgraph:
    """A graph that a host cut from its model, with the sample's tokens that reached it.

    `graph` may be a view of the host's memory, which no kernel keeps. It is built inside `scope`.
    """

    graph: Graph
    options: Options  # the whole model's, with the target of this subgraph's device
    scope: Callable[[], AbstractContextManager[object]] = nullcontext
    decodes: bool = True  # whether the model may ever run on one token at a time
    tokens: int = 0  # how many it has met
    _tables: list[Array] = field(default_factory=list)

    def record(self, *inputs: Array, padding: Padding | None = None) -> None:
        """Takes the inputs of one call on the sample, in the graph's order. Their leading axes broadcast."""
        leading = np.broadcast_shapes(*(x.shape[:-1] for x in inputs))
        columns = [np.broadcast_to(x, (*leading, x.shape[-1])) for x in inputs]
        table = np.concatenate(columns, axis=-1, dtype=np.float32)
        table = table.reshape(-1, table.shape[-1])
        if padding and (real := padding.real.ravel()).size == len(table):
            # The kernel will meet padding too, but that must not crowd the real tokens out of its plan.
            spare = np.random.default_rng(0).permutation(np.flatnonzero(~real))[: real.sum() // 4]
            table = table[np.union1d(np.flatnonzero(real), spare)]
        table = table[np.isfinite(table).all(axis=-1)]  # A sequence that is all padding may be NaN.
        self.tokens += len(table)
        self._tables.append(_thinned(table, _CALIBRATED))

    def rows(self, thinned: bool = True) -> Rows | None:
        """The recorded tokens, or with `thinned` a few of them. None if too few differ to plan on."""
        if not self.tokens:
            return None
        self._tables = [table := _thinned(np.concatenate(self._tables), _CALIBRATED)]
        inputs = self.graph.ports.inputs
        starts = np.cumsum(list(inputs.values())[:-1], dtype=int)
        columns = np.split(_thinned(table, _CHECKED) if thinned else table, starts, axis=-1)
        if len({row.tobytes() for row in columns[0]}) < _FEWEST:
            return None
        return dict(zip(inputs, map(np.ascontiguousarray, columns), strict=True))

    def reference(self) -> Reference:
        """What its kernel is checked against: its recorded tokens, or else the probes."""
        rows = self.rows()
        return Reference(self.graph, *rows.values(), label="sample") if rows else Reference(self.graph)


def _thinned(table: Array, most: int) -> Array:
    if len(table) <= most:
        return table
    largest = np.argsort(np.abs(table).max(axis=-1))[-_LARGEST:]
    # Drawn at random, since an even stride could meet the same position of every sequence.
    others = np.random.default_rng(0).choice(len(table), most - _LARGEST, replace=False)
    return table[np.union1d(largest, others)]
