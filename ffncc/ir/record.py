"""Converts a graph, without its weights' values, to JSON data and back: for cache keys and saved blocks."""

import dataclasses
import functools
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from ffncc.ir.fused import members_of
from ffncc.ir.graph import Graph, Guard
from ffncc.ir.migrations import version1_graph
from ffncc.ir.nodes import Input, Node
from ffncc.ir.precision import Format
from ffncc.ir.routing import Routing
from ffncc.ir.weights import Facts, Weight

Record = dict[str, Any]

_NODES = {kind.__name__.lower(): kind for kind in Node.__subclasses__()}
_VALUES = {"format": Format, "routing": Routing}


def to_record(graph: Graph) -> Record:
    """Returns a graph's record. Weights appear by number, so layers of one shape give equal records."""
    weights = {weight: place for place, weight in enumerate(graph.all_weights)}
    described = [
        {"shape": list(weight.shape), "dtype": str(weight.values.dtype), "format": _encode(weight.format, {})}
        for weight in weights
    ]
    return _structure(graph, weights) | {"weights": described}


def _structure(graph: Graph, weights: Mapping[Weight, int]) -> Record:
    places: dict[Any, int] = dict(weights)
    nodes: list[Record] = []
    for outer in graph.nodes:
        for node in dict.fromkeys([*members_of(outer), outer]):
            places[node] = len(nodes)
            nodes.append({"op": node.op} | {name: _encode(value, places) for name, value in node.arguments()})
    record = {"nodes": nodes, "outputs": [places[output] for output in graph.outputs]}
    if not (guard := graph.guard):
        return record
    exact = _structure(guard.exact, weights)
    return record | {"guard": {"risk": places[guard.risk], "exact": exact, "tolerance": guard.tolerance}}


def _encode(value: object, places: Mapping[Any, int]) -> object:
    match value:
        case Node():
            return {"node": places[value]}
        case Weight():
            return {"weight": places[value]}
        case Format() | Routing():
            return {type(value).__name__.lower(): dataclasses.asdict(value)}
        case tuple():
            return [_encode(item, places) for item in value]
        case float() if not math.isfinite(value):
            return {"float": repr(value)}  # JSON has no such number.
    return value


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _conforms(value: Any, hint: Any) -> bool:
    arguments = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return value in arguments
    if typing.get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_conforms(item, arguments[0]) for item in value)
    if arguments:
        return any(_conforms(value, option) for option in arguments)
    return isinstance(value, int | float if hint is float else hint)


def _construct(kind: Any, fields: dict[str, Any]) -> Any:
    """Constructs `kind` after checking the types of `fields`, which may come from a file."""
    for name, value in fields.items():
        if not _conforms(value, _field_types(kind)[name]):
            raise TypeError(f"{kind.__name__}.{name} cannot be {value!r}")
    return kind(**fields)


def described_weights(record: Record) -> list[Facts]:
    """Each weight's shape, dtype and format."""
    described = []
    for entry in record["weights"]:
        format = None if entry["format"] is None else _construct(Format, entry["format"]["format"])
        described.append((tuple(entry["shape"]), entry["dtype"], format))
    return described


def placeholder_weights(record: Record) -> list[Weight]:
    """Zeros that take no memory, for work that needs only the graph's structure."""
    return [Weight.zeros(f"w{place}", *facts) for place, facts in enumerate(described_weights(record))]


def from_record(record: Record, weights: Sequence[Weight], name: str = "block") -> Graph:
    nodes: list[Node] = []

    def decode(value: Any) -> object:
        match value:
            case {"node": place}:
                return nodes[place]
            case {"weight": place}:
                return weights[place]
            case {"float": str(text)}:
                return float(text)
            case dict():
                [(kind, fields)] = value.items()
                return _construct(_VALUES[kind], fields)
            case list():
                return tuple(map(decode, value))
        return value

    for entry in record["nodes"]:
        fields = {key: decode(value) for key, value in entry.items() if key != "op"}
        nodes.append(_construct(_NODES[entry["op"]], fields))
    if "outputs" not in record:
        return version1_graph(nodes, name)
    inputs = [node for node in nodes if isinstance(node, Input)]
    guard = None
    if stored := record.get("guard"):
        exact = from_record(stored["exact"], weights, name)
        guard = Guard(nodes[stored["risk"]], exact, float(stored["tolerance"]))
    return Graph([nodes[place] for place in record["outputs"]], name, inputs, guard)
