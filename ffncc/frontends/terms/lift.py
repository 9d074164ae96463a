"""Builds an IR graph from the terms between some inputs and some outputs."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.frontends.terms.constants import Constant, memory_of
from ffncc.frontends.terms.language import ELEMENTWISE, Term, between
from ffncc.ir import Array, Graph, Weight
from ffncc.ir import nodes as n
from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.support.errors import Error, UnsupportedError

MakeWeight = Callable[[str, Array], Weight]


def copied_weight(name: str, values: Array) -> Weight:
    """A weight that holds its own copy of `values`."""
    return Weight.checked(
        name, np.array(values, np.float32 if values.dtype == bool else None, order="C"), copy=False
    )


def shared_weight(name: str, values: Array) -> Weight:
    """A weight in the memory of `values`, unless their type must be converted."""
    return Weight(name, values) if values.dtype in FLOAT_DTYPES else Weight.checked(name, values)


def lift(
    outputs: Sequence[Term], inputs: Mapping[Term, n.Input], name: str, weight: MakeWeight = copied_weight
) -> Graph:
    """Builds the graph that computes `outputs` from `inputs`, which may be any terms.

    `weight` is called once for each array, and by default copies it.
    """
    steps = computed(outputs, inputs)
    lifter = _Lifter(inputs, Counter([*outputs, *(arg for step in steps for arg in step.args)]), weight)
    for step in steps:
        try:
            node = lifter.nodes[step] = lifter.node(step)
            if max(each.width for each in (node, *node.inputs)) > MAX_WIDTH:
                raise UnsupportedError(f"has rows of over {MAX_WIDTH:,} numbers")
        except Error as error:
            error.args = (f"{step.origin}: {error}",)
            raise
    return Graph([lifter.nodes[output] for output in outputs], name, list(inputs.values()))


def computed(outputs: Sequence[Term], inputs: Iterable[Term]) -> list[Term]:
    """The terms from `inputs` to `outputs` in order. Raises unless ffncc computes them all."""
    steps = list(between(outputs, given := set(inputs)))
    for step in steps:
        if step.op == "opaque":
            raise UnsupportedError(f"{step.origin} {step.detail.reason}")
    for step in steps:
        if step.op == "input":
            raise UnsupportedError(f"{step.origin} is read too, but is no input of the block")
    if not given or any(output.is_constant for output in outputs):
        raise UnsupportedError("a result depends on no input")
    return steps


def input_widths(outputs: Sequence[Term], inputs: Sequence[Term]) -> dict[Term, int]:
    """Each input's width: its own, or the one that its readers need. One that nothing shows is left out."""
    needed: dict[Term, int] = {}
    for term in reversed(list(between(outputs, set(inputs)))):
        width = term.detail.shape[1] if term.op == "matmul" else term.width or needed.get(term)
        if width and term.op in (*ELEMENTWISE, "matmul", "norm", "quantize"):
            needed |= {arg: max(width, needed.get(arg, 1)) for arg in term.operands}
    return {term: width for term in inputs if (width := term.width or needed.get(term))}


