"""Describes a graph from torch.compile to the partitioner.

The partitions depend on no number of tokens, so that the graphs for other shapes need the same kernels.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from ffncc.compiler.built import Built
from ffncc.frontends.terms import ROW, NotRowwise, Opaque, Tensor, Terms, between, shared_weight
from ffncc.frontends.terms.arguments import leaves, mapped
from ffncc.frontends.terms.shapes import Count
from ffncc.frontends.tracing.torch import translate as translation
from ffncc.hosts.partitioner import Operation, Partitioning, find_partitions
from ffncc.pytorch.dynamo.analysis import GraphInfo, function_of, is_plain, leading, size_of
from ffncc.pytorch.dynamo.effects import example
from ffncc.pytorch.dynamo.joining import BlockOutput
from ffncc.pytorch.dynamo.rotary import rotated, translate_rotated
from ffncc.pytorch.running.operators import BLOCK
from ffncc.pytorch.running.runner import Runner


class DynamoSupport:
    """The `OperatorSupport` for FX nodes. `origins` has the arguments that each constant is made from."""

    def __init__(self, info: GraphInfo, args: Sequence[Any]) -> None:
        self.info, self.args, self.terms = info, args, Terms()
        self.origins: dict[fx.Node, set[fx.Node]] = {node: {node} for node in info.stored}
        self._after_products: set[fx.Node] = set()
        # An operation that gives several tensors is one with its items, unless something reads them whole.
        self.items = {node: items for node in info.module.graph.nodes if (items := _items(node))}

    def partition(self) -> Partitioning:
        ordered = self.info.effects.ordered
        folded = {item for items in self.items.values() for item in items}
        operations = [
            Operation(node, node.name, node.all_input_nodes, self.items.get(node, [node]), node in ordered)
            for node in self.info.module.graph.nodes
            if node not in self.info.places and node not in folded
        ]
        return find_partitions(operations, (), self, shared_weight)

    def source(self, node: fx.Node) -> Tensor | None:
        value = example(node)
        if node in self.info.stored:
            weight = self.args[self.info.places[node]]
            return Tensor.stored(self.terms, translation.constant(node.name, weight))
        if not isinstance(value, torch.Tensor):
            return None
        if is_plain(value) and value.ndim and isinstance(width := size_of(value.shape[-1]), int) and width:
            axes = (*[None] * (value.ndim - 1), ROW)
            return Tensor.input(self.terms, node.name, width, axes, np.dtype(np.float32))
        reason = "reads a value that is not rows of floats of one length, on the CPU"
        return Tensor(self.terms, self.terms.make("opaque", detail=Opaque("Input", reason)))

    def translate(self, operation: Operation, tensors: Mapping[Any, Tensor]) -> Sequence[Tensor]:
        node: fx.Node = operation.node
        if not self._after_products.isdisjoint(operation.inputs):
            self._after_products.update(operation.outputs)
        computed = [source for source, tensor in tensors.items() if not tensor.is_constant]
        made = self._block(node, tensors) if node.target is BLOCK else self._translated(node, tensors)
        made = [made[item.args[1]] for item in self.items[node]] if node in self.items else [made]
        if not all(isinstance(tensor, Tensor) for tensor in made):
            raise NotRowwise("gives something other than tensors")
        if all(tensor.is_constant for tensor in made):
            if computed or any(map(self.info.effects.is_written, operation.outputs)):
                raise NotRowwise("gives a constant that may change")
            self.origins |= dict.fromkeys(operation.outputs, self.origins_of(operation))
            return made
        # The partitioner knows these two kinds of view, and leaves them to the host if it reads them.
        sources = {tensor.term for tensor in tensors.values()}
        is_plain_view = all(tensor.term.op == "slice" or tensor.term in sources for tensor in made)
        if not is_plain_view and self.info.effects.is_exposed_view(node):
            raise NotRowwise("is a view that may be written to")
        if any(term.has_matrix for term in between(tensor.term for tensor in made)):
            self._after_products.update(operation.outputs)
        # Embeddings of positions and of words have the same shape only in a batch of one.
        is_join = sum(tensors[source].term.width != 1 for source in computed) > 1
        if is_join and operation.outputs[0] not in self._after_products:
            raise NotRowwise("joins values that no matrix has met")
        return [self._checked(*pair, computed) for pair in zip(made, operation.outputs, strict=True)]

    def origins_of(self, operation: Operation) -> set[fx.Node]:
        numbers = {number for source in operation.inputs if (number := self._number_behind(source))}
        return numbers.union(*(self.origins.get(source, ()) for source in operation.inputs))

    def _number_behind(self, node: fx.Node) -> Any:
        return node.target == "item" and node.args[0] in self.info.numbers and node.args[0]

    def _translated(self, node: fx.Node, tensors: Mapping[Any, Tensor]) -> Any:
        def argument(source: Any) -> Any:
            if not isinstance(source, fx.Node):
                return source
            if source in tensors:
                return tensors[source]
            if number := self._number_behind(source):
                return self.args[self.info.places[number]].item()
            if not isinstance(example(source), torch.SymInt):
                raise NotRowwise("takes an argument that is known only when it runs")
            return size if isinstance(size := size_of(example(source)), int) else Count(frozenset())

        if not tensors:
            raise NotRowwise("reads no tensor")
        args, kwargs = mapped(argument, (node.args, node.kwargs))
        if node.target is rotated:
            return translate_rotated(*args)
        return translation.translate(function_of(node), args, kwargs, self.info.dtypes)

    def _block(self, node: fx.Node, tensors: Mapping[Any, Tensor]) -> list[Tensor]:
        launcher = runner_of(node).launcher
        if not launcher.can_join:
            raise NotRowwise("is a block that keeps its own kernel")
        inputs = [tensors[source] for source in leaves(list(node.args[0]))]  # type: ignore[arg-type]
        assert isinstance(launcher.compiled, Built)
        callee, [width] = BlockOutput(launcher.compiled, launcher.place), launcher.output_widths
        call = self.terms.make("call", *(x.term for x in inputs), detail=callee, width=width)
        return [inputs[0].holding(call)]

    def _checked(self, tensor: Tensor, node: fx.Node, computed: list[fx.Node]) -> Tensor:
        """Raises unless a value has its operands' tokens, in a shape that the graph's arguments tell."""
        value = example(node)
        if tensor.term.op == "opaque":
            return tensor
        if not (is_plain(value) or tensor.is_bool) or tensor.rank != value.ndim or not tensor.is_rows:
            raise NotRowwise("gives something other than rows of floats")
        if tensor.term.width != size_of(value.shape[-1]) or len(set(map(leading, computed))) > 1:
            raise NotRowwise("broadcasts one token to several")
        if sum(not isinstance(size, int) and size not in self.info.sizes for size in leading(node)) > 1:
            raise NotRowwise("has a shape that is known only when it runs")
        return replace(tensor, axes=(*[None] * (value.ndim - 1), ROW))


def runner_of(node: fx.Node) -> Runner:
    return Runner.find(node.args[2])  # type: ignore[arg-type]


def _items(node: fx.Node) -> list[Any]:
    is_several = isinstance(example(node), list | tuple) and not isinstance(example(node), torch.Size)
    users = list(node.users) if is_several else []
    return users if all(u.target is operator.getitem and isinstance(u.args[1], int) for u in users) else []
