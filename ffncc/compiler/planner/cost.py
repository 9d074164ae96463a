"""Predicts a plan's time from a model, so that the plan is the same however busy the machine is.

A matmul waits for its weights or for its arithmetic, and somewhat for both where the two are alike.
"""

import math
import statistics
from collections.abc import Iterable, Mapping

from ffncc.backend import Abilities
from ffncc.ir import Graph, MatMul, Precision

# Without `tokens`, a plan serves both decoding, which waits for memory, and a prompt, which does not.
DEFAULT_TOKENS = (1, 128)
_OVERLAP = 3  # the exponent with which the two waits add up
_GUARD_SHARE = 0.3  # of `value_time`, for each of a matmul's products


class CostModel:
    """Predicts times as shares of the exact plan's, averaged over the token counts."""

    def __init__(self, graph: Graph, abilities: Abilities, tokens: int | None) -> None:
        self.graph, self.abilities = graph, abilities
        self.counts = (tokens,) if tokens else DEFAULT_TOKENS
        self.exact = {count: self._exact_time(count) for count in self.counts}

    def saving(self, matmuls: Iterable[MatMul], precision: Precision) -> float:
        """Returns the time saved by rounding `matmuls`, which read one input."""
        site, abilities = list(matmuls), self.abilities
        rows = site[0].route.width if site[0].route else 1
        products = sum(matmul.width for matmul in site)
        per_row = _GUARD_SHARE * abilities.guards * products * abilities.value_time
        if precision.is_integer:
            per_row += site[0].x.width * abilities.value_time + products * abilities.product_time
        savings = []
        for count in self.counts:
            saved = sum(self._time(m, Precision(), count) - self._time(m, precision, count) for m in site)
            net = saved - count * rows * per_row - abilities.fixed_time * precision.is_integer
            savings.append(net / self.exact[count])
        return min(savings) if abilities.must_always_win and min(savings) < 0 else statistics.mean(savings)

    def redoing(self, share: float) -> float:
        """Returns the time to redo that share of the tokens. Even one must wait for all the exact weights."""
        chances: Mapping[int, float] = {count: 1 - (1 - share) ** count for count in self.counts}
        return statistics.mean(
            chance * self._exact_time(count * share / chance) / self.exact[count] if chance else 0
            for count, chance in chances.items()
        )

    def _exact_time(self, tokens: float) -> float:
        return sum(self._time(matmul, Precision(), tokens) for matmul in self.graph.matmuls) or 1

    def _time(self, matmul: MatMul, precision: Precision, tokens: float) -> float:
        size, matrices = matmul.x.width * matmul.width, 1.0
        if route := matmul.route:
            matrices = route.experts * (1 - (1 - route.width / route.experts) ** tokens)
            tokens *= route.width
        held = 32 if self.abilities.widens else matmul.w.number.bits
        bits = precision.weights.number.bits if precision.weights else held
        arithmetic = tokens * self.abilities.precisions.get(precision, 1)
        memory = matrices * bits / 8 * self.abilities.byte_time
        return size * math.pow(arithmetic**_OVERLAP + memory**_OVERLAP, 1 / _OVERLAP)