class _Lifter:
    """Makes the IR node for each term, and one weight for each array."""

    def __init__(self, inputs: Mapping[Term, n.Input], uses: Counter[Term], weight: MakeWeight) -> None:
        self.nodes: dict[Term, n.Node] = dict(inputs)
        self.first = next(iter(inputs.values()))
        self.uses, self.make_weight = uses, weight
        self.loaded: dict[Constant, Array] = {}
        self.weights: dict[object, Weight] = {}
        self.names: Counter[str] = Counter()

    def _weight(self, constant: Constant, width: int = 0) -> Weight:
        """The weight of a constant: a matrix, or with `width` a vector."""
        values = constant.load(self.loaded)
        if width:
            values = (
                np.broadcast_to(values.reshape(-1), width) if values.size == 1 < width else values.reshape(-1)
            )
        if (key := memory_of(values)) not in self.weights:
            name = wanted = constant.name or "constant"
            while name in self.names:
                self.names[wanted] += 1
                name = f"{wanted}.{self.names[wanted]}"
            self.names[name] = 1
            self.weights[key] = self.make_weight(name, values)
            self.loaded[Constant.of(name, values)] = values  # While it lives, no other array has its key.
        return self.weights[key]

    def node(self, term: Term) -> n.Node:
        values = [self.nodes[operand] for operand in term.operands]
        match term.op, values:
            case "matmul", [x]:
                return n.MatMul(x, self._weight(term.detail))
            case "call", _:
                call: n.Node = term.detail(*values)
                return call
            case "activation", [x]:
                return n.Activation(x, *term.detail)
            case "norm", [x]:
                return n.Norm(x, *term.detail)
            case "quantize", [x]:
                return n.Quantize(x, term.detail)
            case "slice", [x]:
                return n.Slice(x, term.detail.start, term.detail.stop, term.detail.step)
            case "concat", _:
                return n.Concat(tuple(values))
            case "sum" | "max", [x]:
                return n.Reduce(x, "sum" if term.op == "sum" else "max")
            case "mean", [x]:
                return n.Pointwise("divide", (n.Reduce(x, "sum"), float(x.width)))
            case "broadcast", [x]:
                return n.Pointwise("multiply", (x, self._weight(_ONE, term.detail)))
            case "broadcast", []:  # Every node reads a value, so this one chooses between equals.
                row = self._weight(term.args[0].detail, term.detail)
                return n.Pointwise("where", (n.Slice(self.first, 0, 1), row, row))
            case "add", [a, b] if a.width == b.width:
                skip_is_first = isinstance(a, n.Input) or term.args[0].depth < term.args[1].depth
                return n.Residual(b, a) if skip_is_first and not isinstance(b, n.Input) else n.Residual(a, b)
            case "multiply", [a, b]:
                swap = a.width < b.width or (a.width == b.width and _is_gate(b) and not _is_gate(a))
                return n.Multiply(b, a) if swap else n.Multiply(a, b)
            case "add" | "multiply", [x] if node := self._affine(term, x):
                return node
            case "minimum" | "maximum", [x] if node := _clip(term, x):
                return node
        width = max([*(value.width for value in values), *(a.width or 1 for a in term.args if a.is_constant)])
        return n.Pointwise(term.op, tuple(self._operand(arg, width) for arg in term.args))

    def _operand(self, term: Term, width: int) -> n.Node | Weight | float:
        if not term.is_constant:
            return self.nodes[term]
        return self._weight(term.detail, width) if term.number is None else term.number

    def _affine(self, term: Term, x: n.Node) -> n.Node | None:
        """The node for a bias or a scale. A norm takes it in, if nothing else reads that norm."""
        [source], constant = term.operands, term.args[term.args[0] in term.operands].detail
        if constant.shape != (x.width,):
            return None
        if isinstance(x, n.Norm) and self.uses[source] == 1 and not x.bias:
            if term.op == "add":
                return dataclasses.replace(x, bias=self._weight(constant, x.width))
            if not x.scale:
                scale = self._weight(constant.one_more_than or constant, x.width)
                return dataclasses.replace(x, scale=scale, unit_offset=bool(constant.one_more_than))
        return (n.Bias if term.op == "add" else n.Scale)(x, self._weight(constant, x.width))


_ONE = Constant.of("ones", np.ones(1, np.float32))


def _is_gate(node: n.Node) -> bool:
    return isinstance(node, n.Activation)


def _clip(term: Term, x: n.Node) -> n.Node | None:
    """The node for an upper limit, together with any lower limit that stands next to it."""
    if not (pair := term.with_number(term.op)) or not math.isfinite(limit := pair[1]):
        return None
    if term.op == "maximum":
        is_cap = isinstance(x, n.Clip) and x.low is None and limit <= x.high
        return dataclasses.replace(x, low=limit) if isinstance(x, n.Clip) and is_cap else None
    match x:
        case n.Pointwise("maximum", (n.Node() as inner, float(low)) | (float(low), n.Node() as inner)):
            if -math.inf < low <= limit:
                return n.Clip(inner, low, limit)
    return n.Clip(x, None, limit)
