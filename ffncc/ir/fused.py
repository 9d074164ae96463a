"""The fused node: work that a kernel does in one sweep, with no value written in between."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ffncc.ir.nodes import MatMul, Node, Route
from ffncc.ir.walk import substitute, walk
from ffncc.ir.weights import Weight


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Node):
    """A group of nodes with the value of `body`. Its members go from `body` back to, not into, `operands`.

    Nothing outside reads a member other than `body`. `ffncc.passes.fuse` says what may be fused.
    """

    body: Node
    operands: tuple[Node, ...]

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return self.operands

    @cached_property
    def members(self) -> tuple[Node, ...]:
        return walk(self.body, set(self.operands))

    @cached_property
    def matmuls(self) -> tuple[MatMul, ...]:
        """The members that are matmuls: none, one, or a gate and an up of equal shape and storage."""
        return tuple(node for node in self.members if isinstance(node, MatMul))

    @property
    def source(self) -> Node:
        """The operand that the matmuls read."""
        return self.matmuls[0].x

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


def members_of(node: Node) -> tuple[Node, ...]:
    """The primitive nodes that `node` stands for, the last of which is its value."""
    return node.members if isinstance(node, Fused) else (node,)
