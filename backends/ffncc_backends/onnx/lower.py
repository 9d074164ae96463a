"""Lowers a graph to an ONNX model of standard operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ffncc.ir import Array, Graph, Weight
from ffncc.ir import nodes as n
from ffncc.ir.onnx_origin import Piece, describe
from ffncc.support.errors import UnsupportedError
from ffncc.support.version import __version__
from ffncc_backends.onnx import rounding
from ffncc_backends.onnx.activations import hidden_tails, lower_activation
from ffncc_backends.onnx.builder import CHANNELS, Builder, Value
from ffncc_backends.onnx.experts import Assignment
from ffncc_backends.onnx.scalars import SPELLINGS, largest

OPSET, IR_VERSION = 18, 8  # ONNX Runtime has run them since 1.14.

# The names of a port's dynamic axes, by its rank.
_LEADING_AXES = {2: ["tokens"], 3: ["batch", "sequence"]}

# A norm's input is shrunk to this size if it is larger, so that its squares fit float32. Beside such
# squares eps is nothing, so the result is the same.
NORM_CEILING = 2.0**40


@dataclass(frozen=True)
class Lowered:
    """An ONNX `model`, and by name the `pieces` of weights that its initializers hold."""

    model: onnx_ir.Model
    pieces: dict[str, Piece]

    def keep_apart(self, name: str, location: str, offset: int) -> None:
        """Makes a piece's initializer point at external data, in place of holding its bytes."""
        array = self.pieces[name].array
        dtype, shape = onnx_ir.DataType.from_numpy(array.dtype), onnx_ir.Shape(array.shape)
        tensor = onnx_ir.ExternalTensor(location, offset, array.nbytes, dtype, shape=shape, name=name)
        self.model.graph.initializers[name].const_value = tensor

    def to_bytes(self) -> bytes:
        try:
            return bytes(onnx_ir.to_proto(self.model).SerializeToString())
        except onnx_ir.serde.SerdeError as error:
            cause: BaseException = error
            while cause.__cause__:  # Its wrappers would hide that memory ran out.
                cause = cause.__cause__
            raise cause from None


def _normalize(b: Builder, x: Value, node: n.Norm) -> Value:
    if node.kind == "layer":  # Runtimes that take mean(x²) - mean(x)² cancel unless x is centred first.
        x = x - x.op("ReduceMean", CHANNELS)
    peak = x.op("Abs").op("ReduceMax", CHANNELS)
    # With no eps a row's size does not matter, and the squares of a tiny one would vanish.
    x = x * b.op("Div", NORM_CEILING, peak.op("Max", NORM_CEILING)) if node.eps else x / peak
    scale = b.weight(node.scale) if node.scale else None
    if scale and node.unit_offset:
        scale = scale + 1
    bias = [b.weight(node.bias)] if node.bias else []
    if node.kind == "layer":
        ones: Array = np.ones(node.width, np.float32)
        return x.op("LayerNormalization", scale or ones, *bias, epsilon=float(node.eps))
    y = x / ((x * x).op("ReduceMean", CHANNELS) + float(node.eps)).op("Sqrt")
    y = y * scale if scale else y
    return y + bias[0] if bias else y


