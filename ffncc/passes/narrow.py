"""Keep a matrix in 16 bits when that loses nothing: it halves the bytes that a small batch waits for."""

import numpy as np

from ffncc.ir import BFLOAT16, Graph, MatMul, Weight
from ffncc.passes.driver import Changed


def narrow_weights(graph: Graph) -> Changed:
    matrices = dict.fromkeys(node.w for node in graph.nodes if isinstance(node, MatMul))
    narrow = {weight: narrowed for weight in matrices if (narrowed := _narrowed(weight))}
    graph = graph.mapped(
        lambda _, node: (
            MatMul(node.x, narrow[node.w]) if isinstance(node, MatMul) and node.w in narrow else node
        )
    )
    return graph, tuple(f"{weight.name} as {weight.storage}" for weight in narrow.values())


def _narrowed(weight: Weight) -> Weight | None:
    values, slabs = weight.values, weight.slabs()
    for dtype in (BFLOAT16, np.dtype(np.float16)) if values.dtype == np.float32 and not weight.format else ():
        with np.errstate(over="ignore"):
            if all(np.array_equal(values[s].astype(dtype).astype(np.float32), values[s]) for s in slabs):
                return Weight(weight.name, values.astype(dtype))
    return None
