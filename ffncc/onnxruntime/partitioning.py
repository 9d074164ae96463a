"""Simplifies an ONNX model, and describes its nodes to the partitioner."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ffncc.frontends.onnx.reader import operator_of
from ffncc.frontends.terms import ROW, NotRowwise, Opaque, Tensor
from ffncc.hosts.partitioner import Operation, Partitioning, find_partitions
from ffncc.onnxruntime.attention import fuse_attention
from ffncc.onnxruntime.graphs import inputs_of, reads_of
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.shape_inference import ShapeInference
from ffncc.onnxruntime.simplify import hoist_shapes, simplify

_FLOAT32 = np.dtype(np.float32)
_PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm")
# A kernel's results take their leading axes from its inputs, so nothing in it may change them.
_MOVING = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MANY = frozenset({"tokens"})


def partition_model(model: SourceModel) -> tuple[Partitioning, ShapeInference]:
    """Rewrites the model's graph in place, and finds its partitions."""
    shapes = simplify(model)  # First, since an exporter's reshapes hide attention.
    fuse_attention(model, shapes)
    hoist_shapes(model, shapes)  # Last, so that no shape keeps the inside of an attention alive.
    _declare_fixed_sizes(model, shapes)
    names: Counter[str] = Counter()
    operations = []
    for node in model.graph:
        name = node.name or next(value.name for value in node.outputs if value.name)
        while name in names:  # A partition goes by its first node's name.
            names[name] += 1
            name = f"{name} ({names[name]})"
        names[name] = 1
        operations.append(Operation(node, name, reads_of(node), node.outputs))
    return find_partitions(operations, model.graph.outputs, _OnnxSupport(model, shapes)), shapes


def _declare_fixed_sizes(model: SourceModel, shapes: ShapeInference) -> None:
    """Writes the outputs' fixed sizes into the model, since ONNX Runtime infers none through a kernel."""
    for port, value in zip(model.frame.graph.output, model.graph.outputs, strict=True):
        for dim, size in zip(port.type.tensor_type.shape.dim, shapes.dims.get(value, ()), strict=False):
            if isinstance(size, int):
                dim.dim_value = size


class _OnnxSupport:
    """The partitioner's `OperatorSupport` for an ONNX graph."""

    def __init__(self, model: SourceModel, shapes: ShapeInference) -> None:
        self.model, self.shapes, self.terms = model, shapes, model.translator.terms
        self._widths: dict[ir.Value, int] = {}  # A product with a float32 matrix shows what its operand is.
        for node in (node for node in model.graph if operator_of(node) in _PRODUCTS):
            (x, matrix, *_), flag = inputs_of(node), node.attributes.get_int
            is_stored = matrix in shapes.constants and shapes.types[matrix] == ir.DataType.FLOAT
            if is_stored and shapes.rank(matrix) == 2 and not flag("transA"):
                self._widths[x] = shapes.constants[matrix].constant.shape[bool(flag("transB"))]

    def source(self, value: ir.Value) -> Tensor:
        if value in self.shapes.constants:
            return self.shapes.constants[value]
        dims, kind = self.shapes.dims.get(value), self.shapes.types.get(value)
        width = dims[-1] if dims and isinstance(dims[-1], int) and dims[-1] else self._widths.get(value)
        if dims != () and (kind == ir.DataType.FLOAT or (not kind and value in self._widths)):
            # Other sizes that differ are broadcast when the model runs.
            axes = (*(1 if size == 1 else _MANY for size in dims[:-1]), ROW) if dims else None
            return Tensor.input(self.terms, str(value.name), width, axes, _FLOAT32)
        what = f"holds {ir.DataType(kind).numpy().name}" if kind else "has an unknown type"
        reason = f"reads a value that {'is one number' if dims == () else what}, and not rows of float32"
        return self._opaque("Input", reason)

    def translate(self, operation: Operation, tensors: Mapping[Any, Tensor]) -> Sequence[Tensor]:
        node, constants = operation.node, self.shapes.constants
        if all(value in constants for value in node.outputs):
            return [constants[value] for value in node.outputs]
        if operator_of(node) == "Constant":
            raise NotRowwise("holds no real numbers")
        if operator_of(node) == "Gather" and node.inputs[0] in constants:
            raise NotRowwise("looks rows up in a table")
        if operator_of(node) in _MOVING:
            raise NotRowwise("changes the axes")
        inputs = [tensors.get(value) for value in node.inputs]
        made = self.model.translate(node, inputs)
        for tensor in made if any(not x.is_constant for x in made) else ():
            self._check(node, tensor, [x for x in inputs if x and not x.is_constant])
        missing = self._opaque(node.op_type, "reads an output that ffncc does not compute")
        return [*made, *[missing] * (len(node.outputs) - len(made))]

    def _opaque(self, operator: str, reason: str) -> Tensor:
        return Tensor(self.terms, self.terms.make("opaque", detail=Opaque(operator, reason)))

    def _check(self, node: ir.Node, result: Tensor, computed: list[Tensor]) -> None:
        """Refuses a result that is not rows of float32 with the axes of the `computed` inputs."""
        if result.term.op == "opaque":
            return
        if result.dtype is not None and result.dtype != _FLOAT32 and not result.is_bool:
            raise NotRowwise(f"gives {result.dtype.name}, and kernels compute in float32")
        rank = max((x.rank or 1 for x in computed), default=1)
        others = inputs_of(node)[2 if operator_of(node) in _PRODUCTS else 0 :]
        grows = any((self.shapes.rank(each) or 0) > rank for each in others if each in self.shapes.constants)
        is_known = all(x.rank for x in computed)
        if not result.is_rows or grows or (is_known and result.rank != rank):
            raise NotRowwise("changes the axes")
