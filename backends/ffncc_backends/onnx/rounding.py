"""Rotating and rounding a matmul's input, and the product of integers."""

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType

from ffncc.ir import Format, MatMul, Precision, Quantize, Rotate, Weight
from ffncc.ir.numbers import LEAST_STEP, Int8, Int8Unsigned, Int16
from ffncc.ir.onnx_origin import Piece
from ffncc.ir.precision import BYTES
from ffncc.ir.rotation import LEAST_SIZE, hadamard
from ffncc.support.integers import round_up
from ffncc_backends.onnx.builder import CHANNELS, Value
from ffncc_backends.onnx.scalars import largest

_ZERO = np.uint8(128)
_LONGEST_SUM = 2**31 // 127**2
_INNER_SIZE = 16  # The narrowest matrix that ONNX Runtime multiplies by at its full rate.


def _padded(x: Value, width: int, multiple: int) -> Value:
    return x.op("Pad", [0, 0, 0, -width % multiple]) if width % multiple else x


def rotate(x: Value, node: Rotate) -> Value:
    """Emits the Hadamard transform. A long run is reshaped to a matrix, and transformed along each side."""
    inner = node.size if node.size == LEAST_SIZE else _INNER_SIZE
    x = _padded(x, node.x.width, node.size).op("Reshape", [-1, inner]).op("MatMul", hadamard(inner))
    if (outer := node.size // inner) > 1:
        # A product from the left. As a MatMul it is slower, and fails on an empty batch before 1.32.
        x = x.op("Reshape", [-1, outer, inner]).op("Conv", hadamard(outer)[..., None])
    return x.op("Reshape", [-1, node.width])


def round_floats(x: Value, format: Format) -> Value:
    if format.kind == "bfloat16x2":
        high = x.to(DataType.BFLOAT16).to()
        return high + (x - high).to(DataType.BFLOAT16).to()
    return x.to(DataType.from_numpy(format.number.dtype)).to()


def _input_steps(x: Value, node: Quantize) -> Value:
    number = node.format.number
    if isinstance(number, Int8Unsigned):
        sizes = x.op("Abs")
        return largest(sizes, sizes) / number.largest
    if isinstance(number, Int16):
        return (x * x).op("ReduceSum", CHANNELS).op("Sqrt") / number.input_norm(node.width)
    assert isinstance(number, Int8)
    spans = round_up(node.width, number.SPAN) // number.SPAN
    squares = _padded(x * x, node.width, number.SPAN).op("Reshape", [-1, spans, number.SPAN // 4, 2, 2])
    pairs = squares.op("ReduceSum", [4])
    limits = (pairs / number.PAIR_NORM**2).op("Max", pairs.op("ReduceSum", [2]) / number.LANE_NORM**2)
    limits = limits.op("Flatten")
    return largest(limits, limits).op("Sqrt")


@dataclass(frozen=True)
class Levels:
    """Rows in units of their `steps`, not yet rounded."""

    levels: Value
    steps: Value

    @classmethod
    def of(cls, x: Value, node: Quantize) -> "Levels":
        steps = _input_steps(x, node)
        # An infinity becomes NaN too: integers could give it the wrong sign, which a ReLU would hide.
        steps = (steps + steps * 0).op("Max", LEAST_STEP)
        return cls(x / steps, steps)

    def floats(self) -> Value:
        return self.levels.op("Round") * self.steps

    def bytes(self) -> Value:
        """Rounds to unsigned bytes: ONNX Runtime's fast kernels take unsigned inputs and signed weights."""
        return self.levels.op("QuantizeLinear", 1, _ZERO)


def is_byte_product(node: MatMul) -> bool:
    """Whether a matmul runs on integers. Any other is computed in float32, from the rounded numbers."""
    rounds = isinstance(node.x, Quantize) and Precision(node.x.format, node.w.format) == BYTES
    return rounds and node.x.width <= _LONGEST_SUM


def byte_product(x: Value, weight: Weight, *expert: int) -> Value:
    return x.op("MatMulInteger", x.builder.integers(weight, *expert), _ZERO)


def weight_steps(x: Value, weight: Weight) -> Value:
    return x.builder.stored(Piece(weight, "scales")).op("Squeeze", [len(weight.shape) - 1])
