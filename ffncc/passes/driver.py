"""The rewrite driver, and the runner that records what each pass did."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ffncc.ir import Graph, Node
from ffncc.ir.walk import walk
from ffncc.support.errors import Error

# A graph after a pass, and a few words on each change.
Changed = tuple[Graph, tuple[str, ...]]
# A rule gives a node's replacement and a few words on the change, or None.
Rule = Callable[[Node], tuple[Node, str] | None]


@dataclass(frozen=True)
class Pass:
    """A named step from a graph to a new graph."""

    name: str
    run: Callable[[Graph], Changed]

    @classmethod
    def of_rule(cls, name: str, rule: Rule) -> "Pass":
        return cls(name, partial(rewrite, rule=rule))


@dataclass(frozen=True)
class PassResult:
    """The graph after one pass, with a line for each change."""

    name: str
    changes: tuple[str, ...]
    graph: Graph


def count_changes(results: Iterable[PassResult]) -> Counter[str]:
    """How many changes each pass made, by its name."""
    return Counter(result.name for result in results for _ in result.changes)


def rewrite(graph: Graph, rule: Rule) -> Changed:
    """Apply `rule` until it fires nowhere. It may not absorb a value that has another reader."""
    changes: list[str] = []
    while True:
        sweep = _Sweep(graph, rule)
        graph = graph.mapped(sweep.visit)
        if not sweep.changes:
            return graph, tuple(changes)
        changes += sweep.changes


class _Sweep:
    """Offers each node to the rule once, and keeps count of every value's readers as they change."""

    def __init__(self, graph: Graph, rule: Rule) -> None:
        self.rule = rule
        self.changes: list[str] = []
        self.uses = Counter([*graph.roots, *(source for node in graph.nodes for source in node.inputs)])

    def visit(self, old: Node, node: Node) -> Node:
        self.uses[node] = self.uses[old]
        if not (proposal := self.rule(node)):
            return node
        new, change = proposal
        made = walk(new, self.uses)
        kept = {new, *(source for each in made for source in each.inputs)}
        absorbed = walk(node, kept)
        inner_uses = Counter(source for each in absorbed for source in each.inputs)
        if any(self.uses[each] > inner_uses[each] for each in absorbed if each is not node):
            return node
        self.uses[new] += self.uses[node]
        self.uses.subtract(inner_uses)
        self.uses.update(source for each in made for source in each.inputs)
        self.changes.append(change)
        return new


def run_passes(graph: Graph, passes: Iterable[Pass]) -> list[PassResult]:
    steps: list[PassResult] = []
    for current in passes:
        try:
            graph, changes = current.run(graph)
        except Error as error:
            error.add_note(f"in pass {current.name}, after: {', '.join(step.name for step in steps)}")
            raise
        steps.append(PassResult(current.name, changes, graph))
    return steps
