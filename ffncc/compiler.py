"""Graph in, checked callable out."""

from typing import Any

from ffncc.backend import Kernel, find_backend
from ffncc.check import Measurement, tolerance_for
from ffncc.compiled import Compiled
from ffncc.errors import AccuracyError, InputError
from ffncc.ir import Activation, Graph
from ffncc.ir.record import to_record
from ffncc.options import Options
from ffncc.planner import Plan, plans
from ffncc.report import Report

# Kernels take other paths for few tokens, and for many.
_CHECKED_COUNTS = (1, 3)


def require_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"expected a graph, not a {type(graph).__name__}; make one with ffncc.load(...)")


def plan(graph: Graph, options: Options, portable: bool = False) -> Plan:
    """The fastest plan that holds the tolerance; with `portable`, the narrowest, since no machine is timed."""
    require_graph(graph)
    return next(plans(graph, options, portable))


def compile(graph: Graph, **settings: Any) -> Compiled:
    """Build `graph` and check the result against float64. `ffncc.options.Options` lists the settings."""
    require_graph(graph)
    options = Options.parse(settings)
    backend = find_backend(options.backend)
    for planned in plans(graph, options):
        kernel = backend.build(planned.graph, options)
        result = planned.reference.check(kernel, options.tolerance, _CHECKED_COUNTS)
        if result.ok:
            report = _report(graph, planned, kernel, options, result)
            return Compiled(kernel, to_record(planned.graph), report, options)
    raise AccuracyError(f"{graph.name}: error {result.error:.2e}; needs {tolerance_for(result.error)}")


def _report(graph: Graph, planned: Plan, kernel: Kernel, options: Options, result: Measurement) -> Report:
    nodes = planned.graph.expanded().nodes
    return Report(
        name=graph.name,
        backend=options.backend,
        target=options.target,
        d_model=graph.d_model,
        d_out=graph.d_out,
        parameters=graph.parameters,
        weight_bytes=sum(weight.nbytes for weight in planned.graph.weights),
        flops_per_token=planned.graph.flops_per_token,
        passes={step.name: list(step.changes) for step in planned.steps if step.changes},
        gelu=next((node.form for node in nodes if isinstance(node, Activation) and node.form), None),
        precisions={m.w.name: m.w.storage for m in planned.graph.matmuls},
        schedule=kernel.describe(),
        tolerance=options.tolerance,
        error=result.error,
        measured_on=planned.reference.label,
        ir_before=str(graph),
        ir_after=str(planned.graph),
        trials=planned.trials,
        notes=planned.notes,
    )
