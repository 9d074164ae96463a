"""Builds one kernel for a partition. Each accelerated block in it keeps its formats and its guard."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ffncc.cache import digest
from ffncc.compiler.built import Built
from ffncc.hosts.blocks import compile_alone
from ffncc.hosts.plan import fingerprints
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph, Guard, Node, Pointwise
from ffncc.ir.record import from_record, to_record
from ffncc.pytorch.running.launcher import unpacked
from ffncc.support.options import Options


@dataclasses.dataclass(frozen=True)
class BlockOutput:
    """One output of a block that `accelerate` compiled. It is the detail of a call term."""

    block: Built
    place: int

    def __call__(self, *sources: Node) -> "BlockCall":
        return BlockCall(sources, self.block, self.place)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockCall(Node):
    """The node for a call term. It is inlined only when a kernel is built, as that unpacks the weights."""

    sources: tuple[Node, ...]
    block: Built
    place: int

    @functools.cached_property
    def width(self) -> int:
        return self.block.ports.outputs[self.place]

    def arguments(self) -> Iterator[tuple[str, object]]:
        return iter({"sources": self.sources, "block": id(self.block), "place": self.place}.items())


@dataclasses.dataclass(eq=False)
class JoinedKernel:
    """A partition's kernel. It keeps its `members` alive, since its cache key holds their ids."""

    block: Built
    members: Sequence[Built]


# Dynamo calls the backend anew for each shape and passes no state along, so this cache is the process's.
_KERNELS: WeakValueDictionary[str, JoinedKernel] = WeakValueDictionary()


def kernel_for(partition: Graph, settings: Mapping[str, Any]) -> JoinedKernel:
    """Builds a partition's kernel, or finds the one from another shape or a module with equal weights."""
    blocks = list(dict.fromkeys(node.block for node in partition.nodes if isinstance(node, BlockCall)))
    if blocks and _is_only(blocks[0], partition):
        return JoinedKernel(blocks[0], blocks)
    weights = fingerprints((str(place), weight.values) for place, weight in enumerate(partition.weights))
    if not (found := _KERNELS.get(key := digest(to_record(partition), weights, settings))):
        loosest = max((block.options for block in blocks), key=lambda each: each.tolerance, default=Options())
        options = dataclasses.replace(loosest, gelu="auto", **settings)
        subgraph = Subgraph(_with_blocks(partition, blocks, options.tolerance), options)
        found = _KERNELS[key] = JoinedKernel(compile_alone(subgraph, options), blocks)
    return found


def _is_only(block: Built, partition: Graph) -> bool:
    """Says whether the partition does just what the block's own kernel does."""
    inputs = tuple(partition.inputs.values())
    calls = [isinstance(y, BlockCall) and (y.sources, y.block, y.place) for y in partition.outputs]
    return calls == [(inputs, block, place) for place in range(len(block.ports.outputs))]


def _with_blocks(partition: Graph, blocks: list[Built], tolerance: float) -> Graph:
    """Inlines the blocks. A token that any of their guards doubts is redone through the whole partition."""
    graphs = {b: from_record(b.record, unpacked(b.kernel), b.report.name).expanded() for b in blocks}
    joined, risks = _inlined(partition, graphs)
    if not risks:
        return joined
    exact, _ = _inlined(partition, {b: g.guard.exact if g.guard else g for b, g in graphs.items()})
    risk = functools.reduce(lambda a, b: Pointwise("maximum", (a, b)), risks)
    return joined.guarded(Guard(risk, exact, tolerance))


def _inlined(partition: Graph, graphs: Mapping[Built, Graph]) -> tuple[Graph, list[Node]]:
    """Gives the partition with `graphs` in place of its calls, and the risk of each guarded call."""
    calls: dict[tuple[Built, tuple[Node, ...]], dict[Node, Node]] = {}

    def inline(_: Node, node: Node) -> Node:
        if not isinstance(node, BlockCall):
            return node
        graph, key = graphs[node.block], (node.block, node.sources)
        if key not in calls:
            calls[key] = graph.reading(node.sources)
        return calls[key][graph.outputs[node.place]]

    joined = partition.mapped(inline)
    return joined, [
        nodes[guard.risk] for (block, _), nodes in calls.items() if (guard := graphs[block].guard)
    ]
