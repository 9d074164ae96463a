"""Orders a fused graph into stages, and assigns the scratch memory between them, for CPUs and GPUs."""

import bisect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from ffncc import ir
from ffncc.ir import Fused, Graph, MatMul, Node
from ffncc.ir.fused import members_of


@dataclass(frozen=True)
class Operand:
    """The value of `node` in the memory layout that a matmul reads. Each device defines its own layouts."""

    node: Node
    layout: Hashable


@dataclass(frozen=True)
class OutputCopy:
    """The caller's array for an output that is also an input, or an earlier output."""

    place: int


_READS_OPERAND = MatMul | ir.Noise

# A node stands for its float32 rows, and a route for its tables.
Value = Node | Operand | OutputCopy


@dataclass(frozen=True, eq=False)
class Stage:
    """One sweep over memory: it reads stored values, computes `nodes` in order, and writes the last.

    With no nodes it copies `root`. Only the first node can have matmuls. They read `operand`, as does a
    `Noise`.
    """

    root: Node
    nodes: tuple[Node, ...]
    writes: Value
    operand: Operand | None = None

    @cached_property
    def members(self) -> tuple[Node, ...]:
        return tuple(member for node in self.nodes for member in members_of(node))

    @cached_property
    def matmuls(self) -> tuple[MatMul, ...]:
        return tuple(member for member in self.members if isinstance(member, MatMul))

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        inside = {*self.nodes, *self.members}
        sources = [
            s for member in self.members if not isinstance(member, _READS_OPERAND) for s in member.inputs
        ]
        routes = [node.route for node in (*self.members, *sources, self.root) if node.route]
        rows = [source for source in (*sources, *routes, self.root) if source not in inside]
        return tuple(dict.fromkeys([*filter(None, [self.operand]), *rows]))


@dataclass(frozen=True)
class OperandLayouts:
    """A device's rules for matmul operands."""

    layout: Callable[[Fused], Hashable]  # of a fused group's operand
    streams: Callable[[Operand], bool]  # whether an earlier matmul can write it tile by tile


def plan_stages(graph: Graph, layouts: OperandLayouts) -> list[Stage]:
    """Returns the stages, each after those that it reads from. Inputs and outputs take no scratch."""
    operand_of: dict[Node, Operand] = {
        node: Operand(node.source, layouts.layout(node))
        for node in graph.nodes
        if isinstance(node, Fused) and node.matmuls
    }
    outputs = set(graph.roots)

    def reads_rows(reader: Node, node: Node) -> bool:
        return any(
            node in member.inputs for member in members_of(reader) if not isinstance(member, _READS_OPERAND)
        )

    def destinations(node: Node) -> list[Value]:
        readers = graph.readers[node]
        rows = node in outputs or any(reads_rows(reader, node) for reader in readers)
        operands = (operand_of[r] for r in readers if r in operand_of and operand_of[r].node is node)
        return [*[node] * rows, *dict.fromkeys(operands)]

    def fits(node: Node, destination: Value) -> bool:
        """Whether the stage that computes `node` can write it there."""
        if not isinstance(destination, Operand):
            return True
        if isinstance(node, ir.Input | ir.Concat | ir.Noise) or isinstance(members_of(node)[-1], ir.Reduce):
            return False
        return node not in operand_of or layouts.streams(destination)

    # Going back from each operand, nodes that only prepare it join the stage that writes it.
    chains: dict[Node, tuple[tuple[Node, ...], Value]] = {}
    stages: list[Stage] = []
    for node in reversed(graph.nodes):
        later, destination = chains.pop(node, ((), node))
        if not later:
            wanted = destinations(node)
            destination = wanted[0] if len(wanted) == 1 and fits(node, wanted[0]) else node
            stages += [Stage(node, (), other) for other in reversed(wanted) if other != destination]
        if isinstance(node, ir.Input):
            continue
        chain, source = (node, *later), node.inputs[0]
        prepares = isinstance(destination, Operand) and isinstance(node, ir.Quantize | ir.Rotate)
        if (
            prepares
            and graph.readers[source] == [node]
            and source not in outputs
            and fits(source, destination)
        ):
            chains[source] = chain, destination
        else:
            operand = destinations(source)[-1] if isinstance(node, ir.Noise) else operand_of.get(node)
            stages.append(
                Stage(chain[-1], chain, destination, operand if isinstance(operand, Operand) else None)
            )
    copies = [
        Stage(output, (), OutputCopy(place))
        for place, output in enumerate(graph.outputs)
        if isinstance(output, ir.Input) or graph.outputs.index(output) < place
    ]
    return [*reversed(stages), *copies]


V = TypeVar("V", covariant=True)


class Access(Protocol[V]):
    """The values that a stage reads and writes."""

    @property
    def reads(self) -> Sequence[V]: ...

    @property
    def writes(self) -> V: ...


def assign_scratch(
    steps: Sequence[Sequence[Access[V]]], size: Callable[[V], int]
) -> tuple[dict[V, int], int]:
    """Returns each written value's offset, and the total bytes. Stages of one step may run at once.

    A value's bytes are free again after the last step that reads it. One of size 0 gets no place.
    """
    last_step = {value: number for number, step in enumerate(steps) for value in _touched(step)}
    offsets: dict[V, int] = {}
    live: list[tuple[int, int, int]] = []  # start, stop and last step, in the order of memory
    total = 0
    for number, step in enumerate(steps):
        live = [span for span in live if span[2] >= number]
        for value in (stage.writes for stage in step):
            if length := size(value):
                start = offsets[value] = _first_gap(live, length)
                bisect.insort(live, (start, start + length, last_step[value]))
                total = max(total, start + length)
    return offsets, total


def output_places(graph: Graph) -> Mapping[Value, int]:
    """Maps the values that are written straight into the caller's arrays to their output numbers."""
    places: dict[Value, int] = {OutputCopy(place): place for place in range(len(graph.outputs))}
    computed = (output for output in graph.outputs if not isinstance(output, ir.Input))
    return places | {output: graph.outputs.index(output) for output in computed}


def _touched(step: Sequence[Access[V]]) -> Iterator[V]:
    for stage in step:
        yield from (*stage.reads, stage.writes)


def _first_gap(live: list[tuple[int, int, int]], length: int) -> int:
    start = 0
    for taken, stop, _ in live:
        if taken - start >= length:
            break
        start = stop
    return start
