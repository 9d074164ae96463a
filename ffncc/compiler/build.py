"""Builds the fastest plan whose kernel passes the check, tunes it, and writes its report."""

import dataclasses
import time
from collections.abc import Callable, Iterable

from ffncc.backend import Kernel, NarrowKernel, Searchable, Tunable, find_backend
from ffncc.compiler.check import Measurement, Reference, tolerance_for
from ffncc.compiler.narrow import narrow_probes
from ffncc.compiler.planner import Plan, plans
from ffncc.compiler.roofline import RooflineMeter
from ffncc.ir import Activation, Graph, Quantize
from ffncc.ir.activations import FORMS
from ffncc.ir.record import to_record
from ffncc.passes.quantize import precisions
from ffncc.runtime.narrow import NarrowProbes, adopt_checked, batch_sizes
from ffncc.runtime.report import Report
from ffncc.support.arrays import Ports
from ffncc.support.errors import AccuracyError, InputError, needing_memory
from ffncc.support.options import Options
from ffncc.tuning import recall, tune
from ffncc.tuning.result import Tuning
from ffncc.tuning.tuner import timed_counts

_LEAST_SECONDS_TO_METER, _METER_SECONDS = 5, 0.1  # A shorter search has no time to measure peaks.
_FLOAT32_NOISE = 1e-6  # A GELU form this close is as good as exact.


def require_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise InputError(f"expected a graph, not a {type(graph).__name__}; make one with ffncc.load(...)")


def interpret(lowered: Graph) -> Kernel:
    """The kernel that computes each node just as the IR defines it."""
    return build(lowered, Options(backend="numpy"))


def build(lowered: Graph, options: Options) -> Kernel:
    """Builds an unchecked kernel, with the schedules that earlier tuning found."""
    kernel = find_backend(options.backend).build(lowered, options)
    if isinstance(kernel, Tunable):
        recall(kernel)
    return kernel


def check(reference: Reference, kernel: Kernel, tolerance: float) -> Measurement:
    return reference.check(kernel, tolerance, batch_sizes(kernel))


def adopt_narrow(
    reference: Reference, kernel: Kernel, tolerance: float
) -> tuple[dict[str, NarrowProbes], list[str]]:
    """Check and switch on any 16-bit programs. Gives the probes of those that pass, and notes."""
    if not isinstance(kernel, NarrowKernel):
        return {}, []
    for program in kernel.narrow.values():
        recall(program)
    probes = {dtype: narrow_probes(reference, dtype) for dtype in kernel.narrow}
    adopted, notes = adopt_checked(kernel, probes, reference.graph.ports, tolerance)
    return {dtype: probes[dtype] for dtype in adopted}, notes


def build_best(
    graph: Graph, options: Options, build: Callable[[Graph], Kernel], offered: Iterable[Plan] | None = None
) -> tuple[Plan, Kernel, Measurement]:
    """Builds plans in turn, and returns the first whose kernel passes the check, or else the last."""
    require_graph(graph)
    dropped: list[str] = []
    for planned in offered or plans(graph, options):
        kernel = build(planned.graph)
        runnable = kernel if kernel.runs_here else interpret(planned.graph)
        result = check(planned.reference, runnable, options.tolerance)
        planned = dataclasses.replace(planned, notes=[*planned.notes, *dropped])
        if result.ok:
            break
        dropped.append(f"a faster plan was built, and dropped for an error of {result.error:.2e}")
    return planned, kernel, result


@needing_memory("compiling the block")
def build_checked(
    graph: Graph, options: Options, build: Callable[[Graph], Kernel], offered: Iterable[Plan] | None = None
) -> tuple[Plan, Kernel, Report]:
    """Builds and tunes the best plan. Raises AccuracyError if no plan's kernel passes the check."""
    planned, kernel, result = build_best(graph, options, build, offered)
    if result.ok:
        narrow, notes = adopt_narrow(planned.reference, kernel, options.tolerance)
        planned = dataclasses.replace(planned, notes=[*planned.notes, *notes])
        report = _report(graph, planned, kernel, options, result)
        if options.tune:
            report = _tuned_report(planned, kernel, narrow, report, options)
        return planned, kernel, report
    where = f"an error of {result.error:.2e} at token {result.token} of {planned.reference.label}"
    forced = planned.gelu and options.gelu != "auto"
    if forced and not check(planned.reference, interpret(planned.graph), options.tolerance).ok:
        needed = tolerance_for(result.error)
        advice = f"it needs tolerance={needed:g} or more" if needed < 1 else "no tolerance allows that"
        raise AccuracyError(f"{graph.name}: gelu={options.gelu} causes {where}; {advice}")
    raise AccuracyError(
        f"{graph.name}: the {options.backend} kernel has {where}, past the tolerance of "
        f"{options.tolerance:g}; `ffncc verify` shows where it starts"
    )


