"""Merges two matmuls with no activation between them: w2 (w1 x + b1) = (w2 w1) x + w2 b1."""

import numpy as np

from ffncc.ir import Activation, Array, Bias, MatMul, Node, Weight


def drop_identity(node: Node) -> tuple[Node, str] | None:
    if isinstance(node, Activation) and node.function == "identity":
        return node.x, "identity removed"
    return None


def collapse(node: Node) -> tuple[Node, str] | None:
    """Merges matmuls or biases, if the result has fewer weights and float32 can hold it."""
    match node:
        case MatMul(MatMul(x, first), second):
            bias = None
        case MatMul(Bias(MatMul(x, first), bias), second):
            pass
        case Bias(Bias(x, first), second):
            total = _float32(
                f"{first.name.partition('_plus_')[0]}_plus_{second.name}", _wide(first) + _wide(second)
            )
            return (Bias(x, total), f"{first.name} and {second.name} added") if total else None
        case _:
            return None
    if x.width * node.width >= first.shape[-2] * (x.width + node.width):
        return None
    outer = _wide(second)
    product = _float32(f"{second.name}.{first.name}", outer @ _wide(first))
    offset = bias and _float32(f"{second.name}.{bias.name}", (outer @ _wide(bias)[..., None])[..., 0])
    if not product or (bias and not offset):
        return None
    merged = MatMul(x, product)
    return Bias(merged, offset) if offset else merged, f"{first.name} and {second.name} into one matrix"


def _wide(weight: Weight) -> Array:
    return weight.dense(np.float64)


def _float32(name: str, values: Array) -> Weight | None:
    limits, largest = np.finfo(np.float32), np.abs(values).max()
    fits = largest == 0 or limits.tiny / limits.eps < largest < limits.max
    return Weight(name, values.astype(np.float32)) if fits else None
