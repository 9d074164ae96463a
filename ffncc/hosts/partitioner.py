"""Splits a model into the largest partitions that treat each token alone, and what is left to its host.

Each operation gets a level. At each level the partitions run first, and then the host's operations in their
own order. Whatever reads a host's result is on a later level, so the partitions cannot form a cycle.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from networkx.utils import UnionFind

from ffncc.frontends.terms import NotRowwise, Tensor, Term, between, lift
from ffncc.frontends.terms.lift import MakeWeight, copied_weight
from ffncc.ir import Graph, Input
from ffncc.support.errors import Error, InputError, UnsupportedError

Value = Any  # the host's own object for a value, which must be hashable

# A longer chain of matmuls is split, so that a deep stack of equal blocks shares a few small builds.
MOST_MATMULS_IN_A_CHAIN = 8
_NO_GAIN = "is beside no matmul, so a kernel would gain nothing"
_ALSO_OUTSIDE = "gives a value that the host reads, and that a kernel cannot hand over as rows of floats"


@dataclass(frozen=True, eq=False)
class Operation:
    """One `node` of the host's graph. If it `has_effects`, it stays the host's and nothing moves past it."""

    node: Any
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    has_effects: bool = False


class OperatorSupport(Protocol):
    """Translates a host's operations to terms, or says why it cannot. Its tensors share one `Terms`."""

    def source(self, value: Any) -> Tensor | None:
        """Describes a value that no translated operation gives: a constant, a `Tensor.input`, or None.

        Axes that differ never meet in a partition, which leaves position embeddings and the like to the host.
        Where it gives sizes that may differ the same axis, or None, it must broadcast them at run time.
        """

    def translate(self, operation: Operation, tensors: Mapping[Any, Tensor]) -> Sequence[Tensor]:
        """Gives the outputs from the first on, or raises NotRowwise. `tensors` has the tensor inputs.

        It is called again for some operations. An input that gives only a shape or a type is not read.
        """


@dataclass(frozen=True, eq=False)
class Partition:
    """Some of the host's operations, and the graph that one kernel computes in their place.

    `inputs` and `outputs` are in the order of the graph's. Each tensor has its value's axes and type.
    Equal layers give graphs that differ only in their weights and names, and so share one build.
    """

    graph: Graph
    inputs: dict[Any, Tensor]
    outputs: dict[Any, Tensor]
    operations: list[Operation]


@dataclass(frozen=True)
class Partitioning:
    """A model as partitions and operations, in an order that can run, without what no result needs.

    `left` has a reason for each operation among the `steps` that does not give a constant.
    """

    steps: list[Operation | Partition]
    left: dict[Operation, str]

    @property
    def partitions(self) -> list[Partition]:
        return [step for step in self.steps if isinstance(step, Partition)]


def find_partitions(
    operations: Sequence[Operation],
    results: Iterable[Value],
    host: OperatorSupport,
    weight: MakeWeight = copied_weight,
) -> Partitioning:
    """Partitions `operations`, which are in an order that can run and give `results`.

    `weight` is as for `lift`.
    """
    results, suspects = list(results), set[Operation]()
    while True:
        analysis = _Analysis(operations, host, suspects)
        groups = analysis.groups()
        for group in groups:
            group.translate(analysis)
        while True:
            steps, wanted = _schedule(analysis, results, [group for group in groups if not group.refusal])
            lifted = {group: group.lifted(analysis, outputs, weight) for group, outputs in wanted.items()}
            if all(lifted.values()):
                break
        # A constant that is not finite should cost only the operation that reads it.
        failed = {operation for group in groups if group.failed_to_lift for operation in group.operations}
        if failed <= suspects:
            break
        suspects |= failed
    reasons = {op: group.refusal or _ALSO_OUTSIDE for group in groups for op in group.operations}
    reasons |= analysis.declined
    return Partitioning(
        [step if isinstance(step, Operation) else lifted[step] for step in steps],  # type: ignore[misc]
        {step: reasons[step] for step in steps if isinstance(step, Operation) and step in reasons},
    )


def _can_be_port(tensor: Tensor) -> bool:
    """Says whether a kernel can take or give the tensor."""
    return tensor.is_rows and not tensor.is_bool and tensor.term.width is not None


