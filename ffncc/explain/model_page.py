"""What goes into model.html, the page on a whole model."""

from typing import Any

from ffncc.compiler.model import compile_model, lower_to_float32
from ffncc.compiler.model_verification import verify_answers
from ffncc.explain import drawing
from ffncc.explain.page import TEMPLATES
from ffncc.ir import Graph
from ffncc.ir.model import Call, Model
from ffncc.runtime.model_report import ModelReport


def explain_model(model: Model, **settings: Any) -> tuple[str, ModelReport]:
    """Compiles `model` with `compile`'s settings, and gives the page's HTML and the report."""
    compiled = compile_model(model, settings)
    promise = compiled.report.promise
    verdict = []
    if promise and compiled.kernel.runs_here:
        # Its last row is for other inputs. On these, the plan has passed a stricter check.
        verdict = verify_answers(compiled, model, promise.limit, None, sample=settings.get("sample")).rows()[
            :-1
        ]
    lowered = lower_to_float32(model, compiled.options).model
    alike: dict[tuple[object, ...], list[Graph]] = {}
    for graph in lowered.graphs:
        alike.setdefault(tuple((node.op, node.width) for node in graph.expanded().nodes), []).append(graph)
    steps = [
        (
            str(step),
            "text" if lowered.types[step.outputs[0]].per_text else "token",
            f"{sum(weight.values.size for weight in step.weights):,}",
            f"{step.graph.flops_per_token:,}" if isinstance(step, Call) else "-",
        )
        for step in lowered.steps
    ]
    drawings = [
        (graphs[0].name, len(graphs) - 1, drawing.draw(graphs[0], graphs[0].name))
        for graphs in alike.values()
    ]
    page = TEMPLATES.get_template("model.html").render(
        report=compiled.report, steps=steps, verdict=verdict, drawings=drawings
    )
    return page, compiled.report
