"""An ONNX model, as the partitioner wants to see it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ffncc.frontends.terms import ROW, NotRowwise, Opaque, Tensor
from ffncc.hosts.partitioner import Operation, Partitioning, find_partitions
from ffncc.ir import Array, Weight
from ffncc.onnxruntime.attention import with_attention_fused
from ffncc.onnxruntime.facts import Facts
from ffncc.onnxruntime.model import Model, attributes_of, operator_of, reads_of
from ffncc.onnxruntime.tidy import with_shapes_from_afar, without_detours

_FLOAT32 = np.dtype(np.float32)
_PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm")
# A kernel's results take their leading axes from its inputs, so nothing in it may change them.
_MOVING = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MANY = frozenset({"tokens"})


def partition_model(model: Model) -> tuple[Partitioning, Facts]:
    facts = Facts(model)
    nodes = with_shapes_from_afar(with_attention_fused(without_detours(model.nodes, facts), facts), facts)
    _state_fixed_sizes(model, facts)
    names: Counter[str] = Counter()
    operations = []
    for node in nodes:
        name = node.name or next(filter(None, node.output))
        while name in names:  # A part goes by its first node's name.
            names[name] += 1
            name = f"{name} ({names[name]})"
        names[name] = 1
        operations.append(
            Operation(node, name, reads_of(node), [output or object() for output in node.output])
        )
    return find_partitions(operations, model.outputs, _Host(nodes, facts), _weight), facts


def _state_fixed_sizes(model: Model, facts: Facts) -> None:
    """A session shows those that it can infer of its outputs, and it infers none through a kernel."""
    for port in model.frame.graph.output:
        for dim, size in zip(port.type.tensor_type.shape.dim, facts.dims.get(port.name, ()), strict=False):
            if isinstance(size, int):
                dim.dim_value = size


def _weight(name: str, values: Array) -> Weight:
    return Weight.checked(name, np.ascontiguousarray(values, np.float32 if values.dtype == bool else None))


class _Host:
    def __init__(self, nodes: Sequence[NodeProto], facts: Facts) -> None:
        self.facts, self.translator = facts, facts.model.translator
        self._depths: dict[str, int] = {}  # A product with a float32 matrix shows what its operand is.
        for node in (node for node in nodes if operator_of(node) in _PRODUCTS):
            (x, matrix, *_), flags = node.input, attributes_of(node)
            is_stored = matrix in facts.constants and facts.types[matrix] == TensorProto.FLOAT
            if is_stored and facts.rank(matrix) == 2 and not flags.get("transA"):
                self._depths[x] = facts.constants[matrix].constant.shape[bool(flags.get("transB"))]

    def source(self, value: Any) -> Tensor:
        facts, terms = self.facts, self.translator.terms
        if value in facts.constants:
            return facts.constants[value]
        dims, kind = facts.dims.get(value), facts.types.get(value)
        width = dims[-1] if dims and isinstance(dims[-1], int) and dims[-1] else self._depths.get(value)
        if dims != () and (kind == TensorProto.FLOAT or (not kind and value in self._depths)):
            # Other sizes that differ are broadcast when the model runs.
            axes = (*(1 if size == 1 else _MANY for size in dims[:-1]), ROW) if dims else None
            return Tensor.input(terms, value, width, axes, _FLOAT32)
        what = f"holds {helper.tensor_dtype_to_np_dtype(kind).name}" if kind else "has an unknown type"
        reason = f"reads a value that {'is one number' if dims == () else what}, and not rows of float32"
        return Tensor(terms, terms.make("opaque", detail=Opaque("Input", reason)))

    def translate(self, operation: Operation, tensors: Mapping[Any, Tensor]) -> Sequence[Tensor]:
        node: NodeProto = operation.node
        if all(name in self.facts.constants for name in node.output):
            return [self.facts.constants[name] for name in node.output]
        inputs = [tensors.get(name) for name in node.input]
        computed = [x for x in inputs if x and not x.is_constant]
        if operator_of(node) == "Gather" and node.input[0] in self.facts.constants:
            raise NotRowwise("looks rows up in a table")
        if operator_of(node) in _MOVING:
            raise NotRowwise("changes the axes")
        made = self.facts.model.translate(node, inputs)
        for tensor in made if any(not x.is_constant for x in made) else ():
            self._check(node, tensor, computed)
        extra = Opaque(node.op_type, "reads an output that ffncc does not compute")
        missing = Tensor(self.translator.terms, self.translator.terms.make("opaque", detail=extra))
        return [*made, *[missing] * (len(node.output) - len(made))]

    def _check(self, node: NodeProto, result: Tensor, computed: list[Tensor]) -> None:
        if result.term.op == "opaque":
            return
        if result.dtype is not None and result.dtype != _FLOAT32 and not result.is_bool:
            raise NotRowwise(f"gives {result.dtype.name}, and kernels compute in float32")
        rank = max((x.rank or 1 for x in computed), default=1)
        others = node.input[2:] if operator_of(node) in _PRODUCTS else node.input
        grows = any((self.facts.rank(name) or 0) > rank for name in others if name in self.facts.constants)
        is_known = all(x.rank for x in computed)
        if not result.is_rows or grows or (is_known and result.rank != rank):
            raise NotRowwise("changes the axes")
