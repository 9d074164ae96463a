"""Looks in a model for the reasons why its accelerated form failed the check against the original."""

from collections.abc import Iterator

import networkx as nx
import numpy as np
import onnx_ir as ir

from ffncc.hosts.partitioner import Partitioning
from ffncc.hosts.quality import judge
from ffncc.onnxruntime.model import Model, dataflow, operator_of
from ffncc.onnxruntime.sample import Sample
from ffncc.onnxruntime.session import plain_session
from ffncc.onnxruntime.shape_inference import ShapeInference

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
# The least change in an operand of one of these can change its result by a whole step.
_DISCONTINUOUS = {"ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "Mod", "Round", "Sign", "TopK", "Unique"}
_DISCONTINUOUS |= {
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "NonZero",
    "NonMaxSuppression",
}
_DISCONTINUOUS |= {"Cast", "DynamicQuantizeLinear", "QuantizeLinear", "Shrink", "ThresholdedRelu"}
_LAST_BIT = np.finfo(np.float32).eps  # of a float32, relative to its size
_MOST_NAMED = 3


def diagnose(
    model: Model, shapes: ShapeInference, partitioning: Partitioning, sample: Sample, limit: float
) -> str:
    """Says what in the model can account for an error past `limit`."""
    if random := [node for node in model.all_nodes() if _is_random(node, shapes)]:
        return f"the model draws random numbers in {_named(random)}, so no two runs agree"
    reasons = []
    if count := sum(np.count_nonzero(~np.isfinite(state)) for state in sample.expected.states):
        reasons.append(
            f"the original's own outputs hold NaN or infinity ({count:,} numbers), "
            "which rounding can move; give a sample on which they are finite"
        )
    if jumps := list(_discontinuities(model, shapes, partitioning)):
        reasons.append(
            f"the model has a discontinuity in {_named(jumps)}, which magnifies rounding near a tie; "
            "export it up to the values before that"
        )
    # One draw of the rounding may be a few times kinder than another.
    elif (error := _rounding_error(model, shapes, sample)) > limit / 10:
        reasons.append(
            f"the model is ill-conditioned: a change in the last bit of its weights moves the original's "
            f"own outputs by {error:.2e}; give a larger tolerance, or a sample of real inputs"
        )
    return "; also, ".join(reasons) or "nothing in the model was found to explain that"


def _named(nodes: list[ir.Node]) -> str:
    names = [f"{node.op_type} {node.name or node.outputs[0].name!r}" for node in nodes[:_MOST_NAMED]]
    return ", ".join(names) + f" and {len(nodes) - len(names)} more" * (len(nodes) > len(names))


def _is_random(node: ir.Node, shapes: ShapeInference) -> bool:
    if operator_of(node) == "Dropout" and len(node.inputs) == 3 and (training := node.inputs[2]):
        return training not in shapes.constants or bool(shapes.constants[training].term.number)
    return operator_of(node) in _RANDOM


def _discontinuities(model: Model, shapes: ShapeInference, partitioning: Partitioning) -> Iterator[ir.Node]:
    """Yields the discontinuous nodes that read floats which a kernel has rounded its own way."""
    replaced = [operation.node for each in partitioning.partitions for operation in each.operations]
    after = {node for layer in nx.bfs_layers(dataflow(model.graph), replaced) for node in layer}
    for node in filter(after.__contains__, model.graph):
        if operator_of(node) in _DISCONTINUOUS:
            before = shapes.types.get(node.inputs[0], ir.DataType.FLOAT)  # type: ignore[arg-type]
            widens = node.attributes.get_int("to") in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
            if ir.DataType(before).is_floating_point() and not widens:
                yield node


def _rounding_error(model: Model, shapes: ShapeInference, sample: Sample) -> float:
    """Measures how far the original's outputs move when the last bit of each weight changes at random."""
    rng, weights = np.random.default_rng(0), {}
    for name, value in model.graph.initializers.items():
        # A lone number may be an exponent or a threshold, which is exact.
        if shapes.types[value] == ir.DataType.FLOAT and (weight := shapes.constants[value].constant).size > 1:
            signs = 2 * rng.integers(2, size=weight.shape, dtype=np.int8) - 1
            weights[name] = weight.load() * (1 + signs * _LAST_BIT)
    session = plain_session(model.source, None, weights)
    return judge(sample.results(session), sample.expected).error or 0
