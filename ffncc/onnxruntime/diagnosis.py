"""Looks in a model for the reasons why its accelerated form failed the check against the original."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ffncc.compiler.budget.quality import judge
from ffncc.frontends.onnx.reader import operator_of
from ffncc.hosts.partitioner import Partitioning
from ffncc.onnxruntime.graphs import dataflow, inputs_of, reachable
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.sample import Sample
from ffncc.onnxruntime.session import plain_session
from ffncc.onnxruntime.shape_inference import ShapeInference

_RANDOM = ("Bernoulli", "Multinomial", "Random")  # Four operators start with the last.
# The least change in an operand of one of these can change its result by a whole step.
_DISCONTINUOUS = {"ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "Mod", "Round", "Sign", "TopK", "Unique"}
_DISCONTINUOUS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "Shrink"}
_DISCONTINUOUS |= {"Cast", "DynamicQuantizeLinear", "NonMaxSuppression", "QuantizeLinear", "ThresholdedRelu"}
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_LAST_BIT = np.finfo(np.float32).eps  # of a float32, relative to its size
_MOST_NAMED = 3


def diagnose(
    model: SourceModel, shapes: ShapeInference, partitioning: Partitioning, sample: Sample, limit: float
) -> str:
    """Says what in the model can account for an error past `limit`."""
    if random := [node for node in model.all_nodes() if _is_random(node, shapes)]:
        return f"the model draws random numbers in {_named(random)}, so no two runs agree"
    reasons = []
    if jumps := list(_discontinuities(model, shapes, partitioning, bool(sample.expected.labels))):
        reasons.append(
            f"the model has a discontinuity in {_named(jumps)}, which magnifies rounding near a tie"
        )
    # One draw of the rounding may be a few times kinder than another.
    if (error := _rounding_error(model, shapes, sample)) > limit / 10:
        reasons.append(
            "the model is ill-conditioned: a change in the last bit of its weights moves the original's "
            f"own outputs by {error:.2e}"
        )
    if count := sum(np.count_nonzero(~np.isfinite(state)) for state in sample.expected.states):
        reasons.append(f"the original's own outputs hold NaN or infinity, in {count:,} places")
    if not reasons:
        return "nothing in the model was found to explain that"
    return "; ".join([*reasons, "try a sample of real inputs, a larger tolerance, or an earlier output"])


def _named(nodes: list[ir.Node]) -> str:
    names = [f"{node.op_type} {node.name or node.outputs[0].name!r}" for node in nodes[:_MOST_NAMED]]
    return ", ".join(names) + f" and {len(nodes) - len(names)} more" * (len(nodes) > len(names))


def _is_random(node: ir.Node, shapes: ShapeInference) -> bool:
    if operator_of(node) == "Dropout" and len(node.inputs) == 3 and (training := node.inputs[2]):
        return training not in shapes.constants or bool(shapes.constants[training].term.number)
    return operator_of(node).startswith(_RANDOM)


def _discontinuities(
    model: SourceModel, shapes: ShapeInference, partitioning: Partitioning, judges_labels: bool
) -> Iterator[ir.Node]:
    """Yields the discontinuous nodes on floats that lie between a kernel and an output which is judged."""
    flow = dataflow(model.graph)
    replaced = [operation.node for each in partitioning.partitions for operation in each.operations]
    judged = [y.producer() for y in model.graph.outputs if judges_labels or _may_be_floats(y, shapes)]
    between = reachable(flow, replaced) & reachable(flow.reverse(copy=False), judged)
    for node in filter(between.__contains__, model.graph):
        widens = operator_of(node) == "Cast" and node.attributes.get_int("to") in _WIDE_FLOATS
        if operator_of(node) in _DISCONTINUOUS and not widens and _may_be_floats(inputs_of(node)[0], shapes):
            yield node


def _may_be_floats(value: ir.Value, shapes: ShapeInference) -> bool:
    return value not in shapes.types or ir.DataType(shapes.types[value]).is_floating_point()


def _rounding_error(model: SourceModel, shapes: ShapeInference, sample: Sample) -> float:
    """Measures how far the original's outputs move when the last bit of each weight changes at random."""
    rng, weights = np.random.default_rng(0), {}
    for name, value in model.graph.initializers.items():
        # A lone number may be an exponent or a threshold, which is exact.
        if shapes.types[value] == ir.DataType.FLOAT and (weight := shapes.constants[value].constant).size > 1:
            signs = 2 * rng.integers(2, size=weight.shape, dtype=np.int8) - 1
            weights[name] = weight.load() * (1 + signs * _LAST_BIT)
    session = plain_session(model.source, None, weights)
    return judge(sample.results(session), sample.expected).error or 0