def _is_finite(term: Term) -> bool:
    """Says whether the constants that a term reads are free of NaN and infinity."""
    constants = [arg.detail for arg in term.args if arg.is_constant] + [term.detail] * (term.op == "matmul")
    return all(np.isfinite(constant.load()).all() for constant in constants)


def _why_opaque(tensor: Tensor) -> str | None:
    return next((term.detail.reason for term in between([tensor.term]) if term.op == "opaque"), None)


class _Analysis:
    """Translates each operation by itself, to learn whether it can be, what it reads, and its level.

    Only the `suspects` have their constants read, to see that they are finite.
    """

    def __init__(
        self, operations: Sequence[Operation], host: OperatorSupport, suspects: Container[Operation]
    ) -> None:
        self.host, self.operations, self._suspects = host, operations, suspects
        self.has_effects = any(operation.has_effects for operation in operations)
        self.levels: dict[Operation, int] = {}
        self.reads: dict[Operation, list[Value]] = {}  # for those that can be in a partition
        self.declined: dict[Operation, str] = {}
        self.producers: dict[Value, Operation] = {}
        self.values: dict[Term, Value] = {}
        self._tensors: dict[Value, Tensor | None] = {}
        self._chains: dict[Operation, int] = {}
        floor = top = -1
        for operation in operations:
            floor = top if operation.has_effects else floor
            level = self.levels[operation] = max([floor, *map(self._level, operation.inputs)])
            try:
                self._translate(operation, max(level, floor + 1))
            except UnsupportedError as refusal:
                self.declined[operation] = str(refusal)
            self.producers |= dict.fromkeys(operation.outputs, operation)
            top = max(top, self.levels[operation])

    def _level(self, value: Value) -> int:
        return self.levels[self.producers[value]] if value in self.producers else -1

    def is_inside(self, value: Value, level: int) -> bool:
        """Says whether a partition of that level could give the value."""
        return self.producers.get(value) in self.reads and self._level(value) == level

    def tensor(self, value: Value) -> Tensor | None:
        """Describes a value as an input of a partition."""
        if value not in self._tensors:
            self._keep(value, self.host.source(value))
        return self._tensors[value]

    def operands(self, operation: Operation) -> dict[Value, Tensor]:
        return {value: tensor for value in operation.inputs if (tensor := self.tensor(value))}

    def _keep(self, value: Value, tensor: Tensor | None) -> None:
        if tensor and not tensor.is_constant and not _why_opaque(tensor):
            term = tensor.terms.make("input", detail=(len(self.values),), width=tensor.term.width)
            tensor, self.values[term] = replace(tensor, term=term), value
        self._tensors[value] = tensor

    def _translate(self, operation: Operation, least: int) -> None:
        if operation.has_effects:
            raise NotRowwise("changes a tensor in place, or has some other effect")
        made = list(self.host.translate(operation, self.operands(operation)))
        if not made or not all(tensor.is_constant for tensor in made):
            self._place(operation, [tensor for tensor in made if not tensor.is_constant], least)
        for value, tensor in zip(operation.outputs, made, strict=False):
            self._keep(value, tensor)

    def _place(self, operation: Operation, made: list[Tensor], least: int) -> None:
        """Gives the operation a level in a partition, from `least` up, or raises NotRowwise."""
        if not made or len(operation.outputs) > len(made):
            raise NotRowwise("has an output that ffncc does not compute")
        if reason := _why_opaque(made[0]):
            raise NotRowwise(reason)
        terms = list(between(tensor.term for tensor in made if not _why_opaque(tensor)))
        if not (reads := [self.values[term] for term in terms if term.op == "input"]):
            raise NotRowwise("takes only the shape of its input")
        if operation in self._suspects and not all(map(_is_finite, terms)):
            raise NotRowwise("reads a constant that holds NaN or infinity")
        level = max([least, *(self._level(v) + 1 for v in reads if self.producers.get(v) not in self.reads)])
        before = (self._chains[self.producers[value]] for value in reads if self.is_inside(value, level))
        chain = max(before, default=0) + any(term.has_matrix for term in terms)
        if chain > MOST_MATMULS_IN_A_CHAIN:
            level, chain = level + 1, 1
        for value in reads:
            if not self.is_inside(value, level) and not _can_be_port(self.operands(operation)[value]):
                raise NotRowwise("reads a value that is not known to be rows of floats of one length")
        self.levels[operation], self.reads[operation], self._chains[operation] = level, reads, chain

    def groups(self) -> list["_Group"]:
        """Groups the operations of one level that feed each other, or that read the same value."""
        connected = UnionFind()
        for operation, reads in self.reads.items():
            level = self.levels[operation]
            connected.union(operation, *((value, level) for value in (*reads, *operation.outputs)))
        groups: dict[object, _Group] = {}
        for operation in self.reads:
            groups.setdefault(connected[operation], _Group(self.levels[operation])).operations.append(
                operation
            )
        return list(groups.values())