def tune_checked(reference: Reference, kernel: Tunable, options: Options, label: str) -> Tuning:
    """Search for faster schedules, among those that pass the check."""

    def is_right(count: int) -> bool:
        return reference.check_batch(kernel, options.tolerance, count).ok

    if isinstance(kernel, Searchable):
        kernel.time_on(reference.rows)
    return tune(kernel, options.tune, is_right, tokens=options.tokens, label=label)


def tune_narrow(probes: NarrowProbes, program: Tunable, ports: Ports, options: Options, label: str) -> Tuning:
    def is_right(count: int) -> bool:
        return probes.measure(program, ports, options.tolerance, count)[1]

    return tune(program, options.tune, is_right, tokens=options.tokens, label=label)


def input_notes(graph: Graph) -> list[str]:
    """Returns a warning if `graph` is already the result of a lossy plan, whose error no check can see."""
    nodes = graph.expanded().nodes
    forms = [(FORMS[n.form], n.function) for n in nodes if isinstance(n, Activation) and n.form]
    if (
        any(weight.format for weight in graph.weights)
        or any(isinstance(node, Quantize) for node in nodes)
        or any(form.function != function or form.error > _FLOAT32_NOISE for form, function in forms)
    ):
        return [
            "this graph already rounds, so errors are measured against it and leave out what it lost; "
            "start from the original block to see the whole error"
        ]
    return []


def _tuned_report(
    planned: Plan, kernel: Kernel, narrow: dict[str, NarrowProbes], report: Report, options: Options
) -> Report:
    if not kernel.runs_here:
        fix = "tune on one with that GPU" if options.target == "cuda" else "name one that can with remote"
        raise InputError(f"tune: this machine cannot run {options.arch or options.target} code; {fix}")
    if not isinstance(kernel, Tunable):
        note = f"tune has no effect: this {options.backend} kernel has no schedule to search"
        return dataclasses.replace(report, notes=[*report.notes, note])
    options = dataclasses.replace(options, tune=options.tune / (1 + len(narrow)))
    roofs = {}
    if isinstance(kernel, Searchable) and kernel.local_threads and options.tune >= _LEAST_SECONDS_TO_METER:
        start, counts = time.monotonic(), timed_counts(kernel, options.tokens).values()
        meter = RooflineMeter(kernel, to_record(planned.graph), report, options)
        roofs = dict(zip(counts, meter.roofs(list(counts), _METER_SECONDS), strict=True))
        del meter  # It holds much memory.
        options = dataclasses.replace(options, tune=max(1, options.tune - (time.monotonic() - start)))
    tuning = tune_checked(planned.reference, kernel, options, report.name)
    tuning = tuning.against({count: roof.least_seconds for count, roof in roofs.items()})
    ranges, table = [dataclasses.asdict(result) for result in tuning.ranges], str(tuning)
    for dtype, probes in narrow.items():
        assert isinstance(kernel, NarrowKernel)
        tuning = tune_narrow(
            probes, kernel.narrow[dtype], planned.graph.ports, options, f"{report.name} in {dtype}"
        )
        ranges += [dataclasses.asdict(result) | {"dtype": dtype} for result in tuning.ranges]
        table += f"\nfor {dtype} tensors:\n{tuning}"
    return dataclasses.replace(report, schedule=kernel.describe(), tuning=ranges, tuning_table=table)


def _report(graph: Graph, planned: Plan, kernel: Kernel, options: Options, result: Measurement) -> Report:
    notes = [*input_notes(graph), *planned.notes]
    if result.excused:
        notes.append("tokens past the tolerance pass because the unfused float32 graph is about as far off")
    if not kernel.runs_here:
        notes.append(
            f"this machine cannot run the kernel, so it checks itself at its first load; in NumPy, its plan "
            f"has an error of {result.error:.2e} on {planned.reference.label}"
        )
    return Report(
        name=graph.name,
        backend=options.backend,
        target=options.target,
        d_model=graph.d_model,
        d_out=graph.d_out,
        ports=str(graph.ports),
        parameters=graph.parameters,
        weight_bytes=sum(weight.nbytes for weight in planned.graph.weights),
        flops_per_token=planned.graph.flops_per_token,
        passes={step.name: list(step.changes) for step in planned.steps if step.changes},
        gelu=planned.gelu,
        precisions=precisions(planned.graph),
        schedule=kernel.describe(),
        tolerance=options.tolerance,
        error=result.error if kernel.runs_here else None,
        measured_on=planned.reference.label,
        ir_before=str(graph),
        ir_after=str(planned.graph),
        trials=planned.trials,
        redone=next((t.redone for t in planned.trials if t.chosen), None) if planned.graph.guard else None,
        notes=notes,
    )
