"""Compares a whole model with float64 on every backend, and finds the step at which a failure starts."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any

from ffncc.backend import backend_names
from ffncc.compiler.model import build_kernel, interpret_model, lower_to_float32, model_options
from ffncc.compiler.model_check import ModelReference, batch_of
from ffncc.compiler.verdicts import BackendResult, Verification
from ffncc.ir.model import Model
from ffncc.runtime.model import CompiledModel
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.interface import Task
from ffncc.support.options import Options


@needing_memory("verifying the model")
def verify_model(model: Model, texts: Any, settings: Mapping[str, Any]) -> Verification:
    """Builds the model on each backend, or only on `backend`, and judges it on texts, pairs or ids."""
    settings = dict(settings)
    reference = _reference(model, texts, settings.pop("token_types", None))
    options = model_options(settings)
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
def verify_compiled(compiled: CompiledModel, texts: Any, settings: Mapping[str, Any]) -> Verification:
    """Judges a compiled or saved model against the checkpoint that it was made from, which is read again."""
    from ffncc import load_model

    interface, report, settings = compiled.interface, compiled.report, dict(settings)
    types = settings.pop("token_types", None)
    tolerance = Options(tolerance=settings.pop("tolerance", report.tolerance)).tolerance
    for name in settings:
        raise InputError(f"{report.name}: is already compiled, so {name} does not apply to it")
    if interface.source is None:
        raise InputError(f"{report.name}: was not read from a checkpoint; verify the model that was compiled")
    try:
        model = load_model(interface.source, revision=interface.revision, pooling=interface.pooling)
    except InputError as error:
        raise InputError(
            f"{report.name}: verifying needs the checkpoint that it came from: {error}"
        ) from error
    if model.interface != interface:
        raise InputError(
            f"{interface.source}: has changed since {report.name} was compiled; compile it again"
        )
    reference = _reference(model, texts, types)
    result = reference.check(compiled.kernel, tolerance)
    cause = None if result.ok else f"text {result.token} is off by {result.error:.2e}"
    plan = "; ".join(report.precisions)
    results = [BackendResult(report.backend, result.ok, result.error, result.token, plan, cause)]
    return Verification(report.name, tolerance, reference.label, results, [], "text")


def _reference(model: Model, texts: Any, types: Any) -> ModelReference:
    if texts is None and types is None:
        return ModelReference(model)
    batch = batch_of(model, texts, types)
    if not len(batch.ids):
        raise InputError("x: has no tokens, so there is nothing to verify")
    return ModelReference(model, batch, "given")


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
