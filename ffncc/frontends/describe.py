"""Describes a graph in the words of a spec, for `ffncc list`. What a spec has no word for is counted."""

from ffncc import ir
from ffncc.ir import Graph, MatMul, Node
from ffncc.ir.walk import walk


def is_rescaling(node: Node) -> bool:
    """Whether a node only adds constants, multiplies by them, or rounds."""
    if not isinstance(node, ir.Pointwise):
        return isinstance(node, ir.Bias | ir.Scale | ir.Quantize)
    is_linear = node.function in ("add", "subtract", "multiply", "divide") and len(node.inputs) == 1
    return is_linear and (node.function != "divide" or node.operands[0] is node.inputs[0])


def _unscaled(node: Node) -> Node:
    while is_rescaling(node):
        node = node.inputs[0]
    return node


def _network(graph: Graph) -> list[Node]:
    """The nodes of the experts, or all nodes if the graph has no experts."""
    return [node for node in graph.nodes if node.route] or list(graph.nodes)


def down_of(graph: Graph) -> MatMul | None:
    """The down projection: the matmul that reads the widest hidden layer."""
    matmuls = [node for node in _network(graph) if isinstance(node, MatMul)]
    later: set[Node] = set()
    for node in _network(graph):
        if any(isinstance(source, MatMul) or source in later for source in node.inputs):
            later.add(node)
    return max([m for m in matmuls if m in later] or matmuls, key=lambda m: m.x.width, default=None)


def activation_of(graph: Graph) -> str:
    """The names of a graph's activations, with `custom` for arithmetic that has no name."""
    nodes, gates = _network(graph), _gates(graph)
    names = [node.function for node in nodes if isinstance(node, ir.Activation)]
    for node in nodes:
        is_sum = isinstance(node, ir.Pointwise) and node.function in ("add", "subtract")
        is_pointwise = isinstance(node, ir.Pointwise) and not is_rescaling(node) and not is_sum
        if is_pointwise or (isinstance(node, ir.Multiply) and node not in gates):
            return "+".join([*dict.fromkeys(names), "custom"])
    return "+".join(dict.fromkeys(names)) or "identity"


def _gates(graph: Graph) -> set[Node]:
    """The products of two values that come from different matmuls, or from different parts of one."""
    anchor: dict[Node, Node] = {}
    for node in graph.nodes:
        is_anchor = isinstance(node, MatMul | ir.Slice | ir.Input)
        anchor[node] = node if is_anchor else anchor[node.inputs[0]]
    products = (node for node in _network(graph) if isinstance(node, ir.Multiply))
    return {node for node in products if anchor[node.x] is not anchor[node.by]}


def is_gated(graph: Graph) -> bool:
    return bool(_gates(graph))


def form_of(graph: Graph) -> str:
    """A list of what surrounds the network, such as "pre LayerNorm, residual"."""
    _, *others = graph.inputs.values()
    sums = [node for node in graph.nodes if isinstance(node, ir.Residual)]
    before_matmuls = set(walk(matmul.x for matmul in graph.matmuls))
    parts = _norms(graph, before_matmuls)
    if any(
        isinstance(n, ir.Scale) and n not in before_matmuls and _ends_branch(graph, n) for n in graph.nodes
    ):
        parts.append("layer scale")
    if graph.has_residual_input and len(others) == 1:
        parts.append("parallel residual")
    else:
        parts += ["residual"] * any(isinstance(_unscaled(s), ir.Input) for n in sums for s in n.inputs)
        parts += [f"{len(graph.inputs)} inputs"] * bool(others)
    parts += [f"{len(graph.outputs)} outputs"] * (len(graph.outputs) > 1)
    if not any(node.route for node in graph.nodes):
        parts += ["clipped"] * any(isinstance(node, ir.Clip) for node in graph.nodes)
        parts += ["low-rank branch"] * any(map(_is_low_rank, graph.matmuls)) * (len(graph.matmuls) > 2)
        is_joint = any(isinstance(node, ir.Slice) for node in graph.nodes)
        if (count := len(graph.matmuls)) != 2 + (is_gated(graph) and not is_joint):
            parts.append(f"{count} matmul{'s' * (count != 1)}")
    return ", ".join(parts) or "bare"


def _ends_branch(graph: Graph, scale: Node) -> bool:
    last = _unscaled(scale)
    last = _unscaled(last.x) if isinstance(last, ir.Norm) else last
    return not isinstance(last, ir.Input) and not (
        isinstance(last, MatMul) and _is_low_rank(last) and len(graph.matmuls) > 2
    )


def _is_low_rank(second: MatMul) -> bool:
    first = _unscaled(second.x)
    return isinstance(first, MatMul) and first.width < min(first.x.width, second.width)


def _norms(graph: Graph, before_matmuls: set[Node]) -> list[str]:
    def position(norm: ir.Norm) -> str:
        if isinstance(norm.x, ir.Input):
            return "pre"
        return "inner" if norm in before_matmuls else "post"

    norms = [node for node in graph.nodes if isinstance(node, ir.Norm)]
    places = [(position(norm), "LayerNorm" if norm.kind == "layer" else "RMSNorm") for norm in norms]
    if [place for place, _ in places] == ["pre", "post"] and not isinstance(norms[1].x, ir.Residual):
        places = [("sandwich", kind) for _, kind in places]
    return [" ".join(place) for place in dict.fromkeys(places)]
