"""Visits nodes in topological order, without recursion, so that a graph may have any depth.

This does not use networkx. Every cached compile walks graphs, and must not pay for that import. The exact
order also numbers the nodes in records, and so decides the generated code and its tuning key.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from ffncc.ir.nodes import Node

T = TypeVar("T")


def postorder(roots: Iterable[T], inputs: Callable[[T], Sequence[T]], stop: Container[T]) -> tuple[T, ...]:
    """Lists what `roots` need in any acyclic graph, each after its inputs, up to but without `stop`."""
    order: dict[T, None] = {}
    pending = [(root, False) for root in list(roots)[::-1]]
    while pending:
        node, ready = pending.pop()
        if ready:
            order[node] = None
        elif node not in order and node not in stop:
            pending += [(node, True), *((source, False) for source in inputs(node)[::-1])]
    return tuple(order)


def walk(roots: Node | Iterable[Node], stop: Container[Node] = ()) -> tuple[Node, ...]:
    """The nodes that `roots` need, each after its inputs, without those at and behind `stop`."""
    return postorder([roots] if isinstance(roots, Node) else roots, attrgetter("inputs"), stop)


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """`root`, rebuilt with each key of `replacements` swapped for its value."""
    rebuilt = dict(replacements)
    for node in walk(root, replacements):
        rebuilt[node] = node.with_inputs(rebuilt.__getitem__)
    return rebuilt[root]
