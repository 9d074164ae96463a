"""Gathers what is shipped of a whole model, and turns that into the sections and the header of a file."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ffncc.compiler.save import add_variants
from ffncc.compiler.variants import (
    Shippable,
    Variant,
    Variants,
    build_variants,
    cpu_backend,
    shipping_targets,
)
from ffncc.ir.model import Model
from ffncc.runtime.container import Header, Writer
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.model_probes import ModelProbes
from ffncc.runtime.native_model import NativeModel
from ffncc.runtime.targets import Target
from ffncc.support.errors import AccuracyError, UnsupportedError
from ffncc.support.machine import default_threads
from ffncc.support.version import __version__
from ffncc.tuning import recall_model


@runtime_checkable
class ShippableModel(Shippable, Protocol):
    """A whole model as native code for a CPU. Its `outline` has placeholders for weights."""

    @property
    def outline(self) -> Model: ...


@dataclass(frozen=True)
class ModelBundle:
    """All that is shipped of one model. Every variant must be within `allowed` on the probes."""

    compiled: CompiledModel
    variants: Variants
    errors: list[float | None]  # of each variant; None if it could not be run
    probes: ModelProbes
    allowed: float


def bundle_model(compiled: CompiledModel, probes: ModelProbes, also: Sequence[str]) -> ModelBundle:
    """Builds and checks the model for the targets that its options ask for, and for those in `also`."""
    own, report, options = compiled.kernel, compiled.report, compiled.options
    if not isinstance(own, ShippableModel):
        raise UnsupportedError(
            f"{report.name}: only the tvm backend's models can be saved; for ONNX use export_onnx"
        )
    # An error past the tolerance was excused as float32's own, which other targets have a share of too.
    allowed = max(report.tolerance, 4 * (report.error or 0))

    def without_weights(target: Target) -> Shippable:
        kernel = cpu_backend().without_weights(own.outline, dataclasses.replace(options, target=target.name))
        recall_model(kernel)
        return kernel

    def checked_error(variant: Variant) -> float | None:
        target = variant.build.target
        if not target.runs_here:
            return None
        error = probes.measure(
            NativeModel(variants.loaded(variant), options.threads or default_threads())
        ).error
        if not error <= allowed:  # What would fail at load fails now.
            raise AccuracyError(f"{report.name}: the {target.name} build is off by {error:.2e}")
        return error

    variants = build_variants(
        own, shipping_targets(own.build.target, [own.outline], options, also), without_weights
    )
    return ModelBundle(compiled, variants, list(map(checked_error, variants.each)), probes, allowed)


def add_model(writer: Writer, contents: ModelBundle) -> Header:
    """Adds a model's sections, and gives the header that `ffncc.runtime.load.open_model` takes."""
    interface, probes = dataclasses.asdict(contents.compiled.interface), contents.probes
    if text := interface["text"]:  # A tokenizer can be larger than a header may be.
        text["tokenizer"] = writer.add(text["tokenizer"].encode())
    arrays = {name: getattr(probes.batch, name).tolist() for name in ("ids", "types", "offsets")}
    return {
        "written_by": __version__,
        "interface": interface,
        "report": contents.compiled.report.to_dict(),
        "probes": arrays
        | {
            "exact": writer.add(probes.exact),
            "stride": probes.stride,
            "decodes": probes.decodes,
            "allowed": contents.allowed,
        },
        "builds": add_variants(writer, contents.variants, contents.errors),
    }
