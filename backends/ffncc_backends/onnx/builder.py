"""Collects ONNX nodes and constants. Weights are only pointed at, so that they can be streamed out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np

import onnx
from ffncc.ir import Array, Weight
from ffncc.ir.weights import SLAB_SIZE
from onnx import helper, numpy_helper

# ONNX Runtime has run opset 18 since 1.14. A node that needs a later one raises it for its own file.
BASE_OPSET = 18


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of a weight that one initializer holds."""

    weight: Weight
    part: Literal["values", "scales"] = "values"
    index: tuple[int | slice, ...] = ()
    transposed: bool = False

    def within(self, whole: Array) -> Array:
        """A view of this piece's place in an array shaped like the weight's part."""
        return whole[self.index].T if self.transposed else whole[self.index]

    @property
    def array(self) -> Array:
        return self.within(getattr(self.weight, self.part))

    def chunks(self) -> Iterator[bytes]:
        rows = max(1, SLAB_SIZE // self.array[0].size)
        return (self.array[row : row + rows].tobytes() for row in range(0, len(self.array), rows))


@dataclass(frozen=True, eq=False)
class Value:
    builder: "Builder"
    name: str

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.op("Add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.op("Sub", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.op("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.op("Div", self, other)


# A Python number is a float32 scalar, and a list is a vector of int64: a shape, or axes.
Operand = Value | float | list[int] | Array | np.generic


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[object, ...], onnx.TensorProto] = {}
        self.pieces: dict[str, Piece] = {}
        self.opset = BASE_OPSET
        self._numbers = count(1)

    def _name(self, stem: str) -> str:
        """The number keeps a user's name for a weight apart from every other name."""
        return f"{stem}_{next(self._numbers)}"

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        dtypes: dict[type, type] = {list: np.int64, float: np.float32, int: np.float32}
        array: Array = np.asarray(operand, dtypes.get(type(operand)))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self._name("constant"))
        return Value(self, self.constants[key].name)

    def stored(self, piece: Piece) -> Value:
        name = self._name(ascii(piece.weight.name)[1:-1] + (".scales" if piece.part == "scales" else ""))
        self.pieces[name] = piece
        return Value(self, name)

    def ops(self, op_type: str, outputs: int, *operands: Operand, **attributes: Any) -> list[Value]:
        inputs = [self.value(operand).name for operand in operands]
        names = [self._name(op_type.lower()) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        return [Value(self, name) for name in names]

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *operands, **attributes)[0]

    def to_float(self, x: Value) -> Value:
        return self.op("Cast", x, to=onnx.TensorProto.FLOAT)

    def branch(self, body: Callable[[], Value]) -> onnx.GraphProto:
        """The nodes that `body` makes, as one arm of an If that gives a float32 matrix."""
        outer, self.nodes = self.nodes, []
        result = helper.make_tensor_value_info(body().name, onnx.TensorProto.FLOAT, [None, None])
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self._name("branch"), [], [result])
