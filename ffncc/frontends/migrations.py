"""Reads the frontends' old files: ONNX exports of ffncc 0.1.0, which have a description but no digest.

What that release wrote for each node is set down here, as a pattern that the file's nodes must fit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import DataType

from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.ir import Array, Format, Graph, Weight
from ffncc.ir import nodes as n
from ffncc.ir.activations import TANH_CUBIC, TANH_SCALE, activate, find_form
from ffncc.ir.onnx_origin import Piece
from ffncc.ir.routing import NORMALIZE_EPS

_OPSETS = (18, 21)
_CONSTANTS: dict[type, type] = {list: np.int64, float: np.float32, int: np.float32}


@dataclass(frozen=True, eq=False)
class _Pattern:
    """An ONNX node that the file must have, at one of its outputs.

    An operand is a pattern, a piece of a weight, an input's name or a constant. An If's branches are operands
    too.
    """

    operator: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any]
    output: int = 0

    def __add__(self, other: Any) -> "_Pattern":
        return _op("Add", self, other)

    def __sub__(self, other: Any) -> "_Pattern":
        return _op("Sub", self, other)

    def __mul__(self, other: Any) -> "_Pattern":
        return _op("Mul", self, other)

    def __rsub__(self, other: Any) -> "_Pattern":
        return _op("Sub", other, self)

    def __truediv__(self, other: Any) -> "_Pattern":
        return _op("Div", self, other)


def _op(operator: str, *operands: Any, output: int = 0, **attributes: Any) -> _Pattern:
    return _Pattern(operator, operands, attributes, output)


def match_version1(
    model: onnx_ir.Model,
    graph: Graph,
    rank: int,
    usual_activations: bool,
    read: Callable[[str, onnx_ir.TensorProtocol], Array],
) -> list[tuple[str, Piece]]:
    """Matches a file against `graph`, and gives each piece of a weight with its initializer's name.

    Raises ValueError if the file's nodes are not those that 0.1.0 wrote for this graph.
    """
    # A false description must cost no more time or memory than the file's size allows.
    matrices = sum(math.prod(m.w.shape[:-2]) * _group_count(m) for m in graph.matmuls)
    experts = sum(node.experts for node in graph.nodes if isinstance(node, n.Route))
    _require(matrices <= len(model.graph.initializers) and experts <= MAX_WIDTH)
    [y] = model.graph.outputs
    _require(y.name == "y" and model.opset_imports[""] in _OPSETS and not model.functions)
    pending, pieces = [(_pattern(graph, rank, usual_activations), y)], []
    seen: dict[_Pattern, onnx_ir.Value] = {}
    while pending:
        expected, value = pending.pop()
        if isinstance(expected, _Pattern):
            if expected not in seen:
                pending += zip(expected.operands, _operands(value, expected), strict=True)
            _require(seen.setdefault(expected, value) is value)
        elif isinstance(expected, Piece):
            _require(value.graph is model.graph)
            pieces.append((str(value.name), expected))
        elif isinstance(expected, str):
            _require(value.name == expected and value.is_graph_input() and not value.is_initializer())
        else:
            _require(value.const_value and _same(expected, read(str(value.name), value.const_value)))
    return pieces


def _require(fits: object) -> None:
    if not fits:
        raise ValueError("edited")


def _same(expected: Any, found: Any) -> bool:
    a, b = (np.asarray(each, _CONSTANTS.get(type(each))) for each in (expected, found))
    return a.dtype == b.dtype and np.array_equal(a, b)


def _operands(value: onnx_ir.Value, step: _Pattern) -> list[Any]:
    node = value.producer()
    if not node or (node.domain, node.op_type, value.index()) != ("", step.operator, step.output):
        raise ValueError("edited")
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    arms = [attributes.pop(f"{arm}_branch").outputs[0] for arm in ("then", "else") if step.operator == "If"]
    _require(attributes.keys() == step.attributes.keys())
    _require(all(_same(step.attributes[name], found) for name, found in attributes.items()))
    return [*node.inputs, *arms]


def _pattern(graph: Graph, rank: int, usual_activations: bool) -> Any:
    values: dict[n.Node, Any] = {}

    def vector(weight: Weight, node: n.Node) -> Any:
        return _op("Gather", _widen(weight), values[node.route].experts) if node.route else _widen(weight)

    for node in graph.nodes:
        x = values[node.inputs[0]] if node.inputs else None
        made: Any = None
        match node:
            case n.Input(name):
                made = name if rank == 2 else _op("Reshape", name, [-1, node.width])
            case n.MatMul():
                x = values[node.x.inputs[0]] if _is_int8(node) else x
                made = values[node.route].product(x, node) if node.route else _product(x, node)
            case n.Bias(_, weight) | n.Scale(_, weight):
                made = _op("Add" if isinstance(node, n.Bias) else "Mul", x, vector(weight, node))
            case n.Residual(_, other) | n.Multiply(_, other):
                made = _op("Add" if isinstance(node, n.Residual) else "Mul", x, values[other])
            case n.Activation():
                made = _activation(x, node, usual_activations)
            case n.Clip(_, low, high):
                made = _op("Clip", x, -math.inf if low is None else low, high)
            case n.Norm():
                made = _norm(x, node)
            case n.Quantize(_, format):
                made = _rounded(x, node.width, format)
            case n.Route():
                made = _Experts(x, node)
            case n.Dispatch(_, choice):
                made = _op("Gather", x, values[choice].places / np.int64(choice.width))
            case n.Combine(_, squares=False):
                made = values[node.choice].combine(x, node.width)
        _require(made)
        values[node] = made
    if rank == 2:
        return _op("Identity", values[graph.output])
    shape = _op("Concat", _op("Shape", "x", end=-1), [graph.d_out], axis=0)
    return _op("Reshape", values[graph.output], shape, allowzero=1)


def _cast(x: Any, to: DataType = DataType.FLOAT) -> _Pattern:
    return _op("Cast", x, to=int(to))


def _widen(weight: Weight, *expert: int) -> Any:
    values = Piece(weight, "values", expert)
    if weight.format and weight.format.is_integer:
        scales = Piece(weight, "scales", expert)
        return _op("DequantizeLinear", values, scales, axis=-1, block_size=weight.format.group)
    return values if weight.values.dtype == np.float32 else _cast(values)


def _norm(x: Any, node: n.Norm) -> Any:
    x = _op("Sub", x, _op("ReduceMean", x, [-1])) if node.kind == "layer" else x
    x = _op("Mul", x, _op("Div", 2.0**40, _op("Max", _op("ReduceMax", _op("Abs", x), [-1]), 2.0**40)))
    scales = [_widen(node.scale)] if node.scale else []
    scales = [_op("Add", scale, 1) if node.unit_offset else scale for scale in scales]
    biases = [_widen(node.bias)] if node.bias else []
    if node.kind == "layer":
        ones = np.broadcast_to(np.float32(1), node.width)
        return _op("LayerNormalization", x, *(scales or [ones]), *biases, epsilon=node.eps)
    y = x / _op("Sqrt", _op("ReduceMean", x * x, [-1]) + node.eps)
    return reduce(_Pattern.__add__, biases, reduce(_Pattern.__mul__, scales, y))


class _FormulaOps:
    """The operations of activation formulas, as patterns."""

    def constant(self, value: float) -> Any:
        return float(value)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return _op("Mul", a, b) + c

    def abs(self, x: Any) -> Any:
        return _op("Abs", x)

    def at_least(self, x: Any, floor: float) -> Any:
        return _op("Max", x, floor) if floor else _op("Relu", x)

    def at_most(self, x: Any, ceiling: float) -> Any:
        return _op("Min", x, ceiling)

    def exp2(self, x: Any) -> Any:
        return _op("Exp", x * math.log(2))

    def if_negative(self, x: Any, then: Any, otherwise: Any) -> Any:
        return _op("Where", _op("Less", x, 0), then, otherwise)

    def share(self, x: Any) -> Any:
        return x


def _activation(x: Any, node: n.Activation, usual: bool) -> Any:
    form, slope = find_form(node.function, node.form), node.slope or 1
    function, held = form.function if form else node.function, _op("Max", x, -200 / slope)
    spellings = {
        "gelu": held * (_op("Erf", held / math.sqrt(2)) + 1) * 0.5,
        "gelu_tanh": held * 0.5 * (_op("Tanh", (held + _op("Pow", held, 3) * TANH_CUBIC) * TANH_SCALE) + 1),
        "silu": held * _op("Sigmoid", held),
        "quick_gelu": held * _op("Sigmoid", held * slope),
    }
    if usual and form is find_form(function, None) and function in spellings:
        return spellings[function]
    return activate(_FormulaOps(), x, node.function, node.form, node.slope)


def _in_groups(
    x: Any, width: int, format: Format
) -> tuple[_Pattern, _Pattern, Callable[[_Pattern], _Pattern]]:
    """The patterns for rounding in groups: the levels, the scales, and a function that rejoins rows."""
    size = min(format.group, width)
    padding, count = -width % size, -(-width // size)
    x = _op("Reshape", _op("Pad", x, [0, 0, 0, padding]) if padding else x, [-1, count, size])
    scales = _op("ReduceMax", _op("Abs", x), [-1]) / format.levels + _op("ReduceSum", x * 0, [-1])

    def join(levels: _Pattern) -> _Pattern:
        rows = _op("Reshape", levels, [-1, count * size])
        return _op("Slice", rows, [0], [width], [1]) if padding else rows

    return x / _op("Where", _op("Greater", scales, 0), scales, 1), scales, join


def _rounded(x: Any, width: int, format: Format) -> _Pattern:
    if format.is_integer:
        levels, scales, join = _in_groups(x, width, format)
        return join(_op("Clip", _op("Round", levels), -format.levels, format.levels) * scales)
    high = _cast(_cast(x, DataType.BFLOAT16))
    pair = high + _cast(_cast(_op("Sub", x, high), DataType.BFLOAT16))
    return {"bfloat16": high, "bfloat16x2": pair}[format.kind]


def _is_int8(node: n.MatMul) -> bool:
    return isinstance(node.x, n.Quantize) and node.x.format == node.w.format and node.x.format.kind == "int8"


def _group_count(node: n.MatMul) -> int:
    return node.w.scales.shape[-1] if _is_int8(node) and node.w.scales is not None else 1


def _product(x: Any, node: n.MatMul, *expert: int) -> _Pattern:
    w, count = node.w, _group_count(node)
    if not _is_int8(node) or not w.format:
        return _op("Gemm", x, _widen(w, *expert), transB=1)
    levels, scales, join = _in_groups(x, node.x.width, w.format)
    sides = (join(_op("QuantizeLinear", side, 1, np.uint8(0))) for side in (levels, _op("Neg", levels)))
    both, size = _op("Concat", *(_op("Unsqueeze", side, [0]) for side in sides), axis=0), w.format.group

    def term(group: int) -> _Pattern:
        start, stop = group * size, (group + 1) * size
        rows = _op("Slice", both, [start], [stop], [2]) if count > 1 else both
        sums = _op(
            "MatMulInteger", rows, Piece(w, "values", (*expert, slice(None), slice(start, stop)), True)
        )
        difference = _cast(_op("Split", sums, [1, 1]) - _op("Split", sums, [1, 1], output=1))
        scaled = difference * Piece(w, "scales", (*expert, slice(None), group))
        return scaled * _op("Gather", scales, np.int64(group), axis=1)

    return _op("Squeeze", reduce(_Pattern.__add__, map(term, range(count))), [0])


class _Experts:
    """The patterns for a router, and for the products and the sum of its experts."""

    def __init__(self, logits: Any, route: n.Route) -> None:
        self.rule = rule = route.rule
        sigmoid = _op("Reciprocal", _op("Exp", _op("Neg", logits)) + 1)
        self.scores = _op("Softmax", logits) if rule.score == "softmax" else sigmoid
        merit = self.scores + _widen(route.bias) if route.bias else self.scores
        if rule.groups > 1:
            runs = _op("Reshape", merit, [-1, rule.groups, route.experts // rule.groups])
            sums = _op("ReduceSum", _op("TopK", runs, [rule.group_top]), [-1])
            winners = _op("TopK", sums, [rule.top_groups], axis=1, output=1)
            barred, allowed = (
                _op("ConstantOfShape", _op("Shape", like), value=np.array([fill], np.float32))
                for like, fill in ((sums, -math.inf), (winners, 0))
            )
            barriers = _op("ScatterElements", barred, winners, allowed, axis=1)
            merit = _op("Reshape", runs + barriers, [-1, route.experts])
        self.chosen = _op("TopK", merit, [rule.top_k], output=1)
        numbers = np.arange(route.experts, dtype=np.int64)[:, None]
        matches = _op("Equal", numbers, _op("Reshape", self.chosen, [-1]))
        self.counts = _op("ReduceSum", _cast(matches, DataType.INT64), [1], keepdims=0)
        self.experts, self.places = (_op("Gather", _op("NonZero", matches), np.int64(i)) for i in (0, 1))

    def product(self, x: Any, node: n.MatMul) -> _Pattern:
        def own(expert: int) -> _Pattern:
            idle = _op("Identity", np.zeros((0, node.width), np.float32))
            rows = _op("Split", x, self.counts, output=expert)
            product, busy = _product(rows, node, expert), _op("Greater", _op("Size", rows), np.int64(0))
            return product if node.w.scales is None else _op("If", busy, product, idle)

        return _op("Concat", *map(own, range(node.w.shape[0])), axis=0)

    def combine(self, rows: Any, width: int) -> _Pattern:
        shares = _op("GatherElements", self.scores, self.chosen, axis=1)
        shares = shares / (_op("ReduceSum", shares, [-1]) + NORMALIZE_EPS) if self.rule.normalize else shares
        shares = shares if self.rule.scale == 1 else shares * self.rule.scale
        by_token = _op("ScatterND", rows, _op("Unsqueeze", self.places, [1]), rows)
        weighted = _op("Reshape", by_token, [-1, self.rule.top_k, width]) * _op("Unsqueeze", shares, [2])
        return _op("ReduceSum", weighted, [1], keepdims=0)
