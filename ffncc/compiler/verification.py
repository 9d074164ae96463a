"""Compares every backend with float64, and finds where a failure starts."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ffncc.backend import Kernel, Tunable, backend_names
from ffncc.compiler.budget.verdict import AnswerVerdict
from ffncc.compiler.build import build, build_best, check, input_notes, interpret, require_graph, tune_checked
from ffncc.compiler.check import Reference
from ffncc.compiler.model_verification import verify_compiled, verify_model
from ffncc.compiler.planner import Plan
from ffncc.compiler.planner.sample import reference_for
from ffncc.compiler.verdicts import BackendResult, Verification
from ffncc.ir import Graph, Input, Route
from ffncc.ir.model import Model
from ffncc.ir.reference import outputs_of
from ffncc.ir.text import format_node
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.runtime.model import CompiledModel
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.options import Options


@needing_memory("verifying the block")
def verify(
    graph: Graph | Model | CompiledModel, x: Any = None, residual: Any = None, **settings: Any
) -> Verification | AnswerVerdict:
    """Compare each backend, or only `backend`, with float64 on `x`; by default on the sample or probes.

    Further inputs go by name, or `x` is a mapping of them all. `target` and the settings that
    go with it apply to the TVM backend, unless `backend` names another. For a whole model,
    `x` has texts, pairs or lists of ids; a compiled one is judged as it is, against its checkpoint or that
    of `against`. One with a limit on its answers is judged by that limit.
    """
    if isinstance(graph, Model | CompiledModel):
        if residual is not None:
            raise InputError("residual: a whole model has none; leave it out")
        if isinstance(graph, Model):
            return verify_model(graph, x, settings)
        return verify_compiled(graph, x, settings)
    require_graph(graph)
    names = graph.inputs.keys() - {field.name for field in dataclasses.fields(Options)}
    others = {"residual": residual} | {name: settings.pop(name) for name in names & settings.keys()}
    options = Options.parse(settings)
    reference = _given_reference(graph, x, others) or reference_for(graph, options.sample)
    results: list[BackendResult] = []
    for name in [options.backend] if "backend" in settings else backend_names():
        own = options.for_backend(name)
        builder = partial(build, options=own)
        try:
            planned, kernel, first = build_best(graph, own, builder)
            if not kernel.runs_here:
                fix = "verify on one with that GPU" if own.target == "cuda" else "use remote"
                raise UnsupportedError(f"unchecked: this machine cannot run {own.target} code; {fix}")
        except UnsupportedError as error:
            results.append(BackendResult(name, False, None, None, "-", str(error)))
            continue
        if own.tune and first.ok and isinstance(kernel, Tunable):
            tune_checked(planned.reference, kernel, own, graph.name)
        results.append(_judge(name, planned, kernel, builder, reference, options.tolerance))
        if any(matmul.w.format for matmul in planned.graph.matmuls) and name != "numpy":
            # What the plan itself costs, apart from the backend's way of computing it.
            title, kernel = f"numpy, {name}'s plan", interpret(planned.graph)
            results.append(_judge(title, planned, kernel, interpret, reference, options.tolerance))
    return Verification(graph.name, options.tolerance, reference.label, results, input_notes(graph))


def _given_reference(graph: Graph, x: Any, others: dict[str, Any]) -> Reference | None:
    named = {name: value for name, value in others.items() if value is not None}
    if x is None and not named:
        return None
    if x is None and next(iter(graph.inputs)) not in named:
        raise InputError(f"{next(iter(named))}: was given without {next(iter(graph.inputs))}")
    rows = graph.ports.rows(**x, **named)[1] if isinstance(x, Mapping) else graph.ports.rows(x, **named)[1]
    if not len(rows[0]):
        raise InputError("x: has no tokens, so there is nothing to verify")
    return Reference(graph, *rows, label="given")


def _judge(
    title: str,
    planned: Plan,
    kernel: Kernel,
    builder: Callable[[Graph], Kernel],
    reference: Reference,
    tolerance: float,
) -> BackendResult:
    result = check(reference, kernel, tolerance)
    cause = None
    if not result.ok:
        culprit = next(_diverging(planned, builder, reference, tolerance))
        cause = f"token {result.token} is off by {result.error:.2e}; the first to diverge is {culprit}"
    chosen = next(trial for trial in planned.trials if trial.chosen)
    return BackendResult(title, result.ok, result.error, result.token, chosen.label, cause)


def _diverging(
    planned: Plan, builder: Callable[[Graph], Kernel], reference: Reference, tolerance: float
) -> Iterator[str]:
    """Passes that change the graph's meaning, and then nodes that the backend gets wrong, in order."""
    for step in planned.steps:
        if step.changes and not reference.check(partial(outputs_of, step.graph), tolerance).ok:
            yield f"pass {step.name!r} ({'; '.join(step.changes)})"
    # A kernel shows only its output, so each node is tried as the output of a kernel of its own.
    names = planned.graph.value_names
    expansion = planned.graph.expansion
    for node, meaning in expansion.items():
        if isinstance(node, Input | Route) or node.route or node.op == "fused":
            continue
        try:
            prefix = Graph(meaning, inputs=list(planned.graph.inputs.values()))
            kernel = builder(run_passes(prefix, pipeline())[-1].graph)
        except (InputError, UnsupportedError):
            continue
        if not check(Reference(prefix, *reference.rows), kernel, tolerance).ok:
            yield f"node {format_node(node, names)}"
    yield "the whole kernel, although each pass and node is within the tolerance"
