"""`ffncc.trace` makes a graph from a Python function, and checks it against that function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.frontends.tracing.function import read_function
from ffncc.ir import Graph
from ffncc.ir.probes import probes
from ffncc.support.arrays import side_by_side
from ffncc.support.errors import AccuracyError, InputError

# The graph holds float32 weights, and exact activations where the function has rounded constants.
_TOLERANCE = 1e-5


def trace(function: Callable[..., Any], /, **widths: int) -> Graph:
    """Traces a NumPy function, or a PyTorch module or function, to a graph, given each input's width.

    The function treats each token alone, and returns an array or a tuple of them. The graph holds its own
    copy of the weights.
    """
    own = read_function(function, widths)
    graph = own.graph()
    # Some functions take only positive tokens.
    rows = [np.concatenate([tokens, np.abs(tokens)]) for tokens in probes(graph.ports)]
    y, reference = side_by_side(own.run(*rows)), Reference(graph, *rows)
    # Where a spelling overflows, the named activation still has a value.
    tokens = np.flatnonzero(np.isfinite(y).all(axis=-1))
    if not len(tokens):
        raise InputError(f"{own.place}: gives NaN or infinity for every token tried, so it cannot be checked")
    if not (result := reference.measure(y[tokens], _TOLERANCE, tokens)).ok:
        raise AccuracyError(
            f"{own.place}: the traced graph differs from the function by {result.error:.1e} in float64. "
            "Is it random, does it keep state, or does it take another path for real arrays?"
        )
    return graph
