"""Gives a language model a cheap way to its largest logits: bounds from 4-bit weights, then a few exact rows.

HiRE (arXiv:2402.09360) does this without a bound. Here it is the guard's noise estimate.
"""

import dataclasses

import numpy as np

from ffncc.ir import Format, Graph, MatMul, Node, Noise, Precision, Quantize, Weight
from ffncc.ir.model import Call, Lookup, Model, Refine
from ffncc.passes.fuse import fuse
from ffncc.passes.matrices import sums_of_squares
from ffncc.passes.slopes import apply

_INPUTS, _WEIGHTS = Format("int8"), Format("int4")
SHORTLIST_PRECISION = Precision(_INPUTS, _WEIGHTS)
# A logit is taken to be at most so many deviations above its estimate. Of 5 million, the worst was 6.3 off.
_DEVIATIONS = 8


def add_shortlist(lowered: Model, exact: Model) -> Model:
    """`lowered` with a shortlist, if its output layer is one matmul in integers. `exact` is unrounded."""
    head, original = lowered.steps[-1], exact.steps[-1]
    if not (lowered.decodes and isinstance(head, Call) and isinstance(original, Call)):
        return lowered
    graph = head.graph.expanded()
    match graph.outputs, original.graph.outputs:
        case [MatMul(Quantize(rotated, inputs), planned)], [MatMul(source, rows)] if (
            inputs.is_integer and planned.number.bits > _WEIGHTS.number.bits and not source.inputs
        ):
            bounds = Graph(_upper_bounds(Quantize(rotated, _INPUTS), planned), f"{graph.name} bounds")
        case _:
            return lowered
    tables = [step.table for step in lowered.steps if isinstance(step, Lookup)]
    narrow = rows if rows.number.bits <= 16 else rows.rounded(Format("int16"))
    table = next((table for table in tables if _is_as_exact(table, rows, narrow)), narrow)
    steps = (
        Call(("bounds",), head.inputs, fuse(bounds)[0]),
        Refine(head.outputs, (*head.inputs, "bounds"), table),
    )
    return dataclasses.replace(lowered, shortlist=steps)


def _is_as_exact(table: Weight, *others: Weight) -> bool:
    return any(table.facts == each.facts and np.array_equal(table.values, each.values) for each in others)


def _upper_bounds(x: Quantize, planned: Weight) -> Node:
    rough = planned.rounded(_WEIGHTS)
    errors = np.concatenate(
        [np.square(rough.dense(index=s) - planned.dense(index=s)).mean(-1) for s in rough.slabs()]
    )
    assert planned.scales is not None
    errors = errors + np.square(planned.scales).ravel() / 12  # what `planned` has lost already
    sizes = sums_of_squares(rough, None)
    ratio = errors.sum() / max(sizes.sum(), 1e-300)
    spread = _DEVIATIONS * np.sqrt(np.maximum(sizes, errors / max(ratio, 1e-300)))
    deviation = apply("sqrt", Noise(x, Weight("shortlist.ratio", np.full(1, ratio, np.float32))))
    margin = apply("multiply", deviation, Weight("shortlist.spread", spread.astype(np.float32)))
    return apply("add", MatMul(x, rough), margin)
