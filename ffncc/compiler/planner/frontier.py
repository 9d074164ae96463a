"""Orders the roundings of a graph's matmuls by the time that each saves for the error that it adds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ffncc.compiler.planner.cost import CostModel
from ffncc.compiler.planner.estimate import Estimate, Site, estimate
from ffncc.ir import Array, Node, Precision
from ffncc.passes.quantize import Rounding

_WORTHWHILE = 0.03  # of its time, which rounding a matmul must save


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plan to try, with estimated `errors` for the calibration tokens, and its `time` with none redone."""

    roundings: tuple[Rounding, ...] = ()
    gelu_budget: float = 0
    time: float = 1
    errors: Array = field(default_factory=lambda: np.zeros(1))


def frontier(
    costs: CostModel, values: dict[Node, Array], sites: list[Site], allowed: list[Precision], quantile: float
) -> list[Candidate]:
    """Returns candidates, fastest first. Each is the next one with one more rounding."""
    graph = costs.graph
    moves: list[tuple[float, int, float, Estimate]] = []
    for place, site in enumerate(sites):
        least = _WORTHWHILE * sum(m.flops_per_token for m in site) / graph.flops_per_token
        savings = {p: saved for p in allowed if (saved := costs.saving(site, p)) >= least}
        estimates = estimate(graph, values, site, list(savings)) if savings else []
        options = [(savings[each.rounding.precision], each) for each in estimates]
        moves += [(price, place, saved, each) for price, saved, each in _priced(options, least, quantile)]
    chosen: dict[int, tuple[float, Estimate]] = {}
    candidates = []
    for _, place, saved, each in sorted(moves, key=lambda move: move[:2]):
        chosen[place] = saved, each
        made = [chosen[place][1] for place in sorted(chosen)]
        errors = np.sqrt(sum(np.square(each.errors) for each in made))
        time = 1 - math.fsum(saved for saved, _ in chosen.values())
        candidates.append(Candidate(tuple(each.rounding for each in made), 0, time, errors))
    return candidates[::-1]


def _priced(
    options: Sequence[tuple[float, Estimate]], least: float, quantile: float
) -> Iterator[tuple[float, float, Estimate]]:
    """Yields a site's precisions, finest first, priced by the variance added at `quantile` for time saved."""
    sized = [(float(np.quantile(each.errors, quantile)) ** 2, saved, each) for saved, each in options]
    variance = saving = price = 0.0
    for own, saved, each in sorted(sized, key=lambda option: option[0]):
        if saved >= saving + least:
            price = max(price, (own - variance) / (saved - saving))
            variance, saving = own, saved
            yield price, saved, each
