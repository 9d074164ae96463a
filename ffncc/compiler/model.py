"""Compiles a whole model: lowers its graphs, builds it, checks it against float64, and writes its report."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ffncc.backend import Abilities, ModelKernel, TunableModel, find_backend
from ffncc.compiler.budget.model import PlannableModel, limit_for, split_sample
from ffncc.compiler.budget.search import spend
from ffncc.compiler.c_library import export_c
from ffncc.compiler.check import Measurement, tolerance_for
from ffncc.compiler.model_check import ModelReference
from ffncc.compiler.model_save import add_model, bundle_model
from ffncc.compiler.model_tuning import tune_model
from ffncc.ir import Graph
from ffncc.ir.dead_tokens import drop_dead_tokens
from ffncc.ir.model import Attend, Call, Lookup, Model
from ffncc.passes import SIMPLIFY, pipeline
from ffncc.passes.driver import Pass, count_changes, run_passes
from ffncc.passes.quantize import precision_of, precisions
from ffncc.passes.shortlist import SHORTLIST_PRECISION, add_shortlist
from ffncc.runtime.container import Writer
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.model_probes import ModelProbes
from ffncc.runtime.model_report import ModelReport
from ffncc.support.errors import AccuracyError, needing_memory
from ffncc.support.options import MODEL_TOLERANCE, Options
from ffncc.support.progress import progress_bar
from ffncc.tuning import recall_model

# Probes test the code, and wrong code is off by about 1. They are random ids, on which two runs of one plan
# whose roundings fall differently can have very different errors.
_PROBE_SLACK, _LEAST_PROBE_TOLERANCE = 4, 0.2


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
            changes.update(count_changes(results))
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

    @needing_memory("exporting the model")
    def export_c(
        self, folder: str | os.PathLike[str], name: str = "ffn", also: Sequence[str] = ()
    ) -> list[Path]:
        return export_c(bundle_model(self, self.probes, also), folder, name)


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
    return build_checked_model(model, options)


@needing_memory("compiling the model")
def build_checked_model(
    model: Model, options: Options, build: Callable[[Model], ModelKernel] | None = None
) -> BuiltModel:
    """Plans and lowers the model, builds its kernel (with `build`, if given), checks it and tunes it."""
    builder = _build_planned if is_planned(model, options) else _build_exact
    built = builder(ModelReference(model), options, build)
    if options.tune and isinstance(built.kernel, TunableModel):
        table = tune_model(built.kernel, model.interface, options, model.name)
        report = dataclasses.replace(built.report, tuning_table=table, schedule=built.kernel.describe())
        return BuiltModel(built.kernel, model, built.probes, report, options)
    return built


def _build_exact(
    reference: ModelReference, options: Options, build: Callable[[Model], ModelKernel] | None
) -> BuiltModel:
    lowered = lower_to_float32(reference.model, options)
    kernel = build(lowered.model) if build else build_kernel(lowered.model, options)
    result = check_kernel(reference, lowered.model, kernel, options)
    report = model_report(reference, lowered, kernel, options, result)
    return BuiltModel(kernel, lowered.model, reference.probes, report, options)


def is_planned(model: Model, options: Options) -> bool:
    """Whether `options` set a limit to spend. A tolerance is none if there are no inputs to judge it on."""
    has_inputs = options.sample is not None or model.interface.text is not None
    return options.limit_name is not None or (options.tolerance > MODEL_TOLERANCE and has_inputs)


def exact_kernel(reference: ModelReference, simplified: LoweredModel, options: Options) -> ModelKernel:
    """The checked float32 kernel for this machine, whose answers a limit is measured against."""
    options = Options(options.backend, threads=options.threads, tolerance=MODEL_TOLERANCE)
    lowered = simplified.after(pipeline()).model
    check_kernel(reference, lowered, kernel := build_kernel(lowered, options), options)
    return kernel


def _measurable_abilities(options: Options, here: Options) -> Abilities:
    """The target's abilities whose errors show on this machine, where every plan is measured.

    Every CPU computes the same integers in a matmul. But one without a kernel for a narrow attention keeps
    float32 there, and would hide that rounding.
    """
    backend = find_backend(options.backend)
    abilities, rounded_here = backend.abilities(options), backend.abilities(here).attention
    attention = {name: time for name, time in abilities.attention.items() if name in rounded_here}
    return dataclasses.replace(abilities, attention=attention)


def _build_planned(
    reference: ModelReference, options: Options, build: Callable[[Model], ModelKernel] | None
) -> BuiltModel:
    model = reference.model
    limit, sample = limit_for(model.interface, options), split_sample(model, options.sample)
    here = dataclasses.replace(options, target="native", remote=None)
    simplified, abilities = simplify_model(model), _measurable_abilities(options, here)
    with progress_bar("Compiling in float32", 1) as show:
        show(0, "")
        exact = exact_kernel(reference, simplified, options)
    plannable = PlannableModel(
        simplified.model,
        sample.calibration,
        limit,
        options,
        abilities,
        exact,
        partial(build_kernel, options=here),
    )
    spent = spend(plannable, sample, limit)
    del plannable, exact  # They hold more memory than the result does.
    planned, kernel = spent.built.model, spent.built.kernel
    if SHORTLIST_PRECISION in abilities.precisions:
        planned = add_shortlist(planned, simplified.model)
    lowered = LoweredModel(planned, simplified.changes + spent.built.changes)
    if build or planned.shortlist or (options.target, options.remote) != (here.target, here.remote):
        kernel = build(lowered.model) if build else build_kernel(lowered.model, options)
    result, tolerance = _check_planned(reference, lowered.model, kernel, bool(spent.choices))
    report = model_report(reference, lowered, kernel, options, result)
    report = dataclasses.replace(report, tolerance=tolerance, promise=spent.promise)
    return BuiltModel(kernel, lowered.model, reference.probes, report, options)


def _check_planned(
    reference: ModelReference, lowered: Model, kernel: ModelKernel, rounds: bool
) -> tuple[Measurement, float]:
    """Checks on the probes that a kernel carries out its plan. Also gives the error that it was allowed."""
    own = reference.probes.measure(interpreted := interpret_model(lowered)).error
    tolerance = max(tolerance_for(_PROBE_SLACK * own), _LEAST_PROBE_TOLERANCE if rounds else MODEL_TOLERANCE)
    if not (result := reference.check(kernel if kernel.runs_here else interpreted, tolerance)).ok:
        raise AccuracyError(
            f"{lowered.name}: the kernel has an error of {result.error:.2e} on text {result.token} of "
            f"{reference.label}, where its plan has {own:.2e} in NumPy"
        )
    return result, tolerance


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
    if options.tune and not isinstance(kernel, TunableModel):
        notes.append(f"tune has no effect: this {options.backend} kernel has no schedule to search")
    if not kernel.runs_here:
        notes.append(
            f"this machine cannot run the kernel, so it checks itself at its first load; in NumPy, its plan "
            f"has an error of {result.error:.2e} on {reference.label}"
        )
    matmuls = [
        (precision_of(matmul), matmul.flops_per_token)
        for step in built.steps
        if isinstance(step, Call) and not built.types[step.outputs[0]].per_text
        for matmul in step.graph.matmuls
    ]
    flops = sum(own for _, own in matmuls)
    in_bytes = sum(own for p, own in matmuls if all(f and f.number.bits <= 8 for f in (p.inputs, p.weights)))
    narrowed = [
        f"attention in {s.precision}"
        for s in built.steps
        if isinstance(s, Attend) and s.precision != "float32"
    ]
    narrowed += [
        f"table in {s.table.format}" for s in built.steps if isinstance(s, Lookup) and s.table.format
    ]
    return ModelReport(
        name=written.name,
        task=written.interface.task,
        backend=options.backend,
        target=options.target,
        parameters=written.parameters,
        weight_bytes=sum(weight.nbytes for weight in built.weights),
        flops_per_token=flops,
        passes=dict(lowered.changes),
        precisions=dict(Counter(kind for graph in built.graphs for kind in precisions(graph).values())),
        schedule=kernel.describe(),
        tolerance=options.tolerance,
        error=result.error if kernel.runs_here else None,
        measured_on=reference.label,
        ir_before=str(written),
        ir_after=str(built),
        notes=notes,
        eight_bit_share=in_bytes / max(flops, 1),
        narrowed=dict(Counter(narrowed)),
    )


def _steps_per_text(model: Model) -> int:
    """How many calls and attentions compute only one row for each text."""
    return sum(isinstance(s, Call | Attend) and model.types[s.outputs[0]].per_text for s in model.steps)
