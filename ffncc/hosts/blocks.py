"""Builds and checks the kernel of one subgraph: by itself, or as the whole model's planner chose."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from ffncc.backend import Kernel
from ffncc.compiler.build import build, build_checked
from ffncc.compiler.built import Built
from ffncc.compiler.check import Reference
from ffncc.compiler.planner import Plan
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph
from ffncc.ir.record import from_record, to_record
from ffncc.ir.reference import evaluate
from ffncc.passes.driver import PassResult
from ffncc.support.errors import InputError
from ffncc.support.options import DEFAULT_TOLERANCE, Options

# A kernel's roundings fall differently from NumPy's, so it may be this many times as wrong as its plan there.
_SLACK = 3
_MOST_TOLERANCE = 0.9


def compile_alone(subgraph: Subgraph, options: Options) -> Built:
    """Builds with no sample, so that the tolerance is the subgraph's own."""
    require_finite(subgraph.graph)
    return _built(subgraph, dataclasses.replace(options, sample=None, tune=0))


def compile_exact(subgraph: Subgraph) -> Built:
    """Builds the plan that loses nothing, unless a GELU form is forced."""
    options = subgraph.options
    if options.gelu == "auto":
        options = dataclasses.replace(options, tolerance=min(options.tolerance, DEFAULT_TOLERANCE))
    return compile_alone(subgraph, options)


def compile_planned(subgraph: Subgraph, steps: Sequence[PassResult], reference: Reference) -> Built:
    """Builds the result of `steps`. Its tolerance checks only the kernel, and not the plan."""
    y = evaluate(steps[-1].graph, *reference.rows, dtype=np.float32)
    errors = _SLACK * reference.errors(y, reference.exact).max(axis=-1)
    # An output near zero, such as a lone logit, can be wholly noise, and then says nothing about the kernel.
    telling = errors <= max(_MOST_TOLERANCE, errors.min())
    if not telling.all():
        reference = Reference(reference.graph, *reference.inputs(telling), label="sample")
    tolerance = float(f"{np.clip(errors[telling].max(), DEFAULT_TOLERANCE, _MOST_TOLERANCE):.1g}")
    options = dataclasses.replace(subgraph.options, tolerance=tolerance, tune=0)
    return _built(subgraph, options, [Plan(list(steps), reference, [], [])])


def require_finite(graph: Graph) -> None:
    for weight in graph.weights:
        if not weight.is_finite():
            raise InputError(f"{weight.name}: holds NaN or infinity; expected finite numbers")


def _built(subgraph: Subgraph, options: Options, plans: Sequence[Plan] | None = None) -> Built:
    with subgraph.scope():
        planned, kernel, report = build_checked(subgraph.graph, options, partial(_on_copies, options), plans)
    return Built(kernel, planned.graph, report, options)


def _on_copies(options: Options, lowered: Graph) -> Kernel:
    """A kernel may keep the arrays that it is given, and these may be the host's memory."""
    weights = [dataclasses.replace(each, values=np.array(each.values)) for each in lowered.all_weights]
    return build(from_record(to_record(lowered), weights, lowered.name), options)
