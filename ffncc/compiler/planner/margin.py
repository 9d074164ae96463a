"""Measures the margin that a guard's estimate needs, on the sample and on distorted copies of it."""

from dataclasses import dataclass

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.ir import Array, Graph, Node
from ffncc.ir.reference import outputs_of
from ffncc.support.arrays import side_by_side

LEAST_MARGIN = 1.3
# Where the estimate already falls short on a few hundred tokens, its tail is long. So the shortfall is
# squared, and then multiplied by this.
_BEYOND_THE_SAMPLE = 1.1
_SMALLEST_ERROR = 0.25  # of the tolerance. A token with less says little about those that could pass it.
_DISTORTED = 64  # tokens of each kind


@dataclass(frozen=True, eq=False)
class Calibration:
    """A guard's `margin`, with each sample token's true error and its estimate times that margin."""

    errors: Array
    estimates: Array
    margin: float

    def redone(self, tolerance: float) -> Array:
        return np.asarray(~(self.estimates <= tolerance))


class Calibrator:
    """Compares a guard's estimates with the true errors, to find its margin."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.distorted = Reference(reference.graph, *_distorted_tokens(reference))

    def calibrate(self, lossy: Graph, squared_error: Node, tolerance: float) -> Calibration:
        both = Graph([*lossy.outputs, squared_error], lossy.name, list(lossy.inputs.values()))

        def measure(reference: Reference) -> tuple[Array, Array]:
            *outputs, squares = outputs_of(both, *reference.rows, dtype=np.float32)
            errors = reference.errors(side_by_side(outputs), reference.exact).max(axis=-1)
            return errors, np.sqrt(squares[:, 0])

        with np.errstate(all="ignore"):
            errors, estimates = measure(self.reference)
            all_errors, all_estimates = np.hstack([(errors, estimates), measure(self.distorted)])
            large = all_errors > _SMALLEST_ERROR * tolerance
            may_be_kept = all_estimates * LEAST_MARGIN <= 2 * tolerance
            shortfall = float((all_errors / all_estimates)[large & may_be_kept].max(initial=0))
            margin = max(LEAST_MARGIN, _BEYOND_THE_SAMPLE * min(shortfall, 1e6) ** 2)
            return Calibration(errors, estimates * margin, margin)


def _distorted_tokens(reference: Reference) -> list[Array]:
    """Sample tokens with a spiked channel, with flipped signs, and far larger or smaller."""
    rng = np.random.default_rng(0)
    rows = reference.inputs(rng.integers(reference.tokens, size=4 * _DISTORTED))
    for each in rows:
        spiked, flipped, large, small = np.split(each, 4)
        spikes = np.abs(spiked).max(axis=-1) * rng.choice([-30, -3, 3, 30], _DISTORTED)
        spiked[np.arange(_DISTORTED), rng.integers(each.shape[-1], size=_DISTORTED)] = spikes
        flipped *= rng.choice([-1, 1], flipped.shape)
        large *= 100
        small /= 100
    return rows
