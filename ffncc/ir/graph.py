"""Graphs, and the guard that a lossy graph carries."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ffncc.ir.fused import Fused, members_of
from ffncc.ir.nodes import Input, MatMul, Node
from ffncc.ir.text import format_graph, value_names
from ffncc.ir.walk import walk
from ffncc.ir.weights import Weight
from ffncc.support.arrays import Ports
from ffncc.support.errors import ShapeError


@dataclass(frozen=True, eq=False)
class Guard:
    """A run-time check of each token's error, and the exact graph that redoes a token which fails it.

    `risk` is (estimated error × margin / `tolerance`)². Unless it is at most 1, the token gets the outputs of
    `exact`, which has the same inputs. In a whole model, `risk` compares the token's rounding noise with
    that of ordinary tokens instead, and `tolerance` is 0.
    """

    risk: Node
    exact: "Graph"
    tolerance: float


class Graph:
    """A function of one token, from named inputs to one or more outputs.

    `name` says where the block came from, and is the user's text. `inputs` are in the order of a call. By
    default they are those that the outputs read, `x` first.
    """

    def __init__(
        self,
        outputs: Node | Sequence[Node],
        name: str = "block",
        inputs: Sequence[Input] | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.outputs = (outputs,) if isinstance(outputs, Node) else tuple(outputs)
        self.name, self.guard = name, guard
        self.roots = (*self.outputs, guard.risk) if guard else self.outputs
        needed = walk(self.roots)
        read = sorted((node for node in needed if isinstance(node, Input)), key=lambda node: node.name != "x")
        listed = read if inputs is None else inputs
        self.inputs = {node.name: node for node in listed}
        # Every node, each after its inputs.
        self.nodes = tuple(dict.fromkeys([*listed, *needed]))
        if not self.outputs:
            raise ShapeError(f"{name}: has no output")
        if len(self.inputs) < len(listed) or not set(read) <= set(listed):
            raise ShapeError(f"{name}: each input must be listed, and have a name of its own")
        if any(output.route for output in self.outputs):
            raise ShapeError(f"{name}: the experts' rows are never combined")
        if guard and (guard.exact.ports != self.ports or guard.exact.guard or guard.risk.width != 1):
            raise ShapeError(f"{name}: its guard does not fit it")

    def __str__(self) -> str:
        text = format_graph(self.nodes, self.outputs, self.value_names)
        if self.guard:
            exact = textwrap.indent(str(self.guard.exact), "  ")
            text += f"\nunless {self.value_names[self.guard.risk]} <= 1, redo {{\n{exact}\n}}"
        return text

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {self.ports}, {self.parameters:,} weights>"

    @property
    def output(self) -> Node:
        """The output of a graph that has only one."""
        if len(self.outputs) > 1:
            raise ShapeError(f"{self.name}: has {len(self.outputs)} outputs, and this takes a block with one")
        return self.outputs[0]

    @cached_property
    def ports(self) -> Ports:
        inputs = {name: node.width for name, node in self.inputs.items()}
        return Ports(inputs, tuple(output.width for output in self.outputs))

    @cached_property
    def value_names(self) -> dict[Node, str]:
        """The name of each node and fused member in the graph's text."""
        return value_names(self.nodes, self.outputs, self.ports.output_names)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """The weights that every token reads."""
        return tuple(dict.fromkeys(weight for node in self.nodes for weight in node.weights))

    @cached_property
    def all_weights(self) -> tuple[Weight, ...]:
        """`weights`, followed by those that only the guard's exact graph reads."""
        return tuple(dict.fromkeys([*self.weights, *(self.guard.exact.weights if self.guard else ())]))

    @property
    def d_model(self) -> int:
        return self.ports.d_model

    @property
    def d_out(self) -> int:
        return self.ports.outputs[0]

    @property
    def has_residual_input(self) -> bool:
        return "residual" in self.inputs

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @cached_property
    def matmuls(self) -> tuple[MatMul, ...]:
        return tuple(node for node in self.expanded().nodes if isinstance(node, MatMul))

    @property
    def flops_per_token(self) -> int:
        return sum(matmul.flops_per_token for matmul in self.matmuls)

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """The nodes that read each value, in order. Being an output does not count."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                readers[source].append(node)
        return readers

    def mapped(self, change: Callable[[Node, Node], Node]) -> "Graph":
        """Replaces each node `old` with `change(old, new)`, where `new` is `old` on its changed inputs."""
        rebuilt: dict[Node, Node] = {}
        for node in self.nodes:
            new = node.with_inputs(rebuilt.__getitem__)
            rebuilt[node] = node if isinstance(node, Input) else change(node, new)
        return self.replaced(rebuilt)

    def reading(self, sources: Sequence[Node]) -> dict[Node, Node]:
        """Inlines the graph with `sources` as its inputs, and returns each node's copy."""
        rebuilt: dict[Node, Node] = dict(zip(self.inputs.values(), sources, strict=True))
        for node in self.nodes[len(sources) :]:
            rebuilt[node] = node.with_inputs(rebuilt.__getitem__)
        return rebuilt

    @cached_property
    def expansion(self) -> dict[Node, Node]:
        """For each node and fused member, the node with its meaning in a graph that has only primitives."""
        plain: dict[Node, Node] = {}
        for node in self.nodes:
            for member in members_of(node):
                plain[member] = member.with_inputs(plain.__getitem__)
            if isinstance(node, Fused):
                plain[node] = plain[node.body]
        return plain

    def expanded(self) -> "Graph":
        """Returns the graph with fusion undone, in its guard too."""
        plain = self.replaced(self.expansion)
        guard = plain.guard
        return plain.guarded(replace(guard, exact=guard.exact.expanded())) if guard else plain

    def guarded(self, guard: Guard | None) -> "Graph":
        return Graph(self.outputs, self.name, list(self.inputs.values()), guard)

    def replaced(self, values: Mapping[Node, Node]) -> "Graph":
        """Returns the graph with `values[root]` in place of each root."""
        if all(values[root] is root for root in self.roots):
            return self
        guard = self.guard and replace(self.guard, risk=values[self.guard.risk])
        outputs = [values[output] for output in self.outputs]
        return Graph(outputs, self.name, list(self.inputs.values()), guard)
