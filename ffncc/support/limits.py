"""Limits on a whole model's answers, and the promise that a check on held-out inputs supports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.support.arrays import Array

# What each quality stands for, by the limit that suits the model.
QUALITIES = {
    "high": {"min_cosine": 0.999, "max_logit_error": 0.2, "max_kl": 0.005},
    "fast": {"min_cosine": 0.99, "max_logit_error": 1.0, "max_kl": 0.05},
}
ANSWER_LIMITS = tuple(QUALITIES["high"])
PROMISED_SHARE = 0.99  # of the inputs that are like the sample
RISK = 0.05  # the chance that a plan which breaks the promise passes the first check; the kth has RISK / k
# Even the rare input that is past a limit may use only this share of it, by amplitude: three times the
# cosine's distance from 1, or 1.7 times a logit's error.
MOST_SHARE = 1.7

_SUMMARIES = {
    "min_cosine": "least cosine {:.6f}",
    "max_logit_error": "worst logit error {:.3g}",
    "max_kl": "mean KL {:.3g}",
    "tolerance": "worst relative error {:.2e}",
}


@dataclass(frozen=True)
class AnswerLimit:
    """A bound on how far a model's answers may move. `name` is one of `ANSWER_LIMITS`, or `tolerance`."""

    name: str
    value: float

    def __str__(self) -> str:
        return f"{self.name}={self.value:g}"

    @property
    def is_mean(self) -> bool:
        """Whether it bounds the mean over all tokens, and not each input."""
        return self.name == "max_kl"

    def amplitude(self, values: Array | float) -> Array:
        """Converts values of the limit's measure to sizes that grow in step with rounding noise."""
        values = np.asarray(values, np.float64)
        if self.name in ("min_cosine", "max_kl"):
            values = np.sqrt(2 * np.maximum(1 - values if self.name == "min_cosine" else values, 0))
        return np.where(np.isnan(values), np.inf, values)

    def shares(self, values: Array | float) -> Array:
        """How much of the limit each value uses, by amplitude. Past 1 it is broken."""
        return np.asarray(self.amplitude(values) / self.amplitude(self.value))

    def summary(self, values: Array) -> float:
        """The one figure that the limit bounds: the mean of the values, or the worst."""
        return float(values.mean() if self.is_mean else values[self.shares(values).argmax()])

    def past(self, values: Array) -> int:
        """How many values break the limit. For a limit on their mean, 1 if that does."""
        return int(np.sum(self.shares(self.summary(values) if self.is_mean else values) > 1))

    def describe(self, summary: float) -> str:
        return _SUMMARIES[self.name].format(summary)


@dataclass(frozen=True)
class Promise:
    """The evidence that a plan holds its limit.

    `measured` is the limit's figure on `held_out` inputs, which had no part in making the plan, and so many
    answers were `past` the limit. Those inputs were used for so many `checks` of plans, this one included.
    If there were none, the figures are from the inputs that it was `planned_on`.
    """

    limit: AnswerLimit
    measured: float
    past: int
    held_out: int
    planned_on: int
    checks: int
    sample: str  # where the inputs came from
    steered: float | None = None  # the limit's figure on the inputs that the plan was chosen by

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Promise":
        return cls(**{**fields, "limit": AnswerLimit(**fields["limit"])})

    @property
    def holds(self) -> bool:
        """Whether no input was past the limit, or so few of so many that the promise is still supported."""
        if not self.past or self.limit.is_mean:
            return not self.past
        return self._supports(PROMISED_SHARE) and bool(self.limit.shares(self.measured) <= MOST_SHARE)

    @property
    def confidence_percent(self) -> int:
        """The confidence that is left after the risks of all the checks that were made."""
        return math.floor(100 - 100 * RISK * sum(1 / check for check in range(1, self.checks + 1)))

    @property
    def supported_percent(self) -> int:
        """How many in 100 inputs like the sample are within the limit, with that confidence; at most 99."""
        return max((percent for percent in range(1, 100) if self._supports(percent / 100)), default=0)

    def _supports(self, share: float) -> bool:
        """Whether a plan that holds on only `share` of inputs would hardly do this well in so many checks."""
        n = self.held_out
        if self.past >= n:
            return False
        chance = sum(math.comb(n, k) * (1 - share) ** k * share ** (n - k) for k in range(self.past + 1))
        return self.checks * chance <= RISK

    def rows(self) -> list[tuple[str, str]]:
        """Lines for a report, each as a heading and what follows it."""
        where = f"{self.held_out} held-out inputs" if self.held_out else "the inputs that it was planned on"
        past = f", with {self.past} past the limit" * bool(self.past)
        failed = "a faster plan" if self.checks == 2 else f"{self.checks - 1} faster plans"
        tries = f"; {failed} failed there" * (self.checks > 1)
        rare = ""
        if self.held_out and self.steered is not None and self.limit.shares(self.steered) > 1:
            rare = f"; planning met a rare input past the limit ({self.limit.describe(self.steered)})"
        return [
            ("limit", f"{self.limit}: {self.limit.describe(self.measured)} on {where}{past}{tries}"),
            ("sample", f"{self.sample}: {self.planned_on} to plan on, and {self.held_out} held out{rare}"),
            ("promise", self._claim()),
        ]

    def _claim(self) -> str:
        if not self.held_out:
            return "none for other inputs, since the sample could not be split; give texts or arrays"
        if self.limit.is_mean:
            return "the limit holds for the mean over all held-out tokens"
        claim = f"{self.supported_percent} in 100 inputs like the sample are within the limit"
        if self._supports(PROMISED_SHARE):
            return f"{claim}, with {self.confidence_percent}% confidence"
        needed = math.ceil(math.log(RISK / self.checks, PROMISED_SHARE) / 10) * 10
        return f"so few support only that {claim}; 99 in 100 takes {needed} held-out inputs"
