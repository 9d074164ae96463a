"""Mixtures of experts. Dispatched rows are kept sorted by expert, so each matrix meets only its own."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType

from ffncc.ir import Combine, Route
from ffncc.ir.routing import NORMALIZE_EPS
from ffncc_backends.onnx.builder import CHANNELS, Value


def _top(x: Value, count: int, axis: int) -> list[Value]:
    """Returns the best values and their indices. ONNX's TopK gives a tie to the lower index, as rules do."""
    return x.builder.ops("TopK", 2, x, [count], axis=axis)


def _choose(scores: Value, route: Route) -> Value:
    """Emits `Routing.choose` with one extra token: before 1.32, ONNX Runtime crashes on an empty TopK."""
    b, rule = scores.builder, route.rule
    merit = (scores + b.weight(route.bias) if route.bias else scores).op("Pad", [0, 0, 1, 0])
    if rule.groups > 1:
        runs = merit.op("Reshape", [-1, rule.groups, route.experts // rule.groups])
        run_merit = _top(runs, rule.group_top, 2)[0].op("ReduceSum", [2])
        winners = _top(run_merit, rule.top_groups, 1)[1]
        barred, allowed = (
            b.op("Expand", -np.inf, run_merit.op("Shape")),
            b.op("Expand", 0, winners.op("Shape")),
        )
        merit = (runs + barred.op("ScatterElements", winners, allowed, axis=1)).op("Flatten")
    return _top(merit, rule.top_k, 1)[1].op("Slice", [0], [-1], [0])


class Assignment:
    """A route's value: which expert each dispatched row belongs to, and which token it came from."""

    def __init__(self, logits: Value, route: Route) -> None:
        self.route = route
        if route.rule.score == "softmax":
            self.scores = logits.op("Softmax")
        else:  # ONNX Runtime's Sigmoid rounds small scores to 0, and they may yet be normalised.
            self.scores = (logits.op("Neg").op("Exp") + 1).op("Reciprocal")
        self.chosen = _choose(self.scores, route)
        matches = self.chosen.op("Reshape", [-1]).op(
            "Equal", np.arange(route.experts, dtype=np.int64)[:, None]
        )
        self.counts = matches.to(DataType.INT64).op("ReduceSum", [1], keepdims=0)
        pairs = matches.op("NonZero")
        # A place is a row's index before sorting: token * top_k + rank.
        self.experts, self.places = (pairs.op("Gather", np.int64(axis)) for axis in (0, 1))

    def dispatch(self, x: Value) -> Value:
        return x.op("Gather", self.places / np.int64(self.route.width))

    def per_row(self, vectors: Value) -> Value:
        return vectors.op("Gather", self.experts)

    def product(self, x: Value, multiply: Callable[[Value, int], Value]) -> Value:
        """Calls `multiply` with each expert's rows and number. A product of no rows reads no weights."""
        parts = x.builder.ops("Split", self.route.experts, x, self.counts)
        return x.builder.op("Concat", *map(multiply, parts, range(len(parts))), axis=0)

    def combine(self, rows: Value, node: Combine) -> Value:
        rule = self.route.rule
        shares = self.scores.op("GatherElements", self.chosen, axis=1)
        if rule.normalize:
            shares = shares / (shares.op("ReduceSum", CHANNELS) + NORMALIZE_EPS)
        if rule.scale != 1:
            shares = shares * float(rule.scale)
        shares = shares * shares if node.squares else shares
        by_token = rows.op("ScatterND", self.places.op("Unsqueeze", [1]), rows)
        weighted = by_token.op("Reshape", [-1, rule.top_k, node.width]) * shares.op("Unsqueeze", [2])
        return weighted.op("ReduceSum", [1], keepdims=0)
