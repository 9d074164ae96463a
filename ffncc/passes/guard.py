"""Adds nodes that estimate each token's error while the block runs, so that a risky token can be redone.

Rounding is taken to be noise. Each value carries the variance of its channels as a few terms, which
pointwise nodes multiply by their slopes. A matmul or a norm mixes channels, and sums its input's terms
into one number for each token. All of this takes work in proportion to the widths, not to the weights.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ffncc import ir
from ffncc.ir import Array, Graph, Guard, Node, Weight
from ffncc.ir.numbers import Float
from ffncc.passes.driver import Changed
from ffncc.passes.matrices import most_gain, rounding_errors, sums_of_squares
from ffncc.passes.quantize import Rounding, precision_of
from ffncc.passes.slopes import GATES, Slope, absolute_error, apply, product, slopes

_LARGEST = float(np.finfo(np.float32).max)
# Outputs so small that their squares vanish are always redone.
_LEAST_VARIANCE = 1e-34
_MOST_TERMS = 4
# Noise in many channels averages out. The noisiest channel's does not, so its variance counts this many
# times more: alone, it is then covered to over four deviations.
_WORST_CHANNEL = 11
# Nor does noise along a matrix's strongest direction. With the least margin, these cover five deviations.
_STRONGEST_DIRECTION, _REST = 15, 0.6
_ACTIVE_DIRECTION = 30  # Through active units, that direction is up to twice as strong as their share says.
_NEGLIGIBLE = 0.01
# Noise can lift a value over a ReLU's kink from this many deviations below it.
_KINK_DEVIATIONS = 4
_GATE_DEVIATIONS = 2  # A smooth gate's mean slope, over a rise of four, is about that halfway.


@dataclass(frozen=True, eq=False)
class _Term:
    """One term of a channel's variance: `scalar` × (`slope` × `spread`)². None stands for 1.

    `scalar` has one number for each token, `slope` one for each token and channel, and `spread` is fixed.
    """

    scalar: Node | None
    slope: Node | None
    spread: Array


# By where the noise arose. Noise from one place that arrives by two paths may add up in full.
Variance = dict[Hashable, _Term]


def squared_error(exact: Graph, lossy: Graph, roundings: Sequence[Rounding]) -> Node | None:
    """Returns a node that estimates the worst output's squared error. `lossy` is `exact`, rounded."""
    return _Estimator(exact, _lossy_counterparts(exact, lossy), roundings).worst()


def add_guard(squares: Node, margin: float, exact: Graph, tolerance: float) -> Callable[[Graph], Changed]:
    factor = Weight("guard.margin", np.full(1, min((margin / tolerance) ** 2, _LARGEST), np.float32))
    guard = Guard(ir.Scale(squares, factor), exact, tolerance)
    return lambda graph: (
        graph.guarded(guard),
        (f"redo a token whose estimate times {margin:.2f} is past {tolerance:g}",),
    )


def _lossy_counterparts(exact: Graph, lossy: Graph) -> dict[Node, Node]:
    """Maps each node of `exact` to its copy in `lossy`. They differ only in forms, and before matmuls."""
    counterparts = dict(zip(exact.outputs, lossy.outputs, strict=True))
    for node in reversed(exact.nodes):
        sources = counterparts.setdefault(node, node).inputs
        if isinstance(node, ir.MatMul):
            source = sources[0].inputs[0] if isinstance(sources[0], ir.Quantize) else sources[0]
            sources = source.x.inputs if isinstance(source, ir.Rotate) else (source,)
        counterparts.update(zip(node.inputs, sources, strict=True))
    return counterparts


