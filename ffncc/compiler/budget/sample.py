"""Splits a whole model's sample by what each input is used for, and reads the texts that stand in for one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Generic, TypeVar

import numpy as np

from ffncc.support.arrays import Array

Piece = TypeVar("Piece")  # inputs that run in one call
Other = TypeVar("Other")
Text = str | tuple[str, str]

SHIPPED, GIVEN = "ffncc's model-written texts", "your inputs"

ENOUGH_HELD_OUT = 300  # to support the promise at the first check, if none is past the limit
_MOST_HELD_OUT = 650  # which support it even if two are
_FEWEST_TO_PLAN, _MOST_TO_PLAN = 64, 180
_CALIBRATION_SHARE, _FEWEST_TO_STEER = 0.45, 80  # of the inputs to plan on. With fewer, all do both jobs.


@dataclass(frozen=True)
class Split(Generic[Piece]):
    """A sample's three parts, which a short one may not all have.

    Roundings are fitted to `calibration`, and compared on `steering`, which is the same if it is empty.
    `held_out` only checks the result. `counts` are of each part's inputs, and `source` says whose they are.
    """

    calibration: Sequence[Piece]
    steering: Sequence[Piece]
    held_out: Sequence[Piece]
    counts: Sequence[int]
    source: str = GIVEN

    @property
    def pieces(self) -> list[Piece]:
        return [*self.calibration, *self.steering, *self.held_out]

    def map(self, change: Callable[[Piece], Other]) -> "Split[Other]":
        parts = (list(map(change, part)) for part in (self.calibration, self.steering, self.held_out))
        return Split(next(parts), next(parts), next(parts), self.counts, self.source)


def split_indices(count: int, most_held_out: int | None = None) -> list[Array]:
    """Draws the inputs for calibration, for steering, and to hold out."""
    spare = count - ENOUGH_HELD_OUT
    planning = min(spare if spare >= _FEWEST_TO_PLAN else math.ceil(count / 2), _MOST_TO_PLAN)
    calibration = round(_CALIBRATION_SHARE * planning) if planning >= _FEWEST_TO_STEER else planning
    order = np.random.default_rng(0).permutation(count)[: planning + (most_held_out or _MOST_HELD_OUT)]
    return np.split(order, [calibration, planning])


def shipped_texts(pairs: bool) -> list[Text]:
    """The texts that ffncc ships, or with `pairs` each after its query."""
    lines = files(__package__).joinpath("texts.tsv").read_text("utf-8").splitlines()
    rows = [line.replace("\\n", "\n").split("\t") for line in lines if not line.startswith("#")]
    return [(query, text) if pairs else text for query, text in rows]
