"""Gathers the values for page.html, which holds the prose and escapes all that is not a drawing."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from ffncc.backend import Tunable
from ffncc.compiler.build import build, build_checked
from ffncc.compiler.built import Built
from ffncc.compiler.check import Reference
from ffncc.compiler.planner import Plan
from ffncc.explain import charts, drawing, memories, roofline
from ffncc.explain.svg import as_text
from ffncc.ir import Activation, Graph
from ffncc.ir.activations import FORMS
from ffncc.passes.gelu import AMPLIFICATION, forms_of
from ffncc.runtime.report import Report
from ffncc.support.options import Options

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    finalize=as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["spelt"] = format


class _Choice(NamedTuple):
    """A chart of the candidates, a row for each, and the place of the one chosen."""

    chart: Markup
    rows: Sequence[Sequence[object]]
    chosen: int


def explain(graph: Graph, words: Sequence[str] = (), **settings: Any) -> tuple[str, Report]:
    """Compile `graph` with `compile`'s settings, and give the page's HTML and the report.

    `words` has the text of each of the sample's tokens.
    """
    options = Options.parse(settings)
    planned, kernel, report = build_checked(graph, options, partial(build, options=options))
    graphs = {"As written": graph, "After fusion": planned.graph}
    # The plan's own tokens are only some of the sample's.
    tokens = Reference(graph, *options.sample.values(), label="sample") if words else planned.reference
    found = None if options.sample is None else memories.study(tokens, words)
    page = TEMPLATES.get_template("page.html").render(
        report=report,
        drawings={title: drawing.draw(each, title) for title, each in graphs.items()},
        steps=planned.steps,
        gelu=_gelu(planned),
        plans=_plans(report),
        guard=planned.calibration,
        estimates=planned.calibration
        and charts.error_against_estimate(planned.calibration, report.tolerance),
        roofline=_roofline(Built(kernel, planned.graph, report, options)),
        sample=options.sample is not None and tokens.label,
        words=bool(words),
        memories=found,
        concentration=found and charts.concentration(found.concentration),
    )
    return page, report


def _gelu(planned: Plan) -> _Choice | None:
    nodes = planned.graph.expanded().nodes
    node = next((node for node in nodes if isinstance(node, Activation) and node.form), None)
    if node is None or node.form is None:
        return None
    own = forms_of(node.function)
    forms = list(dict.fromkeys([*own, FORMS[node.form]]))
    rows = []
    for form in forms:
        cheaper = form in own and all(form.cost < other.cost for other in own if other.error < form.error)
        allowed = f"{form.error * AMPLIFICATION:.1e}" if cheaper else "only by name"
        error = f"{form.error:.1e}" + ("" if form in own else f", as {form.function}")
        rows.append((form.name, form.cost, error, "any" if form is own[0] else allowed))
    return _Choice(charts.gelu_errors(node.function, forms, node.form), rows, forms.index(FORMS[node.form]))


def _plans(report: Report) -> _Choice:
    rounding = float(np.finfo(np.float32).eps)
    trials = [
        dataclasses.replace(trial, error=report.error, measured=True)
        if trial.chosen and report.error is not None
        else dataclasses.replace(trial, error=max(trial.error, rounding))
        for trial in report.trials
    ]
    chosen = [trial.chosen for trial in trials].index(True)
    rows = [
        (
            number,
            t.label,
            f"{1 / t.time:.2f}×",
            f"{t.error:.1e}" + ("" if t.measured else ", estimated"),
            "-" if report.redone is None and not t.redone else f"{t.redone:.1%}",
            "chosen" if t.chosen else t.verdict or "slower",
        )
        for number, t in enumerate(trials, 1)
    ]
    return _Choice(charts.speed_against_error(trials, report.tolerance), rows, chosen)


def _roofline(block: Built) -> Markup | None:
    is_local = block.kernel.runs_here and not block.options.remote and block.options.target != "cuda"
    return roofline.of_block(block) if is_local and isinstance(block.kernel, Tunable) else None