@dataclass(eq=False)
class _Group:
    """Operations that may become one partition, unless there is a `refusal`."""

    level: int
    operations: list[Operation] = field(default_factory=list)
    tensors: dict[Value, Tensor] = field(default_factory=dict)
    views: set[Value] = field(default_factory=set)  # those that must go on sharing their operand's memory
    refusal: str | None = None
    failed_to_lift: bool = False
    _partition: Partition | None = None

    def translate(self, analysis: _Analysis) -> None:
        """Translates the operations together, which lets norms and activations be recognised."""
        try:
            for operation in self.operations:
                operands = {v: self.tensors.get(v, x) for v, x in analysis.operands(operation).items()}
                made = analysis.host.translate(operation, operands)
                for value, tensor in zip(operation.outputs, made, strict=False):
                    self.tensors[value], term = tensor, tensor.term
                    is_view = term.op == "slice" or any(term is x.term for x in operands.values())
                    self.views |= {value} if is_view and analysis.has_effects else set()
        except UnsupportedError as refusal:
            self.refusal = str(refusal)
        else:
            terms = between(tensor.term for tensor in self.tensors.values())
            self.refusal = None if any(term.has_matrix for term in terms) else _NO_GAIN

    def gives(self, value: Value) -> bool:
        """Says whether a kernel can give the value. A mere view stays the host's, which copies nothing."""
        tensor = self.tensors[value]
        return _can_be_port(tensor) and tensor.term.op not in ("input", "opaque") and value not in self.views

    def inputs(self, analysis: _Analysis, outputs: Iterable[Value]) -> dict[Term, Value]:
        terms = between(self.tensors[value].term for value in outputs)
        return {term: analysis.values[term] for term in terms if term.op == "input"}

    def lifted(self, analysis: _Analysis, outputs: list[Value], weight: MakeWeight) -> Partition | None:
        """Makes the partition that gives `outputs`, or sets `refusal`."""
        if self._partition and list(self._partition.outputs) == outputs:
            return self._partition
        values, given = self.inputs(analysis, outputs), {value: self.tensors[value] for value in outputs}
        inputs = {term: Input(f"x{place or ''}", term.width or 0) for place, term in enumerate(values)}
        try:
            graph = lift([tensor.term for tensor in given.values()], inputs, self.operations[0].name, weight)
            for each in (each for each in graph.weights if not each.is_finite()):
                raise InputError(f"{each.name}: holds NaN or infinity")
        except Error as error:
            self.failed_to_lift = True
            self.refusal = f"is in a partition that cannot be compiled ({error})"
            return None
        if not any(term.has_matrix for term in between(tensor.term for tensor in given.values())):
            self.refusal = _NO_GAIN
            return None
        taken = {value: tensor for value in values.values() if (tensor := analysis.tensor(value))}
        self._partition = Partition(graph, taken, given, self.operations)
        return self._partition


def _schedule(
    analysis: _Analysis, results: list[Value], groups: list[_Group]
) -> tuple[list[Operation | _Group], dict[_Group, list[Value]]]:
    """Works back from the results, to give the steps that they need in order, and each group's outputs."""
    homes = {operation: group for group in groups for operation in group.operations}
    order: list[Operation | _Group] = [*groups, *analysis.operations]
    order.sort(key=lambda step: step.level if isinstance(step, _Group) else analysis.levels[step])
    steps: list[Operation | _Group] = []
    live, wanted = set(results), {}
    for step in reversed(order):
        if isinstance(step, _Group):
            if outputs := [value for value in step.tensors if value in live]:
                wanted[step] = outputs
                live.update(step.inputs(analysis, outputs).values())
                steps.append(step)
            continue
        read = [value for value in step.outputs if value in live]
        if step.has_effects or (read and not (step in homes and all(map(homes[step].gives, read)))):
            live.difference_update(read)
            live.update(step.inputs)
            steps.append(step)
    return steps[::-1], wanted
