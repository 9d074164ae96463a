"""Fusion: each matmul is an anchor, and takes in the cheap nodes after it and before it."""

from ffncc.ir import (
    Activation,
    Bias,
    Clip,
    Dispatch,
    Fused,
    MatMul,
    Multiply,
    Node,
    Norm,
    Quantize,
    Residual,
    Scale,
)


def _label(node: Node) -> str:
    return node.function if isinstance(node, Activation) else node.op


def _anchor_names(group: Fused) -> str:
    return " and ".join(matmul.w.name for matmul in group.matmuls)


def _as_group(node: Node) -> Fused | None:
    if isinstance(node, MatMul):
        return Fused(node, node.inputs)
    return node if isinstance(node, Fused) else None


def _absorb(node: Node, producers: dict[Node, Fused]) -> Fused:
    body = node.with_inputs(lambda source: producers[source].body if source in producers else source)
    operands = (producers[source].operands if source in producers else (source,) for source in node.inputs)
    return Fused(body, tuple(dict.fromkeys(operand for group in operands for operand in group)))


def _is_elementwise(group: Fused) -> bool:
    return not any(isinstance(node, Norm) for node in group.epilogue)


def fuse_gate(node: Node) -> tuple[Node, str] | None:
    """Compute the gate and the up projection side by side, so neither is written to memory."""
    if not isinstance(node, Multiply) or node.x is node.by:
        return None
    gate, up = _as_group(node.x), _as_group(node.by)
    if (
        not gate
        or not up
        or gate.source is not up.source
        or node.x in up.operands
        or node.by in gate.operands
    ):
        return None
    kinds = [(matmul.w.shape, matmul.w.storage) for matmul in gate.matmuls + up.matmuls]
    if len(kinds) != 2 or kinds[0] != kinds[1] or not (_is_elementwise(gate) and _is_elementwise(up)):
        return None
    fused = _absorb(node, {node.x: gate, node.by: up})
    return fused, f"gate into {_anchor_names(fused)}"


def fuse_epilogue(node: Node) -> tuple[Node, str] | None:
    """Apply a node to a product before that product leaves the cache."""
    if gated := fuse_gate(node):
        return gated
    if not isinstance(node, Bias | Activation | Clip | Scale | Multiply | Residual | Norm):
        return None
    for source in node.inputs:
        if source.width == node.width and (group := _as_group(source)):
            return _absorb(node, {source: group}), f"{_label(node)} into {_anchor_names(group)}"
    return None


def fuse_prologue(node: Node) -> tuple[Node, str] | None:
    """Normalise, gather or round a matmul's input while packing it."""
    group = _as_group(node)
    if not group:
        return None
    head = (group.prologue or group.matmuls)[0].inputs[0]
    if not isinstance(head, Norm | Scale | Quantize | Dispatch):
        return None
    if any(head in member.inputs for member in group.epilogue):
        return None
    operands = (*head.inputs, *(operand for operand in group.operands if operand is not head))
    return Fused(group.body, tuple(dict.fromkeys(operands))), f"{_label(head)} into {_anchor_names(group)}"


def anchor(node: Node) -> tuple[Node, str] | None:
    """Wrap a matmul that took nothing in, so that backends meet matmuls in one shape only."""
    return (Fused(node, node.inputs), f"{node.w.name} alone") if isinstance(node, MatMul) else None
