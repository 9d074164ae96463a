"""Verifies a whole model: against its limit if it has one, or else against float64 on every backend."""

import bisect
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ffncc.backend import backend_names
from ffncc.compiler.budget.model import joined, limit_for, split_sample
from ffncc.compiler.budget.verdict import AnswerVerdict, judge_answers
from ffncc.compiler.model import (
    build_checked_model,
    build_kernel,
    exact_kernel,
    interpret_model,
    is_planned,
    lower_to_float32,
    model_options,
    simplify_model,
)
from ffncc.compiler.model_check import ModelReference, batch_of
from ffncc.compiler.verdicts import BackendResult, Verification
from ffncc.ir.model import Model
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.tokenizer import TextTokenizer
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.interface import Task
from ffncc.support.limits import AnswerLimit
from ffncc.support.options import LIMIT_OPTIONS, Options


@needing_memory("verifying the model")
def verify_model(model: Model, texts: Any, settings: Mapping[str, Any]) -> Verification | AnswerVerdict:
    """Builds the model on each backend, or only on `backend`, and judges it on texts, pairs or ids.

    With a limit, it is planned as `compile` would plan it, and only that kernel is judged.
    """
    settings = dict(settings)
    types = settings.pop("token_types", None)
    if settings.pop("against", None) is not None:
        raise InputError(
            "against: is for a compiled or saved model; this one is judged against its own maths"
        )
    options = model_options(settings)
    if is_planned(model, options):
        compiled, limit = build_checked_model(model, options), limit_for(model.interface, options)
        return verify_answers(compiled, model, limit, texts, types, options.sample)
    reference = _reference(model, texts, types)
    lowered, results = lower_to_float32(model, options).model, []
    for name in [options.backend] if "backend" in settings else backend_names():
        own = options.for_backend(name)
        try:
            kernel = build_kernel(lowered, own)
            if not kernel.runs_here:
                raise UnsupportedError(f"unchecked: this machine cannot run {own.target} code")
        except UnsupportedError as error:
            results.append(BackendResult(name, False, None, None, "-", str(error)))
            continue
        result, cause = reference.check(kernel, own.tolerance), None
        if not result.ok:
            culprit = _first_to_diverge(reference, lowered, own)
            cause = f"text {result.token} is off by {result.error:.2e}; the first to diverge is {culprit}"
        results.append(BackendResult(name, result.ok, result.error, result.token, "float32", cause))
    return Verification(model.name, options.tolerance, reference.label, results, [], "text")


@needing_memory("verifying the model")
def verify_compiled(
    compiled: CompiledModel, texts: Any, settings: Mapping[str, Any]
) -> Verification | AnswerVerdict:
    """Judges a compiled or saved model against its checkpoint, which is read again, or that of `against`."""
    report, settings = compiled.report, dict(settings)
    types, against = settings.pop("token_types", None), settings.pop("against", None)
    for name in settings.keys() - {"tolerance", *LIMIT_OPTIONS}:
        raise InputError(f"{report.name}: is already compiled, so {name} does not apply to it")
    options, model = Options.parse(settings), _checkpoint_of(compiled, against)
    if options.limit_name or report.promise:
        limit = (
            report.promise.limit if report.promise and not settings else limit_for(model.interface, options)
        )
        return verify_answers(compiled, model, limit, texts, types)
    reference, tolerance = (
        _reference(model, texts, types),
        options.tolerance if settings else report.tolerance,
    )
    result = reference.check(compiled.kernel, tolerance)
    cause = None if result.ok else f"text {result.token} is off by {result.error:.2e}"
    plan = "; ".join(report.precisions)
    results = [BackendResult(report.backend, result.ok, result.error, result.token, plan, cause)]
    return Verification(report.name, tolerance, reference.label, results, [], "text")


def verify_answers(
    compiled: CompiledModel,
    model: Model,
    limit: AnswerLimit,
    texts: Any,
    types: Any = None,
    sample: Any = None,
) -> AnswerVerdict:
    """Judges `compiled` against `model` in float32. Without `texts` it uses those held out of `sample`."""
    interface = model.interface
    if not compiled.kernel.runs_here:
        raise UnsupportedError(f"unchecked: this machine cannot run {compiled.report.target} code")
    if texts is None and types is None:
        split = split_sample(model, sample)
        batch = joined(split.held_out or split.calibration)
        kind = ("held-out" if split.held_out else "planning") + " model-written" * (sample is None)
    else:
        batch, kind = _given(model, texts, types), "given"
    tokenizer = TextTokenizer(interface, interface.text).whole if interface.text else None
    options = Options(compiled.report.backend, threads=compiled.options.threads)
    exact = exact_kernel(ModelReference(model), simplify_model(model), options)
    names = compiled.report.name, interface.source or model.name
    text_of = tokenizer.decode if tokenizer else str
    return judge_answers((compiled.kernel, exact), names, interface, limit, batch, kind, text_of)


def _checkpoint_of(compiled: CompiledModel, against: Any) -> Model:
    from ffncc import load_model

    interface, name = compiled.interface, compiled.report.name
    if against is not None:
        if not isinstance(against, str | os.PathLike) or Path(against).suffix.lower() == ".ffn":
            raise InputError(f"against is {against!r}; set it to the checkpoint's folder or hub id")
        model = load_model(against, pooling=interface.pooling)
    elif interface.source is None:
        raise InputError(f"{name}: was not read from a checkpoint; verify the model that was compiled")
    else:
        try:
            model = load_model(interface.source, revision=interface.revision, pooling=interface.pooling)
        except InputError as error:
            raise InputError(
                f"{name}: verifying needs the checkpoint that it came from, or --against: {error}"
            ) from error
    if (
        dataclasses.replace(model.interface, source=interface.source, revision=interface.revision)
        != interface
    ):
        if against is not None:
            raise InputError(f"{against}: takes other inputs or gives other answers than {name} does")
        raise InputError(f"{interface.source}: has changed since {name} was compiled; compile it again")
    return model


def _reference(model: Model, texts: Any, types: Any) -> ModelReference:
    if texts is None and types is None:
        return ModelReference(model)
    return ModelReference(model, _given(model, texts, types), "given")


def _given(model: Model, texts: Any, types: Any) -> Batch:
    if not len((batch := batch_of(model, texts, types)).ids):
        raise InputError("x: has no tokens, so there is nothing to verify")
    return batch


def _first_to_diverge(reference: ModelReference, lowered: Model, options: Options) -> str:
    """Blames the passes, or else finds the first wrong step by building the model up to several steps."""
    if options.backend != "numpy" and not reference.check(interpret_model(lowered), options.tolerance).ok:
        return "a pass, since NumPy is off on the same plan"

    def fails(last: int) -> bool:
        steps = lowered.steps[: last + 1]
        width, per_text = lowered.types[steps[-1].outputs[0]]
        task: Task = "embedder" if per_text else "token embedder"
        start = Model(lowered.name, steps, dataclasses.replace(lowered.interface, task=task, width=width))
        return (
            not ModelReference(start, reference.batch)
            .check(build_kernel(start, options), options.tolerance)
            .ok
        )

    place = bisect.bisect_left(range(len(lowered.steps)), True, key=fails)
    if place == len(lowered.steps):
        return "a pass or the cache, since each step is within the tolerance"
    return f"step {lowered.steps[place]}"
