"""One kernel for a stretch, in which each planned block keeps its formats and its guard."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ffncc.cache import digest
from ffncc.compiler.built import Built
from ffncc.hosts.ladder import compile_alone
from ffncc.hosts.plan import fingerprints
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Concat, Graph, Guard, MatMul, Node, Pointwise
from ffncc.ir.record import from_record, to_record
from ffncc.pytorch.dynamo.cutting import Planned
from ffncc.pytorch.launcher import unpacked
from ffncc.support.options import Options


@dataclasses.dataclass(eq=False)
class Joined:
    """It keeps its `members` alive, since they are known by their identities."""

    block: Built
    members: Sequence[Planned]


_KERNELS: WeakValueDictionary[str, Joined] = WeakValueDictionary()


def kernel_for(stretch: Graph, planned: Mapping[str, Planned], settings: Mapping[str, Any]) -> Joined:
    """Graphs of other shapes, and other modules with the same weights, get the same one."""
    members = [planned[matmul.w.name] for matmul in stretch.matmuls if matmul.w.name in planned]
    if members and _is_whole_block(stretch, members):
        return Joined(members[0].block, members)
    own = fingerprints((str(at), w.values) for at, w in enumerate(stretch.weights) if w.name not in planned)
    key = digest(to_record(stretch), own, [(id(each.block), each.place) for each in members], settings)
    if not (found := _KERNELS.get(key)):
        blocks = list(dict.fromkeys(each.block for each in members))
        loosest = max((block.options for block in blocks), key=lambda each: each.tolerance, default=Options())
        options = dataclasses.replace(loosest, gelu="auto", **settings)
        part = Subgraph(_with_blocks(stretch, planned, blocks, options.tolerance), options)
        found = _KERNELS[key] = Joined(compile_alone(part, options), members)
    return found


def _is_whole_block(stretch: Graph, members: list[Planned]) -> bool:
    block = members[0].block
    is_bare = stretch.nodes[1:] == stretch.outputs == stretch.matmuls
    is_side_by_side = all(matmul.x is stretch.nodes[0] for matmul in stretch.matmuls)
    return (
        is_bare
        and is_side_by_side
        and members == [Planned(block, at) for at in range(len(block.ports.outputs))]
    )


def _with_blocks(
    stretch: Graph, planned: Mapping[str, Planned], blocks: list[Built], tolerance: float
) -> Graph:
    """A token that any of the guards doubts is redone through the whole stretch."""
    graphs = {block: _graph_of(block) for block in blocks}
    joined, risks = _inlined(stretch, planned, graphs.__getitem__)
    if not risks:
        return joined
    exact, _ = _inlined(stretch, planned, lambda block: _exact(graphs[block]))
    risk = functools.reduce(lambda a, b: Pointwise("maximum", (a, b)), risks)
    return joined.guarded(Guard(risk, exact, tolerance))


def _graph_of(block: Built) -> Graph:
    return from_record(block.record, unpacked(block.kernel), block.report.name).expanded()


def _exact(graph: Graph) -> Graph:
    return graph.guard.exact if graph.guard else graph


def _inlined(
    stretch: Graph, planned: Mapping[str, Planned], graph_of: Callable[[Built], Graph]
) -> tuple[Graph, list[Node]]:
    calls: dict[tuple[Built, tuple[Node, ...]], dict[Node, Node]] = {}

    def inline(_: Node, node: Node) -> Node:
        if not isinstance(node, MatMul) or not (member := planned.get(node.w.name)):
            return node
        graph = graph_of(member.block)
        sources = node.x.parts if isinstance(node.x, Concat) and len(graph.inputs) > 1 else (node.x,)
        if (member.block, sources) not in calls:
            calls[member.block, sources] = graph.reading(sources)
        return calls[member.block, sources][graph.outputs[member.place]]

    joined = stretch.mapped(inline)
    return joined, [
        nodes[guard.risk] for (block, _), nodes in calls.items() if (guard := graph_of(block).guard)
    ]
