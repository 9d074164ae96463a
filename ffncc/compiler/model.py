"""Compiles a whole model: lowers its graphs, builds it, checks it against float64, and writes its report."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ffncc.backend import ModelKernel, find_backend
from ffncc.compiler.check import Measurement, tolerance_for
from ffncc.compiler.model_check import MODEL_TOLERANCE, ModelReference
from ffncc.compiler.model_save import add_model, bundle_model
from ffncc.ir import Graph
from ffncc.ir.dead_tokens import drop_dead_tokens
from ffncc.ir.model import Attend, Call, Model
from ffncc.passes import SIMPLIFY, pipeline
from ffncc.passes.driver import Pass, run_passes
from ffncc.passes.quantize import precisions
from ffncc.runtime.container import Writer
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.model_probes import ModelProbes
from ffncc.runtime.model_report import ModelReport
from ffncc.support.errors import AccuracyError, needing_memory
from ffncc.support.options import Options
from ffncc.tuning import recall_model


@dataclass(frozen=True)
class LoweredModel:
    """A model after some passes, and how many changes each of them made."""

    model: Model
    changes: Counter[str]

    def after(self, passes: tuple[Pass, ...]) -> "LoweredModel":
        """Runs `passes` on each of the model's graphs."""
        changes = self.changes.copy()

        def run(graph: Graph) -> Graph:
            results = run_passes(graph, passes)
            changes.update(result.name for result in results for _ in result.changes)
            return results[-1].graph

        return LoweredModel(self.model.with_graphs(run), changes)


class BuiltModel(CompiledModel):
    """A model that was just compiled. It keeps the probes that it was checked on."""

    def __init__(
        self, kernel: ModelKernel, lowered: Model, probes: ModelProbes, report: ModelReport, options: Options
    ) -> None:
        super().__init__(kernel, lowered.interface, report, options)
        self.probes = probes

    @needing_memory("saving the model")
    def save(self, path: str | os.PathLike[str], also: Sequence[str] = ()) -> None:
        writer = Writer()
        writer.write(path, add_model(writer, bundle_model(self, self.probes, also)))


def model_options(settings: Mapping[str, Any]) -> Options:
    """Options from a user's keyword arguments, with a whole model's default tolerance."""
    return Options.parse({"tolerance": MODEL_TOLERANCE, **settings})


def simplify_model(model: Model) -> LoweredModel:
    """Runs the passes that settle which matmuls there are, and on which tokens."""
    pruned = drop_dead_tokens(model.with_graphs(Graph.expanded))
    moved = _steps_per_text(pruned) - _steps_per_text(model)
    return LoweredModel(pruned, +Counter({"drop dead tokens": moved})).after(SIMPLIFY)


def lower_to_float32(model: Model, options: Options) -> LoweredModel:
    """The model as a backend takes it, by the plan that loses nothing unless a GELU form is forced."""
    return simplify_model(model).after(pipeline(options.gelu))


def build_kernel(lowered: Model, options: Options) -> ModelKernel:
    """Builds an unchecked kernel, with the schedules that earlier tuning found."""
    kernel = find_backend(options.backend).build_model(lowered, options)
    recall_model(kernel)
    return kernel


def interpret_model(lowered: Model) -> ModelKernel:
    """The kernel that computes each step just as the IR defines it."""
    return build_kernel(lowered, Options(backend="numpy"))


def check_kernel(
    reference: ModelReference, lowered: Model, kernel: ModelKernel, options: Options
) -> Measurement:
    """Checks the kernel, or only its plan if it cannot run here. Raises AccuracyError if that fails."""
    result = reference.check(kernel if kernel.runs_here else interpret_model(lowered), options.tolerance)
    if result.ok:
        return result
    name, where = lowered.name, f"an error of {result.error:.2e} on text {result.token} of {reference.label}"
    if options.gelu != "auto" and not reference.check(interpret_model(lowered), options.tolerance).ok:
        needed = tolerance_for(result.error)
        advice = f"it needs tolerance={needed:g} or more" if needed < 1 else "no tolerance allows that"
        raise AccuracyError(f"{name}: gelu={options.gelu} causes {where}; {advice}")
    raise AccuracyError(
        f"{name}: the {options.backend} kernel has {where}, past the tolerance of {options.tolerance:g}; "
        "`ffncc verify` shows where it starts"
    )


def compile_model(model: Model, settings: Mapping[str, Any]) -> BuiltModel:
    options = model_options(settings)
    return build_checked_model(model, options, lambda lowered: build_kernel(lowered, options))


@needing_memory("compiling the model")
def build_checked_model(model: Model, options: Options, build: Callable[[Model], ModelKernel]) -> BuiltModel:
    """Lowers the model, has `build` make its kernel, and checks that."""
    lowered, reference = lower_to_float32(model, options), ModelReference(model)
    kernel = build(lowered.model)
    result = check_kernel(reference, lowered.model, kernel, options)
    report = model_report(reference, lowered, kernel, options, result)
    return BuiltModel(kernel, lowered.model, reference.probes, report, options)


def model_report(
    reference: ModelReference,
    lowered: LoweredModel,
    kernel: ModelKernel,
    options: Options,
    result: Measurement,
) -> ModelReport:
    written, built = reference.model, lowered.model
    notes = []
    if result.excused:
        notes.append("the error passes because the model in NumPy's float32 is about as far off")
    if options.tune:
        notes.append(f"tune has no effect: this {options.backend} kernel has no schedule to search")
    if not kernel.runs_here:
        notes.append(
            f"this machine cannot run the kernel, so it checks itself at its first load; in NumPy, its plan "
            f"has an error of {result.error:.2e} on {reference.label}"
        )
    calls = [s for s in built.steps if isinstance(s, Call) and not built.types[s.outputs[0]].per_text]
    return ModelReport(
        name=written.name,
        task=written.interface.task,
        backend=options.backend,
        target=options.target,
        parameters=written.parameters,
        weight_bytes=sum(weight.nbytes for weight in built.weights),
        flops_per_token=sum(call.graph.flops_per_token for call in calls),
        passes=dict(lowered.changes),
        precisions=dict(Counter(kind for graph in built.graphs for kind in precisions(graph).values())),
        schedule=kernel.describe(),
        tolerance=options.tolerance,
        error=result.error if kernel.runs_here else None,
        measured_on=reference.label,
        ir_before=str(written),
        ir_after=str(built),
        notes=notes,
    )


def _steps_per_text(model: Model) -> int:
    """How many calls and attentions compute only one row for each text."""
    return sum(isinstance(s, Call | Attend) and model.types[s.outputs[0]].per_text for s in model.steps)
