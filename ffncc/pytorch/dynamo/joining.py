"""One kernel for a partition, in which each planned block keeps its formats and its guard."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ffncc.cache import digest
from ffncc.compiler.built import Built
from ffncc.hosts.candidates import compile_alone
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


def kernel_for(partition: Graph, planned: Mapping[str, Planned], settings: Mapping[str, Any]) -> Joined:
    """Graphs of other shapes, and other modules with the same weights, get the same one."""
    members = [planned[matmul.w.name] for matmul in partition.matmuls if matmul.w.name in planned]
    if members and _is_whole_block(partition, members):
        return Joined(members[0].block, members)
    own = fingerprints((str(at), w.values) for at, w in enumerate(partition.weights) if w.name not in planned)
    key = digest(to_record(partition), own, [(id(each.block), each.place) for each in members], settings)
    if not (found := _KERNELS.get(key)):
        blocks = list(dict.fromkeys(each.block for each in members))
        loosest = max((block.options for block in blocks), key=lambda each: each.tolerance, default=Options())
        options = dataclasses.replace(loosest, gelu="auto", **settings)
        part = Subgraph(_with_blocks(partition, planned, blocks, options.tolerance), options)
        found = _KERNELS[key] = Joined(compile_alone(part, options), members)
    return found


def _is_whole_block(partition: Graph, members: list[Planned]) -> bool:
    block = members[0].block
    is_bare = partition.nodes[1:] == partition.outputs == partition.matmuls
    is_side_by_side = all(matmul.x is partition.nodes[0] for matmul in partition.matmuls)
    return (
        is_bare
        and is_side_by_side
        and members == [Planned(block, at) for at in range(len(block.ports.outputs))]
    )


def _with_blocks(
    partition: Graph, planned: Mapping[str, Planned], blocks: list[Built], tolerance: float
) -> Graph:
    """A token that any of the guards doubts is redone through the whole partition."""
    graphs = {block: _graph_of(block) for block in blocks}
    joined, risks = _inlined(partition, planned, graphs.__getitem__)
    if not risks:
        return joined
    exact, _ = _inlined(partition, planned, lambda block: _exact(graphs[block]))
    risk = functools.reduce(lambda a, b: Pointwise("maximum", (a, b)), risks)
    return joined.guarded(Guard(risk, exact, tolerance))


def _graph_of(block: Built) -> Graph:
    return from_record(block.record, unpacked(block.kernel), block.report.name).expanded()


def _exact(graph: Graph) -> Graph:
    return graph.guard.exact if graph.guard else graph


def _inlined(
    partition: Graph, planned: Mapping[str, Planned], graph_of: Callable[[Built], Graph]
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

    joined = partition.mapped(inline)
    return joined, [
        nodes[guard.risk] for (block, _), nodes in calls.items() if (guard := graph_of(block).guard)
    ]
