"""Queries on an onnx-ir graph: what a node reads, and which nodes lead to which."""

from collections.abc import Iterable

import networkx as nx
import onnx_ir as ir

from ffncc.frontends.onnx.reader import operator_of, subgraphs_of


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Lists a node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def reads_of(node: ir.Node) -> list[ir.Value]:
    """Lists a node's inputs, and the values that its subgraphs read."""
    inner = (each for graph in subgraphs_of(node) for each in graph.all_nodes())
    return [value for each in (node, *inner) for value in inputs_of(each)]


def dataflow(nodes: Iterable[ir.Node]) -> nx.DiGraph:
    """Makes a graph with an edge wherever one node reads the numbers of another, not only a shape."""
    flow = nx.DiGraph()
    for node in nodes:
        flow.add_node(node)
        sources = map(ir.Value.producer, reads_of(node)) if operator_of(node) != "Shape" else ()
        flow.add_edges_from((source, node) for source in sources if source is not None)
    return flow


def reachable(flow: nx.DiGraph, starts: Iterable[ir.Node | None]) -> set[ir.Node]:
    """Finds the nodes to which a path leads from any of `starts`, those included."""
    return {node for layer in nx.bfs_layers(flow, list(filter(None, starts))) for node in layer}


def computed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Finds the nodes whose numbers reach an output. The others are needed only for their shapes."""
    return reachable(dataflow(graph).reverse(copy=False), map(ir.Value.producer, graph.outputs))
