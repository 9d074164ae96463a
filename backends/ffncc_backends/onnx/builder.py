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

# Integer products take unsigned operands about this zero: ONNX Runtime's unsigned by signed
# kernel saturates on AVX2, and its unsigned by unsigned kernel does not.
ZERO_POINT = np.uint8(128)


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of a weight that one initializer holds. Only a matrix can be `unsigned`."""

    weight: Weight
    part: Literal["values", "scales"] = "values"
    index: tuple[int | slice, ...] = ()
    unsigned: bool = False  # Transposed and moved to ZERO_POINT, as MatMulInteger takes it.

    def _view(self, whole: Array) -> Array:
        return whole[self.index].view(np.uint8).T if self.unsigned else whole[self.index]

    @property
    def layout(self) -> Array:
        """An array with the initializer's shape and dtype, made without a copy."""
        return self._view(getattr(self.weight, self.part))

    def array(self, rows: slice = slice(None)) -> Array:
        values = np.ascontiguousarray(self.layout[rows])
        return values ^ ZERO_POINT if self.unsigned else values

    def chunks(self) -> Iterator[bytes]:
        rows = max(1, SLAB_SIZE // self.layout[0].size)
        return (self.array(slice(row, row + rows)).tobytes() for row in range(0, len(self.layout), rows))

    def restore(self, stored: Array, whole: Array) -> None:
        """The inverse of `array`: put an initializer's values in their place in `whole`."""
        self._view(whole)[...] = stored ^ ZERO_POINT if self.unsigned else stored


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
