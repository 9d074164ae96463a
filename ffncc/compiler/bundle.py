"""Gathers what a saved file or a C library holds: a block's code for each target, its weights and probes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.backend import Tunable
from ffncc.compiler.check import Reference
from ffncc.compiler.variants import (
    Shippable,
    Variant,
    Variants,
    build_variants,
    cpu_backend,
    shipping_targets,
)
from ffncc.ir import Graph
from ffncc.ir.record import Record, from_record
from ffncc.ir.reference import evaluate
from ffncc.runtime.block import NativeBlock
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.probes import Probes
from ffncc.runtime.targets import Target
from ffncc.support.errors import AccuracyError, UnsupportedError
from ffncc.support.machine import default_threads
from ffncc.tuning import recall

# The allowance for cancelling maths is slow to find, so a token gets it only if one run in float32
# comes within this factor of the tolerance.
_NEAR_FACTOR = 16
_ROUNDING_FACTOR = (
    2  # between a plan's error or risk in NumPy and in a kernel, whose roundings fall differently
)
_FEW_PARAMETERS = 100_000  # With so few, one run in float32 can be accurate by chance.


@dataclass(frozen=True)
class Bundle:
    """Everything that a saved file or a library holds for one block."""

    compiled: Compiled
    record: Record
    names: list[str]  # of the record's weights
    variants: Variants
    errors: list[float | None]  # of each variant; None if it could not be run
    probes: Probes


def bundle(compiled: Compiled, record: Record, also: Sequence[str]) -> Bundle:
    """Builds and checks the block for the targets that its options ask for, and for those in `also`."""
    own, report, options = compiled.kernel, compiled.report, compiled.options
    if not isinstance(own, Shippable):
        raise UnsupportedError(
            f"{report.name}: only a block just compiled by the tvm backend can be saved, and only "
            "one for a CPU as a C library; for ONNX use export_onnx, and for a saved block copy its file"
        )
    weights, backend = own.unpack(), cpu_backend()
    planned = from_record(record, weights, report.name)
    targets = shipping_targets(own.build.target, [planned], options, also)
    probes = probes_for(planned, report.tolerance)

    def without_weights(target: Target) -> Shippable:
        kernel = backend.without_weights(
            planned, dataclasses.replace(options, target=target.name, remote=None)
        )
        if isinstance(kernel, Tunable):
            recall(kernel)
        return kernel

    def checked_error(variant: Variant) -> float | None:
        target = variant.build.target
        if not target.runs_here:
            return report.error if target == own.build.target else None  # A remote device may have run it.
        kernel = NativeBlock(variants.loaded(variant), options.threads or default_threads())
        error, passed = probes.measure(kernel, compiled.ports)
        if not passed:  # What would fail at load fails now.
            raise AccuracyError(f"{report.name}: the {target.name} build is off by {error:.2e}")
        if target == own.build.target and report.error is not None:
            return report.error
        return max(error, report.error or 0)  # The plan's own error is the same on every target.

    variants = build_variants(own, targets, without_weights)
    errors = list(map(checked_error, variants.each))
    return Bundle(compiled, record, [weight.name for weight in weights], variants, errors, probes)


def probes_for(planned: Graph, tolerance: float) -> Probes:
    """The probes to ship. They are made-up tokens, since the user's sample may be private."""
    guarded = planned
    if guard := planned.guard:
        planned, tolerance = guard.exact, max(tolerance, guard.tolerance)
    reference = Reference(planned)
    exact, rounded = reference.exact, evaluate(planned, *reference.rows, dtype=np.float32)
    with np.errstate(all="ignore"):
        allowed, rounding = tolerance * reference.sizes(exact), reference.sizes(rounded - exact)
        if guard:  # Probes test the code. The plan may itself lose more on them than on real tokens.
            unguarded = Graph([*guarded.outputs, guard.risk], inputs=list(guarded.inputs.values()))
            found = evaluate(unguarded, *reference.rows, dtype=np.float32)
            lost = np.where(found[:, -1:] <= _ROUNDING_FACTOR, reference.sizes(found[:, :-1] - exact), 0)
            allowed = np.fmax(allowed, _ROUNDING_FACTOR * lost)
    for token in np.flatnonzero(
        (rounding * _NEAR_FACTOR >= allowed).any(axis=-1) | (planned.parameters < _FEW_PARAMETERS)
    ):
        allowed[token] = np.maximum(allowed[token], reference.allowance(int(token)))
    # With eps = 0, a token of zeros has no answer.
    sound = np.flatnonzero(np.isfinite(rounding).all(axis=-1))
    return Probes(tuple(reference.inputs(sound)), exact[sound], allowed[sound])
