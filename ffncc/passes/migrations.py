"""Expands integer formats that only stored graphs have into nodes that every backend knows."""

import numpy as np

from ffncc.ir import Concat, MatMul, Node, Pointwise, Quantize, Reduce, Rotate, Slice, Weight
from ffncc.ir.numbers import Int8Unsigned
from ffncc.ir.precision import Format
from ffncc.ir.rotation import hadamard


def ungroup(node: Node) -> tuple[Node, str] | None:
    """Expands integers that have a scale for each group of a row."""
    match node:
        case MatMul(x, Weight(format=Format(group=group)) as w) if group:
            return MatMul(x, Weight(w.name, w.dense())), f"{w.name} as float32"
        case Quantize(x, Format(group=group) as format) if group:
            parts = (Slice(x, start, min(start + group, x.width)) for start in range(0, x.width, group))
            return Concat(tuple(_rounded(part, format.levels) for part in parts)), f"{format} spelt out"
    return None


def spell_out_bytes(node: Node) -> tuple[Node, str] | None:
    """Expands the unsigned 8-bit integers of an ONNX export."""
    match node:
        case MatMul(x, Weight(number=Int8Unsigned()) as w):
            return MatMul(x, Weight(w.name, w.dense())), f"{w.name} as float32"
        case Quantize(x, Format(number=Int8Unsigned(largest=levels)) as format):
            return _rounded(_rotated(x) if isinstance(x, Rotate) else x, levels), f"{format} spelt out"
    return None


def _rotated(node: Rotate) -> Node:
    """Expands a rotation into matmuls, since a kernel rotates only on the way to its own integers."""
    x, size = node.x, node.size
    runs = [Slice(x, start, min(start + size, x.width)) for start in range(0, x.width, size)]
    experts = (x.route.experts,) if x.route else ()
    matrices = {
        width: Weight("hadamard", np.broadcast_to(hadamard(size)[:, :width], (*experts, size, width)))
        for width in {run.width for run in runs}
    }
    return Concat(tuple(MatMul(run, matrices[run.width]) for run in runs))


def _rounded(x: Node, levels: int) -> Node:
    step = Pointwise("divide", (Reduce(Pointwise("abs", (x,)), "max"), levels))
    integers = Pointwise("round", (Pointwise("divide", (x, Pointwise("where", (step, step, 1.0)))),))
    return Pointwise("multiply", (integers, step))
