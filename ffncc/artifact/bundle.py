"""What leaves the workstation, as a file or as a C library: builds for some targets, and their probes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.artifact.probes import Probes
from ffncc.check import CANCELLATION_FACTOR, probes
from ffncc.compiled import Compiled
from ffncc.compiler import build
from ffncc.errors import AccuracyError, UnsupportedError
from ffncc.ir import Graph
from ffncc.ir.record import from_record
from ffncc.ir.reference import evaluate
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.runtime.targets import TARGETS, find_target


@dataclass(frozen=True)
class Bundle:
    """`kernels` are best first. `errors` has None for each one that could not be run."""

    kernels: list[CpuKernel]
    errors: list[float | None]
    probes: Probes


def bundle(compiled: Compiled, also: Sequence[str]) -> Bundle:
    first = compiled.kernel
    if not isinstance(first, CpuKernel):
        raise UnsupportedError(
            f"{compiled.report.name}: only a block just compiled for a CPU by the tvm backend can be saved; "
            "for ONNX use export_onnx, for CUDA `ffncc compile --emit`, and for a saved block copy its file"
        )
    planned = from_record(compiled.record, first.unpack(), compiled.report.name)
    stored = _probes(planned, compiled.report.tolerance)
    built = {first.build.target.name: (first, compiled.report.error)}
    for name in [also] if isinstance(also, str) else also:
        target = find_target(name.lower())
        if target.name not in built:
            kernel = build(planned, dataclasses.replace(compiled.options, target=target.name, remote=None))
            assert isinstance(kernel, CpuKernel)
            built[target.name] = kernel, _error(kernel, stored, compiled) if kernel.runs_here else None
    ordered = [built[name] for name in TARGETS if name in built]
    return Bundle([kernel for kernel, _ in ordered], [error for _, error in ordered], stored)


def _error(kernel: CpuKernel, stored: Probes, compiled: Compiled) -> float:
    error, passed = stored.measure(kernel)
    if not passed:
        raise AccuracyError(
            f"{compiled.report.name}: the {kernel.build.target.name} build is off by {error:.2e}"
        )
    return max(error, compiled.report.error or 0)  # The plan's own error is the same on every target.


def _probes(planned: Graph, tolerance: float) -> Probes:
    """Made-up tokens, never the user's sample: that may be private, and the file travels."""
    x, residual = probes(planned)
    exact, rounded = evaluate(planned, x, residual), evaluate(planned, x, residual, np.float32)
    sound = np.isfinite(rounded).all(axis=-1)  # With eps = 0, a token of zeros has no answer.
    size, rounding = (np.linalg.norm(rows[sound], axis=-1) for rows in (exact, rounded - exact))
    allowed = np.maximum(tolerance * size, CANCELLATION_FACTOR * rounding)
    return Probes(x[sound], None if residual is None else residual[sound], exact[sound], allowed)
