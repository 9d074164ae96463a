"""Keep a matrix in 16 bits when that loses nothing: it halves the bytes that a small batch waits for."""

import numpy as np

from ffncc.ir import BFLOAT16, MatMul, Node, Weight


def narrow_weights(node: Node) -> tuple[Node, str] | None:
    if not isinstance(node, MatMul) or node.w.values.dtype != np.float32:
        return None
    values = node.w.values
    for dtype in (BFLOAT16, np.dtype(np.float16)):
        with np.errstate(over="ignore"):
            if all(
                np.array_equal(values[s].astype(dtype).astype(np.float32), values[s]) for s in node.w.slabs()
            ):
                return MatMul(node.x, Weight(node.w.name, values.astype(dtype))), f"{node.w.name} as {dtype}"
    return None
