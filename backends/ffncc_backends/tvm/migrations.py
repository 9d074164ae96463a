"""Reads the tuning records of ffncc 0.1.0. Their keys depend on its way of fusing, which is redone here."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ffncc import cache, ir
from ffncc.backend import Schedule
from ffncc.ir import Fused, Graph, MatMul, Node
from ffncc.ir.activations import QUICK_GELU_SLOPE
from ffncc.ir.record import Record, to_record
from ffncc.ir.walk import walk
from ffncc.runtime.targets import Target

_EPILOGUE = ir.Bias | ir.Activation | ir.Clip | ir.Scale | ir.Multiply | ir.Residual | ir.Norm
_PROLOGUE = ir.Norm | ir.Scale | ir.Quantize | ir.Dispatch
_KNOWN = _EPILOGUE | _PROLOGUE | ir.Input | MatMul | ir.Route | ir.Combine
_MOST_NODES = 256
_CPU_COMPILER_DIGEST = "bdc4590c281feb894c44e04aa5e5c87b"  # 0.1.0's digest of its own source


def released_cpu_schedules(
    graph: Graph, target: Target, device: Sequence[object], knobs: Collection[str]
) -> Iterator[tuple[int, Schedule]]:
    """Yields 0.1.0's CPU schedules. It had one value of each knob for all matmuls, and a fixed tile width."""
    _, stored = released_record(
        graph, lambda record: cache.digest(_CPU_COMPILER_DIGEST, record, target.name, *device)
    )
    for tokens, old in stored.items():
        if all(type(value) is int for value in old.values()):
            old |= {"tile_vectors": target.tile_vectors} if "tile_rows" in old else {}
            yield tokens, {name: old[knob] for name in knobs if (knob := name.rpartition(".")[2]) in old}


def released_record(
    graph: Graph, key: Callable[[Record], str]
) -> tuple[list[Fused], dict[int, dict[str, Any]]]:
    """Returns 0.1.0's fused groups in order, and its schedules by token range. Their content is unchecked."""
    plain = graph.expanded()
    if (
        len(plain.roots) > 1
        or len(plain.nodes) > _MOST_NODES
        or not all(isinstance(n, _KNOWN) for n in plain.nodes)
    ):
        return [], {}
    graph = _with_prologues(_with_epilogues(plain))
    graph.nodes = walk(graph.outputs)  # An input came where it was first read.
    record = {part: to_record(graph)[part] for part in ("nodes", "weights")}
    for node in record["nodes"]:
        node.pop("squares", None)
        if node["op"] == "activation":
            node["slope"] = node["slope"] or QUICK_GELU_SLOPE  # Every function had one.
    path = cache.directory() / "tuning" / f"{cache.digest('0.1.0', cache.digest(1, key(record)))}.ffncc.json"
    schedules = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stored = json.loads(cache.read_entry(path))
        for tokens, entry in stored["ranges"].items() if stored["version"] == 1 else ():
            schedules[int(tokens)] = dict(entry["schedule"])
    return [node for node in graph.nodes if isinstance(node, Fused)], schedules


def _with_epilogues(graph: Graph) -> Graph:
    def absorb(old: Node, node: Node) -> Node:
        if isinstance(node, MatMul):
            return Fused(node, node.inputs)
        groups = {
            source: len(graph.readers[before]) == 1
            for before, source in zip(old.inputs, node.inputs, strict=True)
            if isinstance(source, Fused) and source.width == node.width
        }
        taken = list(groups)[: 2 if isinstance(node, ir.Multiply) and _are_gate_and_up(*groups) else 1]
        if not isinstance(node, _EPILOGUE) or not taken or not all(groups[group] for group in taken):
            return node
        bodies: dict[Node, Node] = {group: group.body for group in taken}
        operands = (each for s in node.inputs for each in (s.inputs if s in bodies else [s]))
        return Fused(node.with_inputs(lambda s: bodies.get(s, s)), tuple(dict.fromkeys(operands)))

    return graph.mapped(absorb)


def _are_gate_and_up(*groups: Fused) -> bool:
    kinds = [(matmul.x, matmul.w.shape, matmul.w.storage) for group in groups for matmul in group.matmuls]
    return len(groups) == len(kinds) == 2 and kinds[0] == kinds[1]


def _with_prologues(graph: Graph) -> Graph:
    def absorb(old: Node, group: Node) -> Node:
        if not isinstance(old, Fused) or not isinstance(group, Fused):
            return group
        before, head, operands = old.source, group.source, group.operands
        read_later = {source for m in old.members if not isinstance(m, MatMul) for source in m.inputs}
        while isinstance(head, _PROLOGUE) and len(graph.readers[before]) == 1 and before not in read_later:
            operands = (*head.inputs, *(operand for operand in operands if operand is not head))
            before, head = before.inputs[0], head.inputs[0]
        return Fused(group.body, tuple(dict.fromkeys(operands)))

    return graph.mapped(absorb)
