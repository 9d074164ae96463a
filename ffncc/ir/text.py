"""The IR as text, for people to read."""

import dataclasses
import json
import re
from collections.abc import Sequence

from ffncc.ir.fused import Fused
from ffncc.ir.nodes import Input, Node
from ffncc.ir.routing import Routing
from ffncc.ir.weights import Weight


def value_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """Inputs keep their names, the last node is `y`, and the rest are numbered in order."""
    names: dict[Node, str] = {node: node.name for node in nodes if isinstance(node, Input)}
    computed = (member for node in nodes for member in (node.members if isinstance(node, Fused) else [node]))
    for number, node in enumerate((node for node in computed if not isinstance(node, Input)), 1):
        names[node] = f"%{number}"
    last = nodes[-1].body if isinstance(nodes[-1], Fused) else nodes[-1]
    if not isinstance(last, Input):
        names[last] = "y"
    return names | {node: names[node.body] for node in nodes if isinstance(node, Fused)}


def format_nodes(nodes: Sequence[Node]) -> str:
    names = value_names(nodes)
    lines = []
    for node in nodes:
        if isinstance(node, Fused):
            lines += ["fused {", *(f"  {format_node(member, names)}" for member in node.members), "}"]
        else:
            lines.append(format_node(node, names))
    return "\n".join([*lines, f"return {names[nodes[-1]]}"])


def format_node(node: Node, names: dict[Node, str]) -> str:
    shape = f"[tokens, {node.route.width}, {node.width}]" if node.route else f"[tokens, {node.width}]"
    if isinstance(node, Input):
        return f"{node.name}: {shape} = input"
    return f"{names[node]}: {shape} = {node.op}({_format_fields(node, names)})"


def _format_fields(owner: Node | Routing, names: dict[Node, str]) -> str:
    parts = []
    for field in dataclasses.fields(owner):
        value = getattr(owner, field.name)
        if isinstance(value, Node):
            parts.append(names[value])
        elif isinstance(value, Weight):
            # A name comes from the user's file, and must not pass for IR or move the cursor.
            name = value.name if re.fullmatch(r"[\w.]+", value.name) else json.dumps(value.name)
            parts.append(f"{name}: {value.storage}{list(value.shape)}")
        elif isinstance(value, Routing):
            parts.append(_format_fields(value, names))
        elif value is not None and value != field.default:
            parts.append(f"{field.name}={value}")
    return ", ".join(parts)
