"""Activations in ONNX: the IR's own formulas, or the usual spelling where that is accurate enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ffncc import ir
from ffncc.ir import Activation, Array, Graph, Node
from ffncc.ir.activations import TANH_CUBIC, TANH_SCALE, activate, find_form
from ffncc_backends.onnx.builder import Builder, Value

# The usual spellings add 1 to an erf or a tanh, so below this argument they lose more than 1e-6 of
# the result. The loss is under 1e-6 in absolute terms too, which any other term of a sum outweighs.
_TAIL = -2.0
_TINY = 0.1  # the root mean square of a stream below which that loss could pass the tolerance
# From this many channels and hidden units on, no token has all of them near zero or in the tail by chance.
_WIDE = 64
# Every spelling is 0 at this argument times its slope. Holding it there keeps -inf * 0 from making NaN.
_FLOOR = -200.0
# These make nothing large of a small error in an operand.
_CARRIERS = ir.MatMul | ir.Bias | ir.Scale | ir.Multiply | ir.Residual | ir.Combine | ir.Rotate | ir.Quantize
_USUAL_SPELLINGS: dict[str, Callable[[Value, float], Value]] = {
    "gelu": lambda x, _: x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5,
    "gelu_tanh": lambda x, _: x * 0.5 * (((x + x.op("Pow", 3) * TANH_CUBIC) * TANH_SCALE).op("Tanh") + 1),
    "silu": lambda x, _: x * x.op("Sigmoid"),
    "quick_gelu": lambda x, slope: x * (x * slope).op("Sigmoid"),
}


@dataclass(frozen=True)
class FormulaOps:
    """Implements the `Ops` of activation formulas as ONNX nodes."""

    b: Builder

    def constant(self, value: float) -> Value:
        return self.b.number(value)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def abs(self, x: Value) -> Value:
        return self.b.op("Abs", x)

    def at_least(self, x: Value, floor: float) -> Value:
        return self.b.op("Relu", x) if floor == 0 else self.b.op("Max", x, float(floor))

    def at_most(self, x: Value, ceiling: float) -> Value:
        return self.b.op("Min", x, float(ceiling))

    def exp2(self, x: Value) -> Value:
        return self.b.op("Exp", x * math.log(2))

    def if_negative(self, x: Value, then: Value, otherwise: Value) -> Value:
        return self.b.op("Where", self.b.op("Less", x, 0.0), then, otherwise)

    def share(self, x: Value) -> Value:
        return x


def hidden_tails(graph: Graph) -> set[Node]:
    """The activations that have a usual spelling, and whose far tail is too small to count in any output.

    That takes wide values, units outside the tail, and a sum with the residual stream on every way out.
    """
    stream: set[Node] = {next(iter(graph.inputs.values()))}
    for node in graph.nodes:
        if isinstance(node, ir.Norm) or (isinstance(node, ir.Residual) and stream.intersection(node.inputs)):
            stream.add(node)
    outputs, hidden = set(graph.outputs), set[Node]()

    def hides(reader: Node) -> bool:
        joins_stream = isinstance(reader, ir.Residual) and reader in stream and reader.width >= _WIDE
        return joins_stream or (isinstance(reader, _CARRIERS) and reader in hidden)

    for node in reversed(graph.nodes):
        if node not in outputs and node not in stream and all(map(hides, graph.readers[node])):
            hidden.add(node)
    return {
        node
        for node in hidden
        if isinstance(node, Activation)
        and node.function in _USUAL_SPELLINGS
        and node.width >= _WIDE
        and _leaves_the_tail(graph, node.x)
    }


def _leaves_the_tail(graph: Graph, argument: Node) -> bool:
    """Whether enough units stay out of the tail, both on a zero token and on each expert's worst one.

    The residual stream hides nothing where it is tiny, and a norm still gives such a token the usual size.
    """
    product = argument.x if isinstance(argument, ir.Bias) else argument
    if not isinstance(product, ir.MatMul):
        return False
    w, x = product.w, product.x
    biases = argument.b.dense() if isinstance(argument, ir.Bias) else np.zeros(w.shape[:-1])
    if np.median(biases) < _TAIL:
        return False
    if isinstance(x, ir.Quantize):
        return True  # A rounded plan is measured on its sample, and promises no more.
    if isinstance(x, ir.Dispatch):
        x = x.x
    if not isinstance(x, ir.Input | ir.Norm | ir.Residual):
        return False
    every, experts = w.slabs(), list(np.ndindex(w.shape[:-2]))
    count = len(every) // len(experts)
    for number, expert in enumerate(experts):
        slabs = every[number * count :][:count]
        token = _worst_token(graph, x, np.sum([w.dense(np.float64, slab).sum(0) for slab in slabs], 0))
        arguments = np.concatenate([w.dense(np.float64, slab) @ token for slab in slabs]) + biases[expert]
        # A pruned unit is at zero, where it gives nothing that could outweigh an error.
        if np.count_nonzero(arguments[arguments > _TAIL]) < len(arguments) / _WIDE:
            return False
    return True


def _worst_token(graph: Graph, x: Node, row_sum: Array) -> Array:
    """Of the values that `x` has beside a tiny stream, the one whose product with a sum of rows is least."""

    def against(vector: Array) -> Array:
        return np.asarray(-vector / (np.sqrt(np.mean(vector**2)) or 1))

    if not isinstance(x, ir.Norm) or any(isinstance(reader, ir.Residual) for reader in graph.readers[x]):
        return _TINY * against(row_sum)  # It is the stream itself.
    gain = x.scale.dense() + x.unit_offset if x.scale else 1
    return np.asarray(gain * against(gain * row_sum) + (x.bias.dense() if x.bias else 0))


def lower_activation(x: Value, node: Activation, tail_is_hidden: bool) -> Value:
    form, slope = find_form(node.function, node.form), float(node.slope or 1)
    function = form.function if form else node.function
    if function == "tanh":
        return x.op("Tanh")
    if function == "leaky_relu":
        return x.op("LeakyRelu", alpha=slope)
    if tail_is_hidden and form is find_form(function, None):
        return _USUAL_SPELLINGS[function](x.op("Max", _FLOOR / slope), slope)
    result: Value = activate(FormulaOps(x.builder), x, node.function, node.form, node.slope)
    return result