class _Estimator:
    """Carries each value's variance through a graph, and makes the nodes that compute it."""

    def __init__(self, graph: Graph, lossy: Mapping[Node, Node], roundings: Sequence[Rounding]) -> None:
        self.graph, self.lossy = graph, lossy
        self.roundings = {name: rounding for rounding in roundings for name in rounding.matrices}
        self.nonlinear: set[Node] = set()  # values whose channels meet a slope before they are mixed
        self.importance: dict[Node, Array] = {}
        self.columns: dict[Node, Array] = {}
        self._weigh_channels()
        self.variances: dict[Node, Variance] = {}
        self.passed: dict[_Term, Node] = {}  # what `_total` found its channels to sum to, without `scalar`
        self.vectors = 0

    def worst(self) -> Node | None:
        for node in self.graph.nodes:
            variance = self._variance(node)
            too_many = len(variance) > _MOST_TERMS
            self.variances[node] = self._flattened(node, variance) if too_many else variance
        worst = None
        for output in dict.fromkeys(self.graph.outputs):
            if variance := self.variances[output]:
                y = self.lossy[output]
                size = apply("minimum", ir.Reduce(apply("multiply", y, y), "sum"), _LARGEST)
                total = self._sum([self._total(output, variance, np.ones(1)), _LEAST_VARIANCE])
                error = apply("divide", self._operand(size, total), size)
                worst = apply("maximum", worst, error) if worst else error
        return worst

    def _weigh_channels(self) -> None:
        """Works out from the weights how much each channel's variance counts at the outputs."""
        outputs = set(self.graph.outputs)
        for node in reversed(self.graph.nodes):
            own = self.importance.get(node, np.zeros(node.width)) + (node in outputs)
            own = self.importance[node] = own / (own.mean() or 1) + 1e-6
            if isinstance(node, ir.MatMul):
                self.columns[node] = sums_of_squares(node.w, own)
                own = self.columns[node].reshape(-1, node.x.width).mean(axis=0)
            elif isinstance(node, ir.Norm | ir.Scale):
                own = own * np.square(_gain(node)).reshape(-1, node.width).mean(axis=0)
            if isinstance(node, ir.Activation | ir.Multiply) or (
                node in self.nonlinear and isinstance(node, ir.Bias)
            ):
                self.nonlinear.update(node.inputs)
            for source in node.inputs:
                share = own / (own.mean() or 1) if len(own) == source.width else np.ones(source.width)
                self.importance[source] = self.importance.get(source, 0) + share

    def _variance(self, node: Node) -> Variance:
        incoming = self.variances[node.inputs[0]] if node.inputs else {}
        match node:
            case ir.Input() | ir.Route():
                return {}
            case ir.MatMul():
                return self._product(node, incoming)
            case ir.Scale():
                return {at: replace(t, spread=t.spread * np.abs(_gain(node))) for at, t in incoming.items()}
            case ir.Activation(function="relu"):
                return {at: self._rectified(self.lossy[node.x], term) for at, term in incoming.items()}
            case ir.Slice():
                return {at: self._sliced(node, term) for at, term in incoming.items()}
            case ir.Concat():
                return self._joined(node)
            case ir.Norm() | ir.Reduce() | ir.Dispatch() | ir.Combine():
                return self._mixed(node, incoming) if incoming else {}
        variance: Variance = {}
        if any(self.variances[source] for source in node.inputs):
            for place, factors in slopes(self._at_its_steepest(node, incoming)):
                for at, term in self.variances[_source(node, place)].items():
                    term = functools.reduce(_steepened, factors, term)
                    variance[at] = _added(variance[at], term) if at in variance else term
        if error := absolute_error(node, self.lossy[node]):
            variance[node] = _Term(None, None, np.full(node.width, error))
        return variance

    def _product(self, node: ir.MatMul, incoming: Variance) -> Variance:
        importance, rounded = self.importance[node], self.lossy[node]
        rounding = self.roundings.get(node.w.name)
        assert isinstance(rounded, ir.MatMul)
        totals = [self._total(node.x, incoming, self.columns[node])] if incoming else []
        if rounding and rounding.rotates:
            rows, errors = sums_of_squares(rounded.w, None), rounding_errors(node.w, rounded.w, rounding)
            weighed = (rows * importance).sum(axis=-1, keepdims=True)
            ratios = (errors * importance).sum(axis=-1, keepdims=True) / (weighed + 1e-300)
            gain = weighed
            if node not in self.nonlinear:
                by_channel = weighed + _WORST_CHANNEL * (rows * importance).max(axis=-1, keepdims=True)
                by_direction = _REST * weighed + _STRONGEST_DIRECTION * most_gain([rounded.w], importance)
                gain = np.maximum(by_channel, by_direction)
            totals.append(self._times(ir.Noise(rounded.x, self._vector(rounded.x, 1, ratios)), gain))
        else:
            rows = sums_of_squares(node.w, None) if totals or rounding else np.ones(1)
            if rounding:
                weights = rounded.w.format if rounded.w.number is not node.w.number else None
                formats = precision_of(rounded).inputs, weights
                noise = math.hypot(*(f.number.noise for f in formats if f and isinstance(f.number, Float)))
                own: Variance = {node: _Term(None, self.lossy[node.x], np.full(1, noise))}
                totals.append(self._total(node.x, own, self.columns[node]))
        if correlated := self._correlated_noise(node, incoming):
            total = self._operand(correlated, self._sum(totals))
            totals = [apply("maximum", total, apply("add", correlated, apply("multiply", total, _REST)))]
        return self._spread_over(node, totals, rows)

    def _correlated_noise(self, down: ir.MatMul, incoming: Variance) -> Node | None:
        """Estimates the input noise that similar active hidden units share, which adds up in full."""
        if not isinstance(down.x, ir.Activation) or down.x.function not in ("relu", *GATES):
            return None
        up = down.x.x.x if isinstance(down.x.x, ir.Bias) else down.x.x
        if not isinstance(up, ir.MatMul) or (term := incoming.get(up)) not in self.passed or not term:
            return None
        rounded = self.lossy[up]
        assert isinstance(rounded, ir.MatMul)
        inputs = precision_of(rounded).inputs
        finer = (inputs.number.bits if inputs else 32) - rounded.w.number.bits
        # Only the input's noise is shared, since each unit's weights round on their own.
        shared = 1 if self.variances[up.x] else 1 / (1 + 4.0**finer)
        if shared < _NEGLIGIBLE:
            return None

        def all_active(variances: Array) -> Array:
            return np.asarray((variances * self.columns[down]).sum(axis=-1, keepdims=True) + 1e-150)

        # Through a norm's divisor, even a channel of no importance moves all the others.
        importance = np.maximum(self.importance[down], 1)
        strongest = most_gain([rounded.w, down.w], importance) / all_active(sums_of_squares(rounded.w, None))
        # That direction's part of the noise grows with the share of the units that are active.
        growth = _ACTIVE_DIRECTION * shared * strongest / all_active(np.square(self.variances[up][up].spread))
        passed = self.passed[term]
        return product(term.scalar, apply("multiply", passed, self._times(passed, growth)))

    def _spread_over(self, node: Node, totals: Sequence[Node | float], profile: Array) -> Variance:
        """Returns one term shaped like `profile`, whose variances add up, by importance, to the totals."""
        if not totals:
            return {}
        profile = profile / ((profile * self.importance[node]).sum(axis=-1, keepdims=True) + 1e-300)
        total = self._sum(totals)
        if isinstance(total, Node):
            return {node: _Term(total, None, np.sqrt(profile))}
        return {node: _Term(None, None, np.sqrt(profile * total))}

    def _flattened(self, node: Node, variance: Variance) -> Variance:
        total = self._total(node, variance, self.importance[node])
        return self._spread_over(node, [total], np.ones(node.width))

    def _mixed(self, node: ir.Norm | ir.Reduce | ir.Dispatch | ir.Combine, incoming: Variance) -> Variance:
        profile = np.square(_gain(node)) if isinstance(node, ir.Norm) else np.ones(node.width)
        total = self._total(node.x, incoming, profile * self.importance[node])
        lossy = self.lossy[node]
        match lossy:
            case ir.Norm(x, kind, eps):
                centred = apply("subtract", x, _mean(x)) if kind == "layer" else x
                size = apply("add", _mean(apply("multiply", centred, centred)), eps)
                total = apply("divide", self._operand(size, total), size)
            case ir.Dispatch(choice=choice) if isinstance(total, Node):
                total = ir.Dispatch(total, choice)
            case ir.Combine(x):
                first = ir.Slice(x, 0, 1)
                each = self._operand(first, total)
                total = ir.Combine(
                    each if isinstance(each, Node) else apply("where", first, each, each), True
                )
        return self._spread_over(node, [total], profile)

    def _at_its_steepest(self, node: Node, incoming: Variance) -> Node:
        """Moves a gate's input up by its noise, since a gate that noise has closed would hide that noise."""
        lossy = self.lossy[node]
        if not isinstance(lossy, ir.Activation) or lossy.function not in GATES:
            return lossy
        x = lossy.x
        for term in incoming.values():
            if term.scalar and not term.slope:
                spread = self._vector(x, x.width, _GATE_DEVIATIONS * term.spread)
                x = apply("add", x, apply("multiply", apply("sqrt", term.scalar), spread))
        return replace(lossy, x=x)

    def _rectified(self, x: Node, term: _Term) -> _Term:
        """Passes a term through a ReLU. Most units of a trained layer lie far below 0, and pass no noise."""
        if term.slope or not term.scalar:
            return term
        depth = self._times(x, 1 / (_KINK_DEVIATIONS * term.spread + 1e-300) * np.ones(x.width))
        depth = apply("multiply", depth, apply("divide", 1.0, apply("sqrt", term.scalar)))
        return replace(term, slope=ir.Clip(apply("add", depth, 1.0), 0, 1))

    def _sliced(self, node: ir.Slice, term: _Term) -> _Term:
        whole = np.broadcast_to(term.spread, (*term.spread.shape[:-1], node.x.width))
        slope = replace(node, x=term.slope) if term.slope and term.slope.width > 1 else term.slope
        return _Term(term.scalar, slope, whole[..., node.channels])

    def _joined(self, node: ir.Concat) -> Variance:
        totals, start = [], 0
        for part in node.parts:
            if variance := self.variances[part]:
                totals.append(self._total(part, variance, self.importance[node][start : start + part.width]))
            start += part.width
        return self._spread_over(node, totals, np.ones(node.width))

    def _total(self, node: Node, variance: Variance, weights: Array) -> Node | float:
        """The sum over the channels of `node` of their variances times `weights`."""
        totals: list[Node | float] = []
        for term in variance.values():
            fixed = np.square(term.spread) * weights * np.ones(node.width)
            square = term.slope and apply("multiply", term.slope, term.slope)
            if square and square.width > 1:
                each = self._times(square, fixed)
                worst = apply("multiply", ir.Reduce(each, "max"), _WORST_CHANNEL)
                self.passed[term] = ir.Reduce(each, "sum")
                totals.append(product(term.scalar, apply("add", self.passed[term], worst)))
            elif scalar := product(term.scalar, square) if square else term.scalar:
                totals.append(self._times(scalar, fixed.sum(axis=-1, keepdims=True)))
            else:
                totals.append(float(fixed.sum(axis=-1).max()))
        return self._sum(totals)

    def _sum(self, parts: Sequence[Node | float]) -> Node | float:
        nodes = [part for part in parts if isinstance(part, Node)]
        fixed = [part for part in parts if not isinstance(part, Node)]
        if not nodes:
            return sum(fixed)
        total = functools.reduce(functools.partial(apply, "add"), nodes)
        return ir.Bias(total, self._vector(total, 1, np.array(sum(fixed)))) if fixed else total

    def _operand(self, beside: Node, total: Node | float) -> Node | Weight:
        return total if isinstance(total, Node) else self._vector(beside, 1, np.array(total))

    def _times(self, node: Node, fixed: Array) -> Node:
        return ir.Scale(node, self._vector(node, node.width, fixed))

    def _vector(self, beside: Node, width: int, values: Array) -> Weight:
        """Makes a weight of `values`, even of one number, so that equal layers share one build."""
        self.vectors += 1
        shape = (beside.route.experts, width) if beside.route else (width,)
        if values.ndim > len(shape):
            values = values.max(axis=0)
        finite = np.broadcast_to(values.clip(max=_LARGEST), shape)
        return Weight(f"guard.{self.vectors}", finite.astype(np.float32))


def _steepened(term: _Term, slope: Slope) -> _Term:
    if isinstance(slope, Node):
        return replace(term, slope=product(term.slope, slope))
    return replace(term, spread=term.spread * np.abs(slope.dense() if isinstance(slope, Weight) else slope))


def _added(a: _Term, b: _Term) -> _Term:
    """Adds the terms of two paths from one source, taking them to be fully correlated."""
    if a.slope is b.slope:
        return replace(a, spread=a.spread + b.spread)
    sizes = (apply("abs", term.slope) if term.slope else 1.0 for term in (a, b))
    return _Term(a.scalar, apply("add", *sizes), np.maximum(a.spread, b.spread))


def _source(node: Node, place: int) -> Node:
    source = node.operands[place] if isinstance(node, ir.Pointwise) else node.inputs[place]
    assert isinstance(source, Node)
    return source


def _mean(x: Node) -> Node:
    return apply("multiply", ir.Reduce(x, "sum"), 1 / x.width)


def _gain(node: ir.Norm | ir.Scale) -> Array:
    if isinstance(node, ir.Scale):
        return node.s.dense(np.float64)
    return node.scale.dense(np.float64) + node.unit_offset if node.scale else np.ones(node.width)
