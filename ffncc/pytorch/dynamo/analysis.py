"""Finds the shapes, weights and effects of a graph from torch.compile."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from ffncc.pytorch.code.modules import FLOATS
from ffncc.pytorch.dynamo.effects import Effects, example
from ffncc.pytorch.running.operators import BLOCK


def size_of(size: Any) -> Any:
    """Gives a size as an int, or as a SymPy expression."""
    found = size.node.expr if isinstance(size, torch.SymInt) else size
    return found if isinstance(found, int) or not found.is_number else int(found)


def leading(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(size_of, example(node).shape[:-1]))


def is_plain(value: object) -> bool:
    """Says whether a kernel can read such a tensor."""
    if type(value) is not FakeTensor or value.layout != torch.strided or value.is_neg():
        return False
    return value.device.type == "cpu" and value.dtype in FLOATS


def function_of(node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


class GraphInfo:
    """What is known of a graph before its weights are.

    `stored` are the arguments that are weights, and `numbers` those that are a module's float attributes.
    `sizes` has the argument for each symbolic size. An `obstacle` says why nothing can be compiled.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.module, graph = module, module.graph
        self.places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.sizes = {size_of(example(n)): n for n in self.places if isinstance(example(n), torch.SymInt)}
        self._use_size_arguments()
        self.effects = Effects(module, inputs)
        written = set(filter(self.effects.is_written, self.places))
        self.writes_arguments = bool(written)
        self.stored = set(filter(_is_weight, self.places)) - written
        self.numbers = set(filter(_is_attribute, self.places))
        self.dtypes = {torch.float32, *(example(n).dtype for n in self.stored)}
        blocks = graph.find_nodes(op="call_function", target=BLOCK)
        self.dtypes |= {y.dtype for block in blocks for y in example(block)}
        self.first_handle: int | None = blocks[0].args[2] if blocks else None
        self.obstacle = self._obstacle()

    def _obstacle(self) -> str | None:
        nodes = self.module.graph.nodes
        tensors = [each for node in nodes for each in tree_leaves(example(node)) if isinstance(each, Tensor)]
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        if any(map(is_wrapped, tensors)) or any("_dual" in name_of(node) for node in nodes):
            return "it uses torch.func or forward differentiation"
        if (devices := {each.device.type for each in tensors if each.ndim}) and "cpu" not in devices:
            return "its tensors are not on the CPU; on a GPU, ffncc.accelerate puts the kernels in"
        if self.effects.changes_layout:
            return "it changes a tensor's shape or storage in place"
        return None

    def _use_size_arguments(self) -> None:
        """Takes sizes from the arguments, so that asking for one keeps no value out of a kernel."""
        graph = self.module.graph
        for node in reversed(graph.nodes):
            value = example(node)
            if node not in self.places and isinstance(value, torch.SymInt) and size_of(value) in self.sizes:
                node.replace_all_uses_with(self.sizes[size_of(value)])


def _source(node: fx.Node) -> str:
    return str(node.meta["grapharg"].source.name)


def _is_weight(node: fx.Node) -> bool:
    value = example(node)
    return is_plain(value) and (isinstance(value, nn.Parameter) or "._buffers[" in _source(node))


def _is_attribute(node: fx.Node) -> bool:
    """Says whether a value is a float such as a norm's eps, which dynamic shapes turn into a tensor."""
    argument = node.meta["grapharg"]
    is_float = argument.pass_arg_as_tensor and example(node).dtype == torch.float64
    return bool(is_float and re.search(r"\.\w+$", _source(node)))
