"""How a mixture of experts chooses and weighs its experts."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ffncc.ir.precision import Array
from ffncc.support.errors import InputError

# Keeps a sum of sigmoid scores away from zero; DeepSeek-V3's value.
NORMALIZE_EPS = 1e-20


@dataclass(frozen=True)
class Routing:
    """A router's rule: the `top_k` experts with the best `score(logits)` win, a tie to the lower index.

    With `groups` above 1 the experts form equal consecutive runs, a run's merit is the sum of its
    `group_top` best scores, and only the `top_groups` best runs compete. A winner's weight is its
    score, divided by the winners' total if `normalize`, times `scale`.
    """

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1

    def validate(self, experts: int) -> None:
        if self.score not in ("softmax", "sigmoid") or not math.isfinite(self.scale):
            raise InputError("routing: score must be softmax or sigmoid, and scale must be finite")
        if self.groups < 1 or experts % self.groups:
            raise InputError(f"routing: {experts} experts do not split into {self.groups} equal groups")
        size = experts // self.groups
        limits = {"top_groups": self.groups, "group_top": size, "top_k": self.top_groups * size}
        for key, most in limits.items():
            if not 1 <= getattr(self, key) <= most:
                raise InputError(f"routing: {key} is {getattr(self, key)}; set it between 1 and {most}")

    def scores(self, logits: Array) -> Array:
        if self.score == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-logits)))
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))

    def choose(self, logits: Array, bias: Array | None) -> Array:
        """The winners, best first, as (tokens, top_k). `bias` moves the choice but not the weights."""
        merit = self.scores(logits) if bias is None else self.scores(logits) + bias
        if self.groups > 1:
            runs = merit.reshape(len(merit), self.groups, merit.shape[-1] // self.groups)
            run_merit = np.sort(runs, axis=-1)[..., -self.group_top :].sum(axis=-1)
            losers = np.argsort(-run_merit, axis=-1, kind="stable")[:, self.top_groups :]
            np.put_along_axis(runs, losers[..., None], -np.inf, axis=1)
            merit = runs.reshape(merit.shape)
        return np.argsort(-merit, axis=-1, kind="stable")[:, : self.top_k]

    def weigh(self, logits: Array, chosen: Array) -> Array:
        weights = np.take_along_axis(self.scores(logits), chosen, axis=-1)
        if self.normalize:
            weights = weights / (weights.sum(axis=-1, keepdims=True) + NORMALIZE_EPS)
        return np.asarray(weights * self.scale)
