"""What the planner decides for a whole model, and the fastest choices that fit an amount of error."""

import heapq
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_WORTHWHILE = 0.02  # of an operation's own time, which a coarser form must save


@dataclass(frozen=True)
class Alternative:
    """One lossy way to do an operation. `form` is what its owner needs to carry that out."""

    form: Any
    bits: int  # of its narrowest operand
    saving: float  # of time on the sample, in float32 multiply-adds
    variance: float  # the mean squared relative error that it adds where it happens


@dataclass(frozen=True, eq=False)
class Decision:
    """An operation that may round: matmuls that read one input, an attention, or a table.

    Those of one `kind` have the same job in different layers. `alternatives` go from finest to fastest.
    """

    kind: Hashable
    layer: int
    alternatives: tuple[Alternative, ...]


# A decision that is left out stays exact.
Choices = Mapping[Decision, Alternative]


def worthwhile(alternatives: Iterable[Alternative], exact_time: float) -> tuple[Alternative, ...]:
    """Orders the alternatives, and drops each one that is hardly faster than a finer one."""
    kept, saving = [], 0.0
    for each in sorted(alternatives, key=lambda each: each.variance):
        if each.saving >= saving + _WORTHWHILE * exact_time:
            kept.append(each)
            saving = each.saving
    return tuple(kept)


def saving_of(choices: Choices) -> float:
    return math.fsum(each.saving for each in choices.values())


def allocate(gains: Mapping[Decision, float], room: float, least_bits: int = 0) -> Choices:
    """Takes the steps that add the least variance for the time that they save, while they fit in `room`.

    An alternative adds its variance times its decision's gain. None with under `least_bits` is taken.
    """
    decisions, exact = list(gains), Alternative(None, 32, 0, 0)
    chosen = [exact] * len(decisions)

    def steps(index: int) -> Sequence[tuple[float, int, int, float]]:
        here, gain = chosen[index], gains[decisions[index]]
        return [
            (
                (added := gain * (each.variance - here.variance)) / (each.saving - here.saving),
                index,
                at,
                added,
            )
            for at, each in enumerate(decisions[index].alternatives)
            if each.saving > here.saving and each.bits >= least_bits
        ]

    heap = sorted(step for index in range(len(decisions)) for step in steps(index))
    while heap:
        _, index, at, added = step = heapq.heappop(heap)
        if step in steps(index) and added <= room:
            chosen[index], room = decisions[index].alternatives[at], room - added
            for further in steps(index):
                heapq.heappush(heap, further)
    return {decision: each for decision, each in zip(decisions, chosen, strict=True) if each is not exact}
