"""Writes ONNX nodes with Python's operators. Weights are only pointed at, so they can be streamed out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

from ffncc.ir import Array, Weight
from ffncc.ir.onnx_origin import Piece


@dataclass(frozen=True, eq=False)
class Value:
    """An ONNX value, whose operators add nodes to its builder."""

    builder: "Builder"
    inner: onnx_ir.Value

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.op("Add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.op("Sub", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.op("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.op("Div", self, other)

    def op(self, op_type: str, *others: "Operand", **attributes: Any) -> "Value":
        return self.builder.op(op_type, self, *others, **attributes)

    def to(self, dtype: onnx_ir.DataType = onnx_ir.DataType.FLOAT) -> "Value":
        return self.op("Cast", to=int(dtype))


# A Python number is a float32 scalar, and a list is a vector of int64: a shape, or axes.
Operand = Value | float | list[int] | Array | np.generic

# ONNX Runtime before 1.32 reduces an empty tensor along no axis that is counted from the end.
CHANNELS = [1]


class Builder:
    """Adds nodes and initializers to `graph`. Initializers' names have a dot, so none is an input's."""

    def __init__(self, graph: onnx_ir.Graph) -> None:
        self._tape = onnx_ir.tape.Tape(graph)
        self._initializers: dict[object, Value] = {}
        self.pieces: dict[str, Piece] = {}

    def _initializer(self, key: object, stem: str, array: Array) -> Value:
        if key not in self._initializers:
            tensor = onnx_ir.Tensor(array, name=f"{stem}.{len(self._initializers)}")
            self._initializers[key] = Value(self, self._tape.initializer(tensor))
        return self._initializers[key]

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        dtypes: dict[type, type] = {list: np.int64, float: np.float32, int: np.float32}
        with np.errstate(over="ignore"):
            array: Array = np.asarray(operand, dtypes.get(type(operand)))
        return self._initializer((array.dtype, array.shape, array.tobytes()), "constant", array)

    def number(self, value: float) -> Value:
        """Returns the constant for a number of any type, such as NumPy's."""
        return self.value(float(value))

    def stored(self, piece: Piece) -> Value:
        stem = ascii(piece.weight.name)[1:-1] + (".scales" if piece.part == "scales" else "")
        value = self._initializer(piece, stem, piece.array)
        self.pieces[str(value.inner.name)] = piece
        return value

    def integers(self, weight: Weight, *expert: int) -> Value:
        """Returns a weight's integers as (in, out), which is how MatMulInteger takes them."""
        return self.stored(Piece(weight, "values", expert, transposed=True))

    def weight(self, weight: Weight, *expert: int) -> Value:
        """Returns a weight as float32. The file keeps the graph's type, and a runtime widens it on load."""
        if weight.scales is None:
            values = self.stored(Piece(weight, "values", expert))
            return values if weight.values.dtype == np.float32 else values.to()
        scales = self.stored(Piece(weight, "scales"))
        scales = scales.op("Gather", np.int64(*expert)) if expert else scales
        return self.integers(weight, *expert).to().op("Transpose") * scales

    def ops(self, op_type: str, outputs: int, *operands: Operand, **attributes: Any) -> list[Value]:
        inputs = [self.value(operand).inner for operand in operands]
        made = self._tape.op_multi_out(op_type, inputs, attributes, num_outputs=outputs)
        return [Value(self, value) for value in made]

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *operands, **attributes)[0]
