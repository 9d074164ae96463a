"""The guard of a block in a whole model, which redoes a token whose rounding is far noisier than usual.

The whole model was checked on ordinary tokens, so a token needs no estimate of its error, only a comparison
with those. A rounded row's noise is known from its scale, and so this costs no pass over a hidden layer.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ffncc import ir
from ffncc.ir import Array, Graph, Guard, Node, Weight
from ffncc.passes.quantize import Rounding
from ffncc.passes.slopes import apply

HEADROOM = 3  # times as large as the noisiest ordinary tokens' noise, which a token's may be
_NOISIEST = 0.995  # the quantile of those
# A model gives a few tokens massive values, and takes them away in a later layer. Their errors stay, so a
# token with this many times the median noise is not ordinary, however common it is.
_MASSIVE = 20
_CEILING = 4  # For the same reason a norm's input counts as at most so many times its median size.
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, eq=False)
class UsualTokens:
    """Sample rows of a matmul's input, and the squared size of each at the norm that its products reach."""

    rows: Array
    sizes: Array | None


def following_norm(graph: Graph, node: Node) -> ir.Norm | None:
    """The norm that `node` is added into. It magnifies the errors of a token that is small there."""
    for reader in graph.readers[node]:
        if isinstance(reader, ir.Norm):
            return reader
        if isinstance(reader, ir.Bias | ir.Scale | ir.Residual) and (norm := following_norm(graph, reader)):
            return norm
    return None


def guarded(lossy: Graph, watched: Mapping[Rounding, UsualTokens], exact: Graph) -> Graph:
    """`lossy` with a guard on the roundings that are `watched`. It redoes a token with `exact`."""
    matmuls = {node.w.name: node for node in lossy.nodes if isinstance(node, ir.MatMul)}
    risks = [_risk(lossy, matmuls[each.matrices[0]], each, usual) for each, usual in watched.items()]
    return lossy.guarded(Guard(functools.reduce(functools.partial(apply, "maximum"), risks), exact, 0))


def _risk(graph: Graph, matmul: ir.MatMul, rounding: Rounding, usual: UsualTokens) -> Node:
    """A token's noise variance at `matmul`, as a share of the most that it may have."""
    x, name, rows = matmul.x, f"{matmul.w.name}.guard", usual.rows.astype(np.float32)

    def constant(role: str, value: float) -> Weight:
        shape = (x.route.experts, 1) if x.route else (1,)
        return Weight(f"{name}_{role}", np.full(shape, np.clip(value, 0, _FLOAT32.max), np.float32))

    noise: Node
    if isinstance(x, ir.Quantize) and x.format.is_integer:
        noise, steps = ir.Noise(x, constant("ratio", 0)), x.format.steps(rounding.rotated_inputs(rows))
        variances = np.square(steps[:, 0], dtype=np.float64) / 12
    else:
        noise = _squared_size(x.x if isinstance(x, ir.Quantize) else x)
        variances = np.square(rows, dtype=np.float64).sum(axis=-1)
    if usual.sizes is not None and (norm := following_norm(graph, matmul)):
        ceiling = _CEILING**2 * float(np.median(usual.sizes))
        noise = apply("divide", noise, apply("minimum", _squared_size(norm.x), constant("ceiling", ceiling)))
        variances = variances / np.maximum(np.minimum(usual.sizes, ceiling), _FLOAT32.tiny)
    ordinary = variances[variances <= _MASSIVE**2 * np.median(variances)]
    most = HEADROOM**2 * float(np.quantile(ordinary, _NOISIEST))
    risk = ir.Scale(noise, constant("factor", 1 / max(most, float(_FLOAT32.tiny))))
    return ir.Combine(risk, squares=True) if x.route else risk


def _squared_size(x: Node) -> Node:
    return ir.Reduce(apply("multiply", x, x), "sum")
