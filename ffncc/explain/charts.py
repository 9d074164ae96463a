"""The page's charts: GELU errors, plans, the guard's estimates, and how few hidden units matter."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from ffncc.compiler.planner.margin import Calibration
from ffncc.explain import svg
from ffncc.ir import Array
from ffncc.ir.activations import FUNCTIONS, GeluForm
from ffncc.ir.reference import ArrayOps
from ffncc.runtime.report import Trial

_GELU_REACH = 6  # Every form is x or 0 beyond it, or nearly.
_CURVE_POINTS, _SAMPLES_PER_POINT = 300, 8
_SMALLEST_ERROR = 1e-9
_NUMBER_SIZE = 16  # pixels; a point nearer than this to a numbered one has only its tooltip


def gelu_errors(function: str, forms: Sequence[GeluForm], chosen: str | None) -> Markup:
    grid = np.linspace(-_GELU_REACH, _GELU_REACH, _CURVE_POINTS * _SAMPLES_PER_POINT, dtype=np.float32)
    exact = FUNCTIONS[function](grid.astype(np.float64), 0)
    x = svg.Axis(-_GELU_REACH, _GELU_REACH, svg.LEFT, svg.RIGHT, logarithmic=False)
    y = svg.Axis(_SMALLEST_ERROR, 0.1, svg.BOTTOM, svg.TOP, tick_format=".0e")
    parts = list(svg.frame(x, y, "x", f"distance from {function}(x) in float64"))
    for row, (form, colour) in enumerate(zip(forms, svg.COLOURS, strict=False)):
        errors = np.abs(form.formula(ArrayOps(np.float32), grid) - exact)
        # The worst of each few samples, or rounding noise would paint the plot solid.
        peaks = errors.reshape(_CURVE_POINTS, -1).max(axis=1).clip(y.low, y.high)
        corners = zip(map(x, grid[::_SAMPLES_PER_POINT].tolist()), map(y, peaks.tolist()), strict=True)
        parts.append(svg.line(list(corners), colour, 2.5 if form.name == chosen else 1))
        parts += svg.legend(row, form.name + " (chosen)" * (form.name == chosen), colour)
    return svg.image("The error of each GELU form", parts)


def speed_against_error(trials: Sequence[Trial], tolerance: float) -> Markup:
    errors = [float(np.clip(trial.error, _SMALLEST_ERROR, 1)) for trial in trials]
    span = [*errors, tolerance]
    x = svg.Axis(min(span) / 2, max(span) * 2, svg.LEFT, svg.RIGHT, tick_format=".0e")
    y = svg.Axis(0, 1.15 / min(trial.time for trial in trials), svg.BOTTOM, svg.TOP, logarithmic=False)
    plain, chosen, limit = svg.COLOURS[:3]
    parts = list(svg.frame(x, y, "the worst token's relative error", "speed, as a multiple of float32's"))
    parts.append(svg.line([(x(tolerance), svg.TOP), (x(tolerance), svg.BOTTOM)], limit, 2))
    parts.append(svg.text(x(tolerance) - 6, svg.BOTTOM - 8, f"tolerance {tolerance:g}", "end"))
    numbered: list[tuple[float, float]] = []
    for number, (trial, error) in enumerate(zip(trials, errors, strict=True), 1):
        at = x(error), y(1 / trial.time)
        colour, radius = (chosen, 7) if trial.chosen else (plain, 4)
        parts.append(svg.dot(*at, colour, not trial.measured, trial.label, radius))
        if all(math.dist(at, other) > _NUMBER_SIZE for other in numbered):
            numbered.append(at)
            parts.append(svg.text(at[0] - radius - 3, at[1] - 5, str(number), "end"))
    for row, entry in enumerate([("chosen", chosen), ("error measured", plain)]):
        parts += svg.legend(row, *entry)
    parts += svg.legend(2, "error estimated", plain, hollow=True)
    return svg.image("Each plan's speed and error", parts)


def error_against_estimate(guard: Calibration, tolerance: float) -> Markup:
    estimates, errors = (
        np.nan_to_num(each, nan=1).clip(tolerance / 1000, 1) for each in (guard.estimates, guard.errors)
    )
    low, high = min(estimates.min(), errors.min()) / 1.5, max(estimates.max(), errors.max(), tolerance) * 1.5
    x = svg.Axis(low, high, svg.LEFT, svg.RIGHT, tick_format=".0e")
    y = svg.Axis(low, high, svg.BOTTOM, svg.TOP, tick_format=".0e")
    kept, redone, limit = svg.COLOURS[:3]
    parts = list(svg.frame(x, y, "the guard's estimate", "the token's error"))
    parts.append(svg.line([(x(low), y(low)), (x(high), y(high))], kept, 1))
    parts.append(svg.line([(x(tolerance), svg.TOP), (x(tolerance), svg.BOTTOM)], limit, 2))
    for token, (estimate, error) in enumerate(zip(estimates.tolist(), errors.tolist(), strict=True)):
        colour = redone if estimate > tolerance else kept
        parts.append(svg.dot(x(estimate), y(error), colour, False, f"token {token}: {error:.1e}", 2))
    for row, entry in enumerate([("kept", kept), ("redone", redone), (f"tolerance {tolerance:g}", limit)]):
        parts += svg.legend(row, *entry)
    return svg.image("Each token's error against its estimate", parts)


def concentration(shares: Array) -> Markup:
    """Charts `shares[k]`: the mean part of a token's recall that its k + 1 strongest units carry."""
    x = svg.Axis(1, max(len(shares), 2), svg.LEFT, svg.RIGHT)
    y = svg.Axis(0, 1, svg.BOTTOM, svg.TOP, logarithmic=False, tick_format=".0%")
    counts = np.unique(np.geomspace(1, len(shares), _CURVE_POINTS).round().astype(int)).tolist()
    curve = svg.line([(x(count), y(float(shares[count - 1]))) for count in counts], svg.COLOURS[0], 2)
    frame = svg.frame(x, y, "a token's strongest units", "their share of what it recalls")
    return svg.image("How few units carry a token", [*frame, curve])
