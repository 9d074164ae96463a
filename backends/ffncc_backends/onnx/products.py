"""Matmuls, and the rounding of their operands."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

import onnx
from ffncc.ir import Format, MatMul, Quantize, Weight
from ffncc_backends.onnx.builder import Builder, Piece, Value

_BLOCKED_DEQUANTIZE_OPSET = 21


def widen(b: Builder, weight: Weight, *expert: int) -> Value:
    """A weight in float32. The file holds it as narrow as the graph does."""
    values = b.stored(Piece(weight, "values", expert))
    if weight.format and weight.format.is_integer:
        b.opset = max(b.opset, _BLOCKED_DEQUANTIZE_OPSET)
        scales = b.stored(Piece(weight, "scales", expert))
        return b.op("DequantizeLinear", values, scales, axis=-1, block_size=weight.format.group)
    return values if weight.values.dtype == np.float32 else b.to_float(values)


@dataclass(frozen=True)
class _Groups:
    """Rows of `width` numbers, cut into the groups of an integer format."""

    b: Builder
    width: int
    format: Format

    @property
    def size(self) -> int:
        return min(self.format.group, self.width)

    @property
    def count(self) -> int:
        return -(-self.width // self.size)

    def encode(self, x: Value) -> tuple[Value, Value]:
        """Unrounded levels as (tokens, groups, size), and scales as (tokens, groups, 1)."""
        b, padding = self.b, -self.width % self.size
        x = b.op("Reshape", b.op("Pad", x, [0, 0, 0, padding]) if padding else x, [-1, self.count, self.size])
        # ReduceMax may pass over a NaN. The sum of x * 0 carries it into the scale.
        scales = b.op("ReduceMax", b.op("Abs", x), [-1]) / self.format.levels + b.op("ReduceSum", x * 0, [-1])
        return x / b.op("Where", b.op("Greater", scales, 0), scales, 1), scales

    def join(self, x: Value) -> Value:
        rows = self.b.op("Reshape", x, [-1, self.count * self.size])
        return self.b.op("Slice", rows, [0], [self.width], [1]) if self.width % self.size else rows


def round_rows(b: Builder, x: Value, width: int, format: Format) -> Value:
    """`Format.round`."""

    def bfloat16(value: Value) -> Value:
        return b.to_float(b.op("Cast", value, to=onnx.TensorProto.BFLOAT16))

    if not format.is_integer:
        high = bfloat16(x)
        return high if format.kind == "bfloat16" else high + bfloat16(x - high)
    groups = _Groups(b, width, format)
    levels, scales = groups.encode(x)
    return groups.join(b.op("Clip", b.op("Round", levels), -format.levels, format.levels) * scales)


def float_product(b: Builder, x: Value, weight: Weight, *expert: int) -> Value:
    return b.op("Gemm", x, widen(b, weight, *expert), transB=1)


def is_int8_product(node: MatMul) -> bool:
    return isinstance(node.x, Quantize) and node.x.format.kind == "int8" and node.x.format == node.w.format


def int8_product(b: Builder, x: Value, weight: Weight, *expert: int) -> Value:
    """Round x to the weight's format, and sum one exact integer product for each group."""
    assert weight.format
    groups = _Groups(b, weight.shape[-1], weight.format)
    levels, scales = groups.encode(x)
    # ONNX Runtime's fast kernel takes unsigned rows, and on AVX2 adds pairs of products in 16 bits.
    # Taken apart, the positive and the negative levels are at most 127, so that no pair saturates.
    sides = (b.op("QuantizeLinear", side, 1, np.uint8(0)) for side in (levels, b.op("Neg", levels)))
    both = b.op("Concat", *(b.op("Unsqueeze", groups.join(side), [0]) for side in sides), axis=0)

    def term(group: int) -> Value:
        start, stop = group * groups.size, (group + 1) * groups.size
        rows = b.op("Slice", both, [start], [stop], [2]) if groups.count > 1 else both
        matrix = Piece(weight, "values", (*expert, slice(None), slice(start, stop)), transposed=True)
        positive, negative = b.ops("Split", 2, b.op("MatMulInteger", rows, b.stored(matrix)), [1, 1])
        weight_scales = b.stored(Piece(weight, "scales", (*expert, slice(None), group)))
        row_scales = b.op("Gather", scales, np.int64(group), axis=1)
        return b.to_float(positive - negative) * weight_scales * row_scales

    return b.op("Squeeze", reduce(Value.__add__, map(term, range(groups.count))), [0])
