"""Rewrites that remove what only a model's exporter needed, and what would split a partition."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ffncc.frontends.onnx.reader import operator_of
from ffncc.ir import Array
from ffncc.onnxruntime.graphs import computed_nodes, inputs_of
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.shape_inference import ShapeInference
from ffncc.onnxruntime.sizes import Size, Symbolic


def simplify(model: SourceModel) -> ShapeInference:
    """Infers each node's shapes, and removes the casts, expansions and reshapes that they prove needless."""
    shapes = ShapeInference(model)
    for node in list(model.graph):
        shapes.add(node)
        if new := _simpler(node, shapes):
            for place, each in enumerate(new if node.name else ()):
                each.name = f"{node.name} ({place + 1})"
            shapes.replace(node, new)
            node = new[-1]
        _bypass_identity(node)
    RemoveUnusedNodesPass()(model.ir)
    return shapes


def _bypass_identity(node: ir.Node) -> None:
    # IdentityEliminationPass would reorder a partition's outputs, which saved plans fix.
    if operator_of(node) == "Identity":
        for reader, place in node.outputs[0].uses():
            if reader.graph is node.graph:
                reader.replace_input_with(place, node.inputs[0])


def _simpler(node: ir.Node, shapes: ShapeInference) -> list[ir.Node] | None:
    """Gives nodes that compute the same as `node` more directly."""
    operator, y = operator_of(node), node.outputs[0]
    if operator not in ("Cast", "Expand", "Reshape") or y in shapes.constants or not inputs_of(node):
        return None
    known, source = shapes.types if operator == "Cast" else shapes.dims, inputs_of(node)[0]
    if y in known and known[y] == known.get(source):
        return [shapes.model.new_node("Identity", source)]
    middle = source.producer()
    flatten = next(iter(middle.predecessors()), None) if middle else None
    if not (operator == "Reshape" and middle and flatten and operator_of(flatten) in ("Reshape", "Flatten")):
        return None
    x, flat = inputs_of(flatten)[0], flatten.outputs[0]
    if middle.inputs[0] is not flat:
        return None
    before, between, after = (shapes.dims.get(value, ()) for value in (x, flat, y))
    if operator_of(middle) == "Transpose":
        swaps = list(middle.attributes.get_ints("perm", ())) == [0, 2, 1] and (rank := len(before)) > 2
        if swaps and between[1:] == before[-2:] and after == (*before[:-2], *before[:-3:-1]):
            return [shapes.model.new_node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])]
    elif len(before) == len(after) > 1 and between[1:] == before[-1:] and after[:-1] == before[:-1]:
        return _unflattened_product(middle, x, shapes)
    return None


def _unflattened_product(product: ir.Node, x: ir.Value, shapes: ShapeInference) -> list[ir.Node] | None:
    """Gives the same product on `x` itself, whose rows were flattened for it."""
    if operator_of(product) not in ("Gemm", "MatMul"):
        return None
    (_, matrix, *biases), settings, new = inputs_of(product), product.attributes, shapes.model.new_node
    is_plain = settings.get_float("alpha", 1) == settings.get_float("beta", 1) == 1
    has_plain_operands = shapes.rank(matrix) == 2 and all(shapes.rank(bias) == 1 for bias in biases)
    if not is_plain or not has_plain_operands or settings.get_int("transA"):
        return None
    nodes = [new("Transpose", matrix)] if settings.get_int("transB") else []
    nodes.append(new("MatMul", x, nodes[0].outputs[0] if nodes else matrix))
    return [*nodes, *(new("Add", nodes[-1].outputs[0], bias) for bias in biases)]


def hoist_shapes(model: SourceModel, shapes: ShapeInference) -> None:
    """Computes each shape once, from the earliest values that have its sizes.

    A kernel then need not give a value just for its shape, and a short call runs far fewer nodes.
    """
    computed, builder = computed_nodes(model.graph), _ShapeBuilder(shapes)
    builder.offer(model.inputs)
    for node in list(model.graph):
        if len(node.outputs) == 1 and builder.can_build(node.outputs[0]):
            identity = model.new_node("Identity", builder.build(shapes.entries[node.outputs[0]], node))
            shapes.replace(node, [identity])
            _bypass_identity(identity)
        elif node in computed:
            builder.offer(list(node.outputs))
    RemoveUnusedNodesPass()(model.ir)


class _ShapeBuilder:
    """Adds the nodes that compute a shape, and reuses those that it has added before."""

    def __init__(self, shapes: ShapeInference) -> None:
        self.shapes = shapes
        self._sources: dict[Size, tuple[ir.Value, int]] = {}
        self._built: dict[object, ir.Value] = {}

    def offer(self, values: list[ir.Value]) -> None:
        """Lets later shapes read their sizes from these values."""
        for value in values:
            for axis, size in enumerate(self.shapes.dims.get(value, ())):
                self._sources.setdefault(size, (value, axis))

    def can_build(self, value: ir.Value) -> bool:
        entries = self.shapes.entries.get(value)
        if entries is None or self.shapes.types.get(value) != ir.DataType.INT64:
            return False
        return entries.ndim < 2 and all(isinstance(n, int) or n in self._sources for n in entries.flat)

    def build(self, entries: Array, before: ir.Node) -> ir.Value:
        """Gives a value that holds `entries`. Any new nodes go `before` that one."""

        def added(key: object, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            if (key := (key, operator, inputs)) not in self._built:
                before.prepend(node := self.shapes.model.new_node(operator, *inputs, **attributes))
                self.shapes.add(node)
                self._built[key] = node.outputs[0]
            return self._built[key]

        if not any(isinstance(size, Symbolic) for size in entries.flat):
            return added(repr(entries.tolist()), "Constant", value=ir.tensor(entries.astype(np.int64)))
        if entries.size > 1:
            return added(None, "Concat", *(self.build(each, before) for each in entries[:, None]), axis=0)
        source, axis = self._sources[entries.item()]
        index = self.build(np.full(entries.shape, axis, object), before)
        return added(None, "Gather", added(None, "Shape", source), index)
