"""Finds attention that is written out as matmuls and a softmax, and puts one node in its place.

The node's inputs are q, k, v and the masks, in the order in which they apply to the scores. Its attributes
`mask_kinds` and `fills` have a `MaskKind` and a number for each mask. `depth` and `width` are the heads'
sizes, where those are known. The written model's `number` names its kernel, and with that its precision.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ffncc.frontends.onnx.reader import operator_of
from ffncc.hosts.attention import AttentionKernel
from ffncc.onnxruntime.graphs import computed_nodes, inputs_of
from ffncc.onnxruntime.model import DOMAIN, SourceModel
from ffncc.onnxruntime.shape_inference import ShapeInference
from ffncc.runtime.abi import MaskKind

ATTENTION = f"{DOMAIN}.Attention"
MOST_MASKS = 3
# The kernel scales q first, which must not overflow or vanish where the model's does not.
_LARGEST_SCALE = 1e30


@dataclass(frozen=True)
class _Mask:
    """A tensor that is added to the scores, or a condition that selects between them and `fill`."""

    kind: MaskKind
    value: ir.Value
    fill: float = 0.0


def fuse_attention(model: SourceModel, shapes: ShapeInference) -> None:
    """Replaces the last node of each attention. The others stay for as long as their shapes are read."""
    fuser = _Fuser(model, shapes)
    for node in list(model.graph):
        if operator_of(node) == "Softmax":
            fuser.fuse(node)


def attention_kernels(nodes: Iterable[ir.Node]) -> dict[str, AttentionKernel]:
    """Gives each attention node's float32 kernel, by the node's name. Equal nodes share one."""
    shared = functools.cache(AttentionKernel)
    return {
        str(node.name): shared(node.attributes.get_int("depth"), node.attributes.get_int("width"), "float32")
        for node in nodes
        if operator_of(node) == ATTENTION
    }


class _Fuser:
    """Matches the nodes around a softmax, whose intermediate values nothing else may read."""

    def __init__(self, model: SourceModel, shapes: ShapeInference) -> None:
        self.model, self.shapes = model, shapes
        self._shape_only = set(model.graph) - computed_nodes(model.graph)

    def fuse(self, softmax: ir.Node) -> None:
        shapes, [x] = self.shapes, inputs_of(softmax)
        rank, axis = shapes.rank(x), softmax.attributes.get_int("axis", -1 if shapes.opset >= 13 else 1)
        if rank not in (3, 4) or axis % rank != rank - 1 or shapes.types.get(x) != ir.DataType.FLOAT:
            return
        weights, zeroes_nan = self._after_nan_removal(softmax.outputs[0])
        second, scores = self._only_reader(weights, "MatMul"), self._scores(x)
        if not second or second.inputs[0] is not weights or not scores:
            return
        first, scale, masks = scores
        # With any other masks, saved plans have the factors of q and k in the kernel that makes them.
        takes_factors = all(
            mask.kind == MaskKind.ADD or (not place and mask.fill <= -1e30)
            for place, mask in enumerate(masks)
        )
        operands = [self._operand(value, rank, takes_factors) for value in inputs_of(first)]
        operands.append(self._operand(inputs_of(second)[1], rank, takes_factors=False))
        values, orders, factors = zip(*operands, strict=True)
        scale *= math.prod(factors)
        if (
            any(shapes.rank(each) != rank for each in values)
            or not 1 / _LARGEST_SCALE < abs(scale) < _LARGEST_SCALE
        ):
            return
        last = self._only_reader(second.outputs[0], "Transpose") or second
        order = _permutation(last, rank) if last is not second else range(rank)
        casts = {  # All of the operator's inputs are floats.
            mask.value: self.model.new_node("Cast", mask.value, to=int(ir.DataType.FLOAT))
            for mask in masks
            if mask.kind != MaskKind.ADD
        }
        attention = self.model.new_node(
            "Attention",
            *values,
            *(casts[mask.value].outputs[0] if mask.value in casts else mask.value for mask in masks),
            domain=DOMAIN,
            axes=[*orders[0], *orders[1], *orders[2], *np.argsort(order).tolist()],
            depth=self._size(values[0], orders[0][-1]) or self._size(values[1], orders[1][-2]),
            width=self._size(values[2], orders[2][-1]),
            scale=scale,
            zeroes_nan=int(zeroes_nan),
            mask_kinds=[int(mask.kind) for mask in masks] or None,
            fills=[mask.fill for mask in masks] or None,
        )
        shapes.replace(last, [*casts.values(), attention])

    def _size(self, value: ir.Value, axis: int) -> int | None:
        size = self.shapes.dims[value][axis]
        return size if isinstance(size, int) and size > 0 else None

    def _readers(self, value: ir.Value) -> list[ir.Node | None]:
        """Lists the nodes that read a value's numbers, with None for the graph's outputs."""
        nodes = (node for node, _ in value.uses() if node not in self._shape_only)
        readers: list[ir.Node | None] = [node for node in nodes if operator_of(node) != "Shape"]
        return readers + [None] * value.is_graph_output()

    def _only_reader(self, value: ir.Value, operator: str) -> ir.Node | None:
        match self._readers(value):
            case [ir.Node() as node] if operator_of(node) == operator and node.graph is self.model.graph:
                return node
        return None

    def _private_producer(self, value: ir.Value) -> ir.Node | None:
        """Gives the producer of a value that has just one reader."""
        return value.producer() if len(self._readers(value)) == 1 else None

    def _after_nan_removal(self, weights: ir.Value) -> tuple[ir.Value, bool]:
        """Steps over Where(IsNaN(weights), 0, weights), by which PyTorch zeroes a fully masked row."""
        readers = {operator_of(node): node for node in self._readers(weights)}
        test, where = readers.get("IsNaN"), readers.get("Where")
        if test and where and len(self._readers(weights)) == 2:
            condition, fill, kept = inputs_of(where)
            is_tested = condition is test.outputs[0] and self._only_reader(condition, "Where")
            if is_tested and kept is weights and self._number(fill) == 0:
                return where.outputs[0], True
        return weights, False

    def _number(self, value: ir.Value) -> float | None:
        """Gives the one number in a constant that cannot add axes to a result."""
        constant = self.shapes.constants.get(value)
        return constant.term.number if constant and len(constant.constant.shape) <= 1 else None

    def _unscaled(self, node: ir.Node | None) -> tuple[ir.Value, float] | None:
        """Gives the operand and the factor of a node that scales by a constant other than zero."""
        if node and operator_of(node) in ("Mul", "Div"):
            a, b = inputs_of(node)
            if number := self._number(b):
                return a, number if operator_of(node) == "Mul" else 1 / number
            if operator_of(node) == "Mul" and (number := self._number(a)):
                return b, number
        return None

    def _masks(self, node: ir.Node | None) -> list[tuple[ir.Value, _Mask]]:
        """Lists the ways to read a node as some scores and a mask on them."""
        if node and operator_of(node) == "Add":
            a, b = inputs_of(node)
            return [(a, _Mask(MaskKind.ADD, b)), (b, _Mask(MaskKind.ADD, a))]
        if node and operator_of(node) == "Where":
            condition, a, b = inputs_of(node)
            ways = (
                (a, MaskKind.FILL_WHERE_FALSE, self._number(b)),
                (b, MaskKind.FILL_WHERE_TRUE, self._number(a)),
            )
            return [(scores, _Mask(kind, condition, fill)) for scores, kind, fill in ways if fill is not None]
        return []

    def _scores(self, value: ir.Value, room: int = MOST_MASKS) -> tuple[ir.Node, float, list[_Mask]] | None:
        """Gives the matmul that makes these scores, its factor, and the masks that follow, in order."""
        node, scale = self._private_producer(value), 1.0
        for scores, mask in self._masks(node) if room else ():
            if found := self._scores(scores, room - 1):
                return found[0], found[1], [*found[2], mask]
        while pair := self._unscaled(node):
            node, scale = self._private_producer(pair[0]), scale * pair[1]
        return (node, scale, []) if node and operator_of(node) == "MatMul" else None

    def _operand(self, value: ir.Value, rank: int, takes_factors: bool) -> tuple[ir.Value, list[int], float]:
        """Steps back over transposes and factors, to give the source, its order of axes and the factor."""
        order, factor = list(range(rank)), 1.0
        while (node := value.producer()) and self.shapes.rank(value) == rank:
            if operator_of(node) == "Transpose":
                value, order = inputs_of(node)[0], [_permutation(node, rank)[axis] for axis in order]
            elif takes_factors and (pair := self._unscaled(node)):
                value, factor = pair[0], factor * pair[1]
            else:
                break
        return value, order, factor


def _permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(transpose.attributes.get_ints("perm", range(rank)[::-1]))
