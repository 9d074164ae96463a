"""Mixtures of experts. Dispatched rows are kept sorted by expert, so each matrix meets only its own."""

from collections.abc import Callable
from functools import partial

import numpy as np

import onnx
from ffncc.ir import MatMul, Route
from ffncc.ir.routing import NORMALIZE_EPS
from ffncc_backends.onnx.builder import Builder, Value
from ffncc_backends.onnx.products import widen
from onnx import numpy_helper


def _filled_like(b: Builder, x: Value, number: float) -> Value:
    fill = numpy_helper.from_array(np.array([number], np.float32))
    return b.op("ConstantOfShape", b.op("Shape", x), value=fill)


def _choose(b: Builder, scores: Value, route: Route) -> Value:
    """`Routing.choose`. ONNX's TopK gives a tie to the lower index, as the rule does."""
    rule = route.rule
    merit = scores + widen(b, route.bias) if route.bias else scores
    if rule.groups > 1:
        runs = b.op("Reshape", merit, [-1, rule.groups, route.experts // rule.groups])
        run_merit = b.op("ReduceSum", b.ops("TopK", 2, runs, [rule.group_top])[0], [-1])
        winners = b.ops("TopK", 2, run_merit, [rule.top_groups], axis=1)[1]
        barred, allowed = _filled_like(b, run_merit, -np.inf), _filled_like(b, winners, 0)
        merit = b.op(
            "Reshape", runs + b.op("ScatterElements", barred, winners, allowed, axis=1), [-1, route.experts]
        )
    return b.ops("TopK", 2, merit, [rule.top_k])[1]


class Assignment:
    """A route's value: which expert each dispatched row belongs to, and which token it came from."""

    def __init__(self, b: Builder, logits: Value, route: Route) -> None:
        self.b, self.route = b, route
        if route.rule.score == "softmax":
            self.scores = b.op("Softmax", logits)
        else:  # ONNX Runtime's Sigmoid rounds small scores to 0, and they may yet be normalised.
            self.scores = b.op("Reciprocal", b.op("Exp", b.op("Neg", logits)) + 1)
        self.chosen = _choose(b, self.scores, route)
        numbers = np.arange(route.experts, dtype=np.int64)[:, None]
        matches = b.op("Equal", numbers, b.op("Reshape", self.chosen, [-1]))
        self.counts = b.op("ReduceSum", b.op("Cast", matches, to=onnx.TensorProto.INT64), [1], keepdims=0)
        pairs = b.op("NonZero", matches)
        # A place is a row's index before sorting: token * top_k + rank.
        self.experts, self.places = (b.op("Gather", pairs, np.int64(axis)) for axis in (0, 1))

    def dispatch(self, x: Value) -> Value:
        return self.b.op("Gather", x, self.places / np.int64(self.route.width))

    def per_row(self, vectors: Value) -> Value:
        return self.b.op("Gather", vectors, self.experts)

    def product(self, x: Value, node: MatMul, multiply: Callable[..., Value]) -> Value:
        b, products = self.b, []
        for expert, rows in enumerate(b.ops("Split", self.route.experts, x, self.counts)):
            compute = partial(multiply, b, rows, node.w, expert)
            if node.w.scales is None:  # A Gemm of no rows reads no weights.
                products.append(compute())
                continue
            idle = b.branch(lambda: b.op("Identity", np.zeros((0, node.width), np.float32)))
            busy = b.op("Greater", b.op("Size", rows), np.int64(0))
            products.append(b.op("If", busy, then_branch=b.branch(compute), else_branch=idle))
        return b.op("Concat", *products, axis=0)

    def combine(self, rows: Value, width: int) -> Value:
        b, rule = self.b, self.route.rule
        shares = b.op("GatherElements", self.scores, self.chosen, axis=1)
        if rule.normalize:
            shares = shares / (b.op("ReduceSum", shares, [-1]) + NORMALIZE_EPS)
        if rule.scale != 1:
            shares = shares * float(rule.scale)
        by_token = b.op("ScatterND", rows, b.op("Unsqueeze", self.places, [1]), rows)
        weighted = b.op("Reshape", by_token, [-1, rule.top_k, width]) * b.op("Unsqueeze", shares, [2])
        return b.op("ReduceSum", weighted, [1], keepdims=0)
