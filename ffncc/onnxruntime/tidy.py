"""Takes out of a model what only its exporter needed, and what would cut a partition or hide attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from ffncc.onnxruntime.facts import Facts
from ffncc.onnxruntime.model import attributes_of, needed, operator_of
from ffncc.onnxruntime.sizes import Size, Symbolic


def without_detours(nodes: Sequence[NodeProto], facts: Facts) -> list[NodeProto]:
    """It adds every node to `facts`. Each value keeps its name."""
    makers: dict[str, NodeProto] = {}
    tidied = []
    for node in nodes:
        _skip_identities(node, makers)
        facts.add(node)
        *before, last = _shortcut(node, makers, facts) or [node]
        for added in before:
            facts.add(added)
        for place, each in enumerate([*before, last] if last is not node and node.name else ()):
            each.name = f"{node.name} ({place + 1})"
        tidied += [*before, last]
        makers |= {name: each for each in (*before, last) for name in each.output}
    return needed(tidied, facts.model.outputs)


def _skip_identities(node: NodeProto, makers: dict[str, NodeProto]) -> None:
    for place, name in enumerate(node.input):
        if operator_of(makers.get(name)) == "Identity":
            node.input[place] = makers[name].input[0]


def _shortcut(node: NodeProto, makers: dict[str, NodeProto], facts: Facts) -> list[NodeProto] | None:
    operator, y = operator_of(node), node.output[0]
    if operator not in ("Cast", "Expand", "Reshape") or y in facts.constants:
        return None
    known = facts.types if operator == "Cast" else facts.dims
    if y in known and known[y] == known.get(node.input[0]):
        return [facts.model.node("Identity", node.input[0], output=y)]
    middle = makers.get(node.input[0])
    flat = makers.get(middle.input[0]) if middle and middle.input else None
    if not (operator == "Reshape" and middle and flat and operator_of(flat) in ("Reshape", "Flatten")):
        return None
    x = flat.input[0]
    before, between, after = (facts.dims.get(name, ()) for name in (x, flat.output[0], y))
    if operator_of(middle) == "Transpose":
        swaps = attributes_of(middle).get("perm") == [0, 2, 1] and len(before) > 2
        if swaps and between[1:] == before[-2:] and after == (*before[:-2], *before[:-3:-1]):
            rank = len(before)
            return [facts.model.node("Transpose", x, output=y, perm=[*range(rank - 2), rank - 1, rank - 2])]
    elif len(before) == len(after) > 1 and between[1:] == before[-1:] and after[:-1] == before[:-1]:
        return _on_any_rank(middle, x, y, facts)
    return None


def _on_any_rank(product: NodeProto, x: str, y: str, facts: Facts) -> list[NodeProto] | None:
    """A product of rows that were flattened for it."""
    settings, new = attributes_of(product), facts.model.node
    if operator_of(product) not in ("Gemm", "MatMul") or facts.rank(matrix := product.input[1]) != 2:
        return None
    biases = list(filter(None, product.input[2:]))
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    if not is_plain or any(facts.rank(bias) != 1 for bias in biases):
        return None
    nodes = [new("Transpose", matrix)] if settings.get("transB") else []
    nodes.append(new("MatMul", x, nodes[0].output[0] if nodes else matrix, output="" if biases else y))
    return [*nodes, *(new("Add", nodes[-1].output[0], bias, output=y) for bias in biases)]


def with_shapes_from_afar(nodes: Sequence[NodeProto], facts: Facts) -> list[NodeProto]:
    """Computes each shape once, from the first values that have its sizes.

    A kernel then need not give a value whose shape was read, and a short call runs far fewer nodes.
    """
    model, shapes = facts.model, _Shapes(facts)
    holding = {name for node in needed(nodes, model.outputs, shapes_count=False) for name in node.output}
    shapes.note([port.name for port in model.frame.graph.input])
    replaced: dict[str, NodeProto] = {}
    for node in nodes:
        y = node.output[0]
        if y in facts.entries and facts.types.get(y) == TensorProto.INT64 and shapes.can_make(y):
            replaced[y] = model.node("Identity", shapes.made(facts.entries[y]), output=y)
            shapes.nodes.append(replaced[y])
        else:
            _skip_identities(node, replaced)
            shapes.nodes.append(node)
            shapes.note([name for name in node.output if name in holding])
    return needed(shapes.nodes, model.outputs)


class _Shapes:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.nodes: list[NodeProto] = []
        self._holders: dict[Size, tuple[str, int]] = {}
        self._made: dict[object, str] = {}

    def note(self, names: Sequence[str]) -> None:
        for name in names:
            for axis, size in enumerate(self.facts.dims.get(name, ())):
                self._holders.setdefault(size, (name, axis))

    def can_make(self, name: str) -> bool:
        entries = self.facts.entries[name]
        return entries.ndim < 2 and all(isinstance(n, int) or n in self._holders for n in entries.flat)

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        if (key := (operator, inputs, repr(attributes))) not in self._made:
            self.nodes.append(node := self.facts.model.node(operator, *inputs, **attributes))
            self.facts.add(node)
            self._made[key] = node.output[0]
        return self._made[key]

    def made(self, entries: Any) -> str:
        if not any(isinstance(size, Symbolic) for size in entries.flat):
            return self._node("Constant", value=onnx.numpy_helper.from_array(entries.astype(np.int64)))
        if entries.size > 1:
            return self._node("Concat", *self._each(entries), axis=0)
        holder, axis = self._holders[entries.item()]
        return self._node(
            "Gather", self._node("Shape", holder), self.made(np.full(entries.shape, axis, object))
        )

    def _each(self, entries: Any) -> Iterator[str]:
        return (self.made(entries[place : place + 1]) for place in range(len(entries)))
