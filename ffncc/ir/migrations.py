"""Reads the graph records of ffncc 0.1.0, which have no `outputs` key."""

from collections.abc import Sequence

from ffncc.ir.graph import Graph
from ffncc.ir.nodes import Node


def version1_graph(nodes: Sequence[Node], name: str) -> Graph:
    """Returns the graph whose only output is the last node, and whose first input is `x`."""
    return Graph(nodes[-1], name)
