"""Inlines a model's local functions, with onnx-ir's pass."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ffncc.frontends.onnx.reader import subgraphs_of
from ffncc.frontends.terms.arguments import MALFORMED
from ffncc.support.errors import InputError


def inline_functions(model: ir.Model) -> None:
    """Inlines the local functions in place, except those that take a graph."""
    if not model.functions:
        return
    nodes = list(model.graph.all_nodes())
    bodies = {function: list(_inner_first(function)) for function in model.functions.values()}
    kept = {n.op_identifier() for body in (nodes, *bodies.values()) for n in body if subgraphs_of(n)}
    for function in bodies:
        # ONNX Runtime reads a function's body under the model's opsets, whatever the function says.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    values = [*model.graph.inputs, *model.graph.initializers.values(), *(y for n in nodes for y in n.outputs)]
    node_names, value_names = _Names(node.name for node in nodes), _Names(value.name for value in values)

    def prepare_call(function: ir.Function) -> bool:
        if function.identifier() in kept:
            return False
        for node in bodies[function]:
            node_names.rename(node, "node")
            for value in node.outputs:
                value_names.rename(value, "val")
        return True

    try:
        InlinePass(prepare_call)(model)
    except (ir.passes.PassError, ir.passes.InvariantError, RuntimeError, *MALFORMED) as error:
        raise InputError(f"is not a graph that can run ({error!s:.300})") from error


def _inner_first(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        for graph in subgraphs_of(node):
            yield from _inner_first(graph)
        yield node


class _Names:
    """Gives each copy of a function's node or value the name that the pass would: n, n_2, n_3 and so on.

    The pass counts from 2 for every copy, which takes quadratic time. Saved plans hold these names.
    """

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken, self._counts = set(taken), Counter[str]()
        self._stems: dict[ir.Node | ir.Value, str] = {}

    def rename(self, item: ir.Node | ir.Value, default: str) -> None:
        name = stem = self._stems.setdefault(item, item.name or default)
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(name)
        item.name = name
