"""The one node that passes make: matmuls with the cheap work before and after them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from ffncc.ir.nodes import MatMul, Node, Route
from ffncc.ir.weights import Weight


def walk(root: Node, stop: Collection[Node] = ()) -> tuple[Node, ...]:
    """The nodes that `root` needs, each after its inputs, without those at and behind `stop`."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order and node not in stop:
            for source in node.inputs:
                visit(source)
            order[node] = None

    visit(root)
    return tuple(order)


def substitute(root: Node, replacements: dict[Node, Node]) -> Node:
    """`root`, rebuilt with each key of `replacements` swapped for its value."""
    rebuilt = dict(replacements)
    for node in walk(root, replacements):
        rebuilt[node] = node.with_inputs(rebuilt.__getitem__)
    return rebuilt[root]


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Node):
    """Means what `body` means. Its members are the nodes from `body` back to, but without, `operands`.

    The members are a `prologue` (a chain of norm, scale, dispatch and quantize), then `matmuls` (one,
    or a gate and an up of equal shape and storage) that read one `source`, then an `epilogue`. Nothing
    outside reads a member other than `body`.
    """

    body: Node
    operands: tuple[Node, ...]

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return self.operands

    @cached_property
    def members(self) -> tuple[Node, ...]:
        return walk(self.body, self.operands)

    @cached_property
    def matmuls(self) -> tuple[MatMul, ...]:
        return tuple(node for node in self.members if isinstance(node, MatMul))

    @property
    def source(self) -> Node:
        return self.matmuls[0].x

    @cached_property
    def prologue(self) -> tuple[Node, ...]:
        return walk(self.source, self.operands)

    @cached_property
    def epilogue(self) -> tuple[Node, ...]:
        return tuple(node for node in self.members if node not in self.prologue + self.matmuls)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for node in self.members for weight in node.weights)

    @cached_property
    def width(self) -> int:
        return self.body.width

    @cached_property
    def route(self) -> Route | None:
        return self.body.route

    def with_inputs(self, replacement: Callable[[Node], Node]) -> Node:
        changes = {operand: replacement(operand) for operand in self.operands}
        if all(old is new for old, new in changes.items()):
            return self
        return Fused(substitute(self.body, changes), tuple(dict.fromkeys(changes.values())))
