"""A graph as boxes and arrows, from top to bottom."""

from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx
from markupsafe import Markup

from ffncc.explain import svg
from ffncc.ir import Activation, Fused, Graph, Input, MatMul, Node, Norm, Quantize, Route
from ffncc.ir.fused import members_of
from ffncc.ir.text import format_node

_BOX, _LINE, _PADDING, _GAP, _LANE = 190, 17, 6, 28, 12  # pixels
_LONGEST_LINE = 30
_HEAD = svg.tag("path", d="M0 0L8 4L0 8z", fill=svg.INK)
_HEAD_PLACE = {"viewBox": "0 0 8 8", "refX": 8, "refY": 4, "markerWidth": 7, "markerHeight": 7}
_ARROW = svg.tag("marker", _HEAD, id="arrow", orient="auto", **_HEAD_PLACE)


@dataclass(frozen=True)
class _Box:
    row: int
    centre: float
    top: float
    bottom: float


def draw(graph: Graph, title: str) -> Markup:
    flow, places = nx.DiGraph(graph.readers), {node: place for place, node in enumerate(graph.nodes)}
    rows = [sorted(row, key=places.__getitem__) for row in nx.topological_generations(flow)]
    width = max(map(len, rows)) * (_BOX + _GAP)
    boxes: dict[Node, _Box] = {}
    floors, top = [], 2.0
    for number, row in enumerate(rows):
        for column, node in enumerate(row):
            centre = width / 2 + (column - (len(row) - 1) / 2) * (_BOX + _GAP)
            boxes[node] = _Box(number, centre, top, top + len(members_of(node)) * _LINE + 2 * _PADDING)
        floors.append(max(boxes[node].bottom for node in row))
        top = floors[-1] + _GAP
    edges = [(boxes[source], boxes[reader]) for source, reader in flow.edges]
    # An edge that skips rows goes round them, in a lane of its own on the right.
    spans = {(source, reader): reader.row - source.row for source, reader in edges}
    long = sorted((edge for edge in edges if spans[edge] > 1), key=spans.__getitem__)
    lanes = {edge: place for place, edge in enumerate(long)}
    names = graph.value_names
    parts = [_ARROW, *(_edge(*edge, floors[edge[0].row], width, lanes.get(edge)) for edge in edges)]
    parts += (part for node, box in boxes.items() for part in _box(node, box, names))
    return svg.image(title, parts, width + len(lanes) * _LANE, floors[-1] + 2)


def _edge(source: _Box, reader: _Box, floor: float, width: float, lane: int | None) -> Markup:
    if lane is None:
        end = reader.centre + (source.centre - reader.centre) / 5
        path = f"M{source.centre} {source.bottom}V{floor}L{end} {reader.top}"
    else:
        shift = 3 * (lane % 3)  # Keeps edges that share a row's gap apart.
        start, end = (box.centre + _BOX * 0.3 + 4 * shift for box in (source, reader))
        leave, arrive = floor + 10 - shift, reader.top - 16 + shift
        path = f"M{start} {source.bottom}V{leave}H{width + lane * _LANE}V{arrive}H{end}V{reader.top}"
    return svg.tag("path", d=path, fill="none", stroke=svg.INK, marker_end="url(#arrow)")


def _box(node: Node, box: _Box, names: dict[Node, str]) -> Iterator[Markup]:
    fill = "#d9ecf8" if isinstance(node, Fused | MatMul) else "#fff" if isinstance(node, Input) else "#f3f4f6"
    place = {"x": box.centre - _BOX / 2, "y": box.top, "width": _BOX, "height": box.bottom - box.top}
    yield svg.tag("rect", **place, rx=6, fill=fill, stroke="#8c959f")
    for number, member in enumerate(members_of(node)):
        label = svg.text(box.centre, box.top + _PADDING + 13 + number * _LINE, _label(member), "middle")
        weight = "bold" if isinstance(member, MatMul) else "normal"
        yield svg.tag("g", svg.tag("title", format_node(member, names)), label, font_weight=weight)


def _label(node: Node) -> str:
    match node:
        case Input(name=name):
            return f"{name} [{node.width}]"
        case MatMul(x=x, w=w):
            return f"{svg.shortened(w.name, _LONGEST_LINE // 2)}: {x.width} → {node.width}"
        case Activation(function=function, form=form):
            return f"{function} as {form}" if form else function
        case Norm(kind=kind):
            return f"{kind} norm"
        case Quantize(format=format):
            return f"round to {format}"
        case Route(rule=rule):
            return f"route to {rule.top_k} of {node.experts}"
    return node.op
