"""Fusion: a value that only one sweep over the channels needs is computed in that sweep, and never stored.

Going back from the outputs, a node joins the group that all its readers are in, so branches that meet
again stay together. A group takes in one matmul, or a gate and an up, if the rest of it is elementwise.
"""

import dataclasses

from ffncc import ir
from ffncc.ir import Fused, Graph, MatMul, Node
from ffncc.ir.walk import substitute
from ffncc.passes.driver import Changed

# A longer chain is cut, which keeps its values in registers and its code quick to build.
MAX_MEMBERS = 64

# Each channel of these depends only on that channel of their inputs.
ELEMENTWISE = ir.Bias | ir.Scale | ir.Activation | ir.Clip | ir.Multiply | ir.Residual | ir.Pointwise
# These need other channels or rows of their input, so they read it from memory.
_READS_MEMORY = MatMul | ir.Norm | ir.Slice | ir.Dispatch | ir.Combine
# A matmul's tile has only part of a row, and among experts does not know its token.
_WHOLE_ROW = ir.Norm | ir.Reduce | ir.Dispatch
_MEMBER = ELEMENTWISE | _READS_MEMORY


def fuse(graph: Graph) -> Changed:
    if graph.guard:
        graph = graph.guarded(dataclasses.replace(graph.guard, exact=fuse(graph.guard.exact)[0]))
    if any(isinstance(node, Fused) for node in graph.nodes):
        return graph, ()
    groups = _groups(graph)
    values: dict[Node, Node] = {}
    changes = []
    for node in graph.nodes:
        if not (members := groups.get(node)):
            continue
        outside = dict.fromkeys(s for member in members[::-1] for s in member.inputs if s not in members)
        values[node] = substitute(node, {source: values[source] for source in outside})
        if len(members) > 1 or isinstance(node, MatMul):
            values[node] = Fused(values[node], tuple(values[source] for source in outside))
            changes.append(_describe(members[::-1]))
    return graph.replaced(values), tuple(changes)


def _groups(graph: Graph) -> dict[Node, list[Node]]:
    """Maps each value that is stored to the nodes that are computed with it, last first."""
    groups: dict[Node, list[Node]] = {}
    root_of: dict[Node, Node] = {}
    outputs = set(graph.roots)
    for node in reversed(graph.nodes):
        readers = graph.readers[node]
        roots = {root_of[reader] for reader in readers}
        root = roots.pop() if len(roots) == 1 and node not in outputs else None
        root_of[node] = root if root and _may_join(node, readers, groups[root]) else node
        groups.setdefault(root_of[node], []).append(node)
    return groups


def _may_join(node: Node, readers: list[Node], group: list[Node]) -> bool:
    if not isinstance(node, _MEMBER) or len(group) >= MAX_MEMBERS:
        return False
    if not all(
        isinstance(r, ir.Reduce) or (isinstance(r, ELEMENTWISE) and r.width == node.width) for r in readers
    ):
        return False
    anchors = [member for member in group if isinstance(member, MatMul)]
    if not isinstance(node, MatMul):
        return not anchors or not isinstance(node, _WHOLE_ROW)
    if any(isinstance(member, _WHOLE_ROW) for member in group):
        return False
    return len(anchors) < 2 and all(_can_share_a_loop(node, anchor) for anchor in anchors)


def _can_share_a_loop(a: MatMul, b: MatMul) -> bool:
    return a.x is b.x and (a.w.shape, a.w.storage) == (b.w.shape, b.w.storage)


def _describe(members: list[Node]) -> str:
    anchors = " and ".join(node.w.name for node in members if isinstance(node, MatMul))
    rest = ", ".join(
        node.function if isinstance(node, ir.Activation | ir.Pointwise) else node.op
        for node in members
        if not isinstance(node, MatMul)
    )
    if not anchors:
        return f"{rest} together"
    return f"{rest} into {anchors}" if rest else f"{anchors} alone"