class _Lowering:
    """Emits each node as a matrix with one row for each token. Dead nodes are removed afterwards."""

    def __init__(self, b: Builder, graph: Graph, inputs: list[Value]) -> None:
        self.b, self.hidden_tails = b, hidden_tails(graph)
        self.values: dict[n.Node, Value] = dict(zip(graph.inputs.values(), inputs, strict=True))
        self.assignments: dict[n.Node, Assignment] = {}
        self.levels: dict[n.Node, rounding.Levels] = {}
        self.bytes: dict[n.Node, Value] = {}
        for node in graph.nodes[len(inputs) :]:
            self.values[node] = self._lower(node)

    def _per_row(self, vector: Value, node: n.Node) -> Value:
        return self.assignments[node.route].per_row(vector) if node.route else vector

    def _operand(self, operand: n.Node | Weight | float, node: n.Node) -> Value:
        if isinstance(operand, Weight):
            return self._per_row(self.b.weight(operand), node)
        return self.values[operand] if isinstance(operand, n.Node) else self.b.number(operand)

    def _product(self, node: n.MatMul) -> Value:
        def by_expert(x: Value, multiply: Callable[..., Value]) -> Value:
            return self.assignments[node.route].product(x, multiply) if node.route else multiply(x)

        w = node.w
        if not rounding.is_byte_product(node):
            return by_expert(self.values[node.x], lambda x, *e: x.op("Gemm", self.b.weight(w, *e), transB=1))
        sums = by_expert(self.bytes[node.x], lambda x, *expert: rounding.byte_product(x, w, *expert))
        # Not times the product of the steps: ONNX Runtime would fuse that, and scale a bias along with it.
        return sums.to() * self._per_row(rounding.weight_steps(sums, w), node) * self.levels[node.x].steps

    def _lower(self, node: n.Node) -> Value:
        b, x, operand = self.b, self.values[node.inputs[0]], partial(self._operand, node=node)
        match node:
            case n.MatMul():
                return self._product(node)
            case n.Bias(_, other) | n.Residual(_, other):
                return x + operand(other)
            case n.Scale(_, other) | n.Multiply(_, other):
                return x * operand(other)
            case n.Activation():
                return lower_activation(x, node, node in self.hidden_tails)
            case n.Clip(_, low, high):
                return x.op("Clip", -np.inf if low is None else float(low), float(high))
            case n.Pointwise(function, operands):
                return SPELLINGS[function](*map(operand, operands))
            case n.Slice(_, start, stop, step):
                # In ONNX a negative stop counts from the end.
                return x.op("Slice", [start], [stop if stop >= 0 else -node.x.width - 1], CHANNELS, [step])
            case n.Concat(parts):
                return b.op("Concat", *map(operand, parts), axis=1)
            case n.Reduce(_, kind):
                return x.op("ReduceSum", CHANNELS) if kind == "sum" else largest(x, x.op("Abs"))
            case n.Norm():
                return _normalize(b, x, node)
            case n.Rotate():
                return rounding.rotate(x, node)
            case n.Quantize(_, format) if format.is_integer:
                levels = self.levels[node] = rounding.Levels.of(x, node)
                self.bytes[node] = levels.bytes()
                return levels.floats()
            case n.Quantize(_, format):
                return rounding.round_floats(x, format)
            case n.Noise(rounded, ratio):
                rows, steps = self.values[rounded.inputs[0]], self.levels[rounded].steps
                return steps * steps / 12 + operand(ratio) * (rows * rows).op("ReduceSum", CHANNELS)
            case n.Route():
                self.assignments[node] = Assignment(x, node)
                return self.assignments[node].chosen.to()
            case n.Dispatch(_, choice):
                return self.assignments[choice].dispatch(x)
            case n.Combine():
                return self.assignments[node.choice].combine(x, node)
        raise AssertionError(f"{node!r} is not a primitive")


def emit(b: Builder, graph: Graph, inputs: list[Value]) -> list[Value]:
    """Emits an expanded `graph` on (rows, width) inputs, and returns its outputs."""
    rounded = (node.format for node in graph.nodes if isinstance(node, n.Quantize))
    if graph.guard or any(f and f.group for f in (*rounded, *(weight.format for weight in graph.weights))):
        raise UnsupportedError("the onnx backend takes a guard, or integers in groups, only through compile")
    values = _Lowering(b, graph, inputs).values
    return [values[node] for node in graph.outputs]


def empty_graph(name: str, inputs: list[onnx_ir.Value]) -> onnx_ir.Graph:
    return onnx_ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name=name)


def add_output(body: onnx_ir.Graph, value: Value, name: str, shape: list[str | int]) -> None:
    y, like = value.inner, onnx_ir.val(name, onnx_ir.DataType.FLOAT, shape)
    y.name, y.type, y.shape = like.name, like.type, like.shape
    body.outputs.append(y)


def finish(body: onnx_ir.Graph, b: Builder) -> Lowered:
    model = onnx_ir.Model(body, ir_version=IR_VERSION, producer_name="ffncc", producer_version=__version__)
    RemoveUnusedNodesPass()(model)
    return Lowered(model, {name: piece for name, piece in b.pieces.items() if name in body.initializers})


def lower(graph: Graph, rank: int) -> Lowered:
    """Lowers `graph` to a model whose inputs and outputs have `rank` axes."""
    graph, axes = graph.expanded(), _LEADING_AXES[rank]
    widths = graph.ports.inputs
    ports = [onnx_ir.val(name, onnx_ir.DataType.FLOAT, [*axes, width]) for name, width in widths.items()]
    b = Builder(body := empty_graph("block", ports))
    inputs = [Value(b, each) for each in ports]
    leading = inputs[0].op("Shape", end=-1)
    if rank > 2:
        inputs = [x.op("Reshape", [-1, width]) for x, width in zip(inputs, widths.values(), strict=True)]
    for name, width, y in zip(
        graph.ports.output_names, graph.ports.outputs, emit(b, graph, inputs), strict=True
    ):
        y = (
            y.op("Reshape", leading.op("Concat", [width], axis=0), allowzero=1)
            if rank > 2
            else y.op("Identity")
        )
        add_output(body, y, name, [*axes, width])
    lowered = finish(body, b)
    describe(lowered.model, graph, lowered.pieces)
    return lowered
