"""Quick estimates of the error that each precision would cause at each matmul.

They only rank plans and rule out hopeless ones. A plan that is kept has been run and measured.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.compiler.check import token_errors
from ffncc.ir import Array, Graph, MatMul, Node, Pointwise, Precision, Route
from ffncc.ir.reference import outputs_of
from ffncc.ir.walk import walk
from ffncc.passes.quantize import Rounding, precision_of

Site = tuple[MatMul, ...]  # matmuls that read one input and are rounded alike

_SMALLEST_SHARE = 0.005  # Less of the arithmetic than this is not worth any error.
_ROWS = 96  # A matrix's rounding noise is judged on so many of its rows.
_MANY_ROWS = 512
_FLOOR, _LOW_FLOOR = 0.5, 0.2  # of a channel's size, as a share of a typical one's
_RMS_PER_MEAN = 1.25  # for the size of Gaussian noise
_NUDGE = 1e-3  # Small enough to pass through a block linearly, and far above float32's rounding.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A rounding of one site, and its estimated errors."""

    rounding: Rounding
    errors: Array  # of each token's worst output, if nothing else were rounded


def find_sites(graph: Graph) -> list[Site]:
    """The matmuls that may be rounded. Before a router or a comparison none is: a near tie would flip."""
    jumps = (n for n in graph.nodes if isinstance(n, Route) or (isinstance(n, Pointwise) and n.jumps))
    fixed, names = set(walk(jumps)), Counter(matmul.w.name for matmul in graph.matmuls)
    if any(precision_of(matmul) != Precision() for matmul in graph.matmuls):
        return []
    sites = defaultdict(list)
    for matmul in graph.matmuls:
        if matmul not in fixed and names[matmul.w.name] == 1:
            sites[matmul.x].append(matmul)
    least = _SMALLEST_SHARE * graph.flops_per_token
    return [tuple(site) for site in sites.values() if sum(m.flops_per_token for m in site) >= least]


def estimate(
    graph: Graph, values: dict[Node, Array], site: Site, precisions: Sequence[Precision]
) -> list[Estimate]:
    """Estimates a site's errors in each precision, from `values`: a float32 trace on calibration tokens."""
    x = values[site[0].x].reshape(-1, site[0].x.width)
    rows = _site_rows(site)
    with np.errstate(all="ignore"):
        gain, exact = _gain(graph, values, site), x @ rows.T
        rounding = Rounding(tuple(matmul.w.name for matmul in site), Precision(), _balance(x, rows))

        def errors(precision: Precision) -> Array:
            plain = dataclasses.replace(rounding, precision=precision)
            a, b = plain.rotated_inputs(x), plain.rotated_weights(rows)
            a = precision.inputs.round(a) if precision.inputs else a
            b = precision.weights.round(b, weights=True) if precision.weights else b
            # A mean, because one outlier among so few rows would swamp a root mean square.
            noise = _RMS_PER_MEAN * np.abs(a @ b.T - exact).reshape(len(gain), -1).mean(axis=1)
            return np.asarray(np.nan_to_num(gain * noise, nan=0, posinf=1e9))

        def compensating(precision: Precision) -> Rounding:
            # At 8 bits it would not pay: a block is judged by its worst token, whatever the sample.
            is_coarse = precision.weights and precision.weights.number.bits < 8
            return dataclasses.replace(rounding, precision=precision, tokens=x if is_coarse else None)

        return [Estimate(compensating(precision), errors(precision)) for precision in precisions]


def balance_of(site: Site, x: Array) -> Array:
    """The factors that balance a site's weights against `x`, which is many rows of its input."""
    return _balance(x, _site_rows(site, _MANY_ROWS), _LOW_FLOOR)


def _site_rows(site: Site, count: int = _ROWS) -> Array:
    outputs = sum(matmul.width for matmul in site)
    return np.concatenate([_some_rows(matmul, 1 + count * matmul.width // outputs) for matmul in site])


def _rms(values: Array, axis: int = -1) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=axis)))


def _some_rows(matmul: MatMul, count: int) -> Array:
    chosen = np.random.default_rng(0).permutation(matmul.w.values.size // matmul.x.width)[:count]
    return np.asarray(matmul.w.values[np.unravel_index(chosen, matmul.w.shape[:-1])], np.float32)


def _gain(graph: Graph, values: dict[Node, Array], site: Site) -> Array:
    """Each token's output error for each unit of noise in the site's products."""
    tokens, rng = len(values[graph.outputs[0]]), np.random.default_rng(0)
    given = {node: values[node] for node in (*graph.inputs.values(), *walk(site[0].x))}
    size = _NUDGE * _rms(values[site[0]].reshape(tokens, -1))
    for matmul in site:
        noise = rng.standard_normal(values[matmul].shape, np.float32)
        given[matmul] = values[matmul] + (noise.T * size.astype(np.float32)).T
    moved = outputs_of(graph, dtype=np.float32, given=given)
    errors = [token_errors(y, values[node]) for y, node in zip(moved, graph.outputs, strict=True)]
    return np.asarray(np.max(errors, axis=0) / np.where(size > 0, size, np.inf))


def _balance(x: Array, rows: Array, floor: float = _FLOOR) -> Array:
    """Returns factors that make each channel as large in the input as in the weights, which rounds best."""
    # Each token counts the same, or the first token of a text would decide everything.
    magnitudes = _rms(np.nan_to_num(x / np.maximum(_rms(x), np.finfo(np.float32).tiny)[:, None]), axis=0)
    return np.asarray(np.sqrt(_floored(magnitudes, floor) / _floored(_rms(rows, axis=0), floor)), np.float32)


def _floored(sizes: Array, floor: float) -> Array:
    """Sizes relative to a typical one, and never far below it: a small channel may be large elsewhere."""
    typical = np.quantile(sizes, 0.75) or sizes.max() or 1
    return np.asarray(np.hypot(sizes / typical, floor))
