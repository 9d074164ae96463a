"""Visits nodes in topological order, without recursion, so that a graph may have any depth.

This does not use networkx. Every cached compile walks graphs, and must not pay for that import. The exact
order also numbers the nodes in records, and so decides the generated code and its tuning key.
"""

from collections.abc import Container, Iterable, Mapping

from ffncc.ir.nodes import Node


def walk(roots: Node | Iterable[Node], stop: Container[Node] = ()) -> tuple[Node, ...]:
    """The nodes that `roots` need, each after its inputs, without those at and behind `stop`."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in ([roots] if isinstance(roots, Node) else list(roots)[::-1])]
    while pending:
        node, ready = pending.pop()
        if ready:
            order[node] = None
        elif node not in order and node not in stop:
            pending += [(node, True), *((source, False) for source in node.inputs[::-1])]
    return tuple(order)


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """`root`, rebuilt with each key of `replacements` swapped for its value."""
    rebuilt = dict(replacements)
    for node in walk(root, replacements):
        rebuilt[node] = node.with_inputs(rebuilt.__getitem__)
    return rebuilt[root]
