"""Measures how much each decision's rounding moves a model's answers, in a few runs however many there are.

A gain has two factors. That of the decision's kind comes from a run in which only that kind rounds. That of
its depth is found by bisection, since in real models a few layers matter far more than the rest.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ffncc.compiler.budget.decisions import Choices, Decision, saving_of
from ffncc.support.progress import progress_bar

_MOST_KINDS = 7  # that get a run each
_LEAST_GAIN = 1e-4  # as a share of the mean, so that no rounding seems free


def measure_gains(
    choices: Choices, variance_with: Callable[[Choices], float], splits: int
) -> dict[Decision, float]:
    """The answers' variance for each unit of a decision's own, from runs with only some of `choices`.

    The layers are halved so many times, at two runs each.
    """
    kinds: dict[object, list[Decision]] = defaultdict(list)
    for decision in choices:
        kinds[decision.kind].append(decision)

    def only(decisions: Sequence[Decision]) -> Choices:
        return {decision: choices[decision] for decision in decisions}

    largest = sorted(kinds.values(), key=lambda members: -saving_of(only(members)))[:_MOST_KINDS]
    with progress_bar("Weighing the layers", len(largest) + 2 * splits) as show:
        runs, gains = 0, dict.fromkeys(choices, 1.0)

        def predicted(decisions: Sequence[Decision]) -> float:
            return sum(gains[each] * choices[each].variance for each in decisions) or np.finfo(float).tiny

        def factor(decisions: Sequence[Decision]) -> float:
            nonlocal runs
            show(runs := runs + 1, "")
            return variance_with(only(decisions)) / predicted(decisions)

        factors = [factor(members) for members in largest]
        usual = float(np.median(factors)) or max(factors) or 1
        gains = dict.fromkeys(choices, usual)
        for members, own in zip(largest, factors, strict=True):
            gains |= dict.fromkeys(members, max(own, _LEAST_GAIN * usual))
        # A decision that is alone in its kind was measured by itself, so it needs no factor for depth.
        spans = [([each for each in choices if [each] not in largest], 1.0)]

        def stake(span: tuple[list[Decision], float]) -> float:
            members, own = span
            return own * predicted(members) * saving_of(only(members)) * (len(_layers(members)) > 1)

        for _ in range(splits):
            if not stake(span := max(spans, key=stake)):
                break
            spans.remove(span)
            middle = (layers := _layers(span[0]))[len(layers) // 2]
            halves = ([each for each in span[0] if (each.layer < middle) == side] for side in (True, False))
            spans += [(half, max(factor(half), _LEAST_GAIN)) for half in halves]
    return gains | {each: gains[each] * own for members, own in spans for each in members}


def _layers(decisions: Sequence[Decision]) -> list[int]:
    return sorted({decision.layer for decision in decisions})
