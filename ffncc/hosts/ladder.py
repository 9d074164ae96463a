"""One part's plans, from the fastest to the one that rounds nothing: what each costs, and building it."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ffncc.backend import Kernel
from ffncc.compiler.build import build, build_checked
from ffncc.compiler.built import Built
from ffncc.compiler.planner.margin import LEAST_MARGIN
from ffncc.compiler.planner.search import MOST_REDONE, Candidate, Plan, Search
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph
from ffncc.ir.record import from_record, to_record
from ffncc.support.errors import InputError
from ffncc.support.options import DEFAULT_TOLERANCE, Options

# A guard lets a token be this many times as wrong as the plan's worse ones, those at `_WORSE`. Ordinary
# tokens are then never redone, and one that is odd in every layer still leaves the model near its tolerance.
_HEADROOM, _WORSE = 5, 0.9
# A guard that would redo more than this share of the tokens is tried again, so many times as loose.
_SELDOM, _RELAXED = 0.03, 3
# A model gives a few tokens massive values, and takes them away in a later layer. Their errors stay, so a
# guard judges an output as at most this many times as large as the usual ones.
_MASSIVE = 4
_ENCODER_TOKENS = 64  # to plan for, in a model that never decodes


@dataclass(frozen=True)
class Rung:
    """`time` is for the whole sample. `variance` is a token's mean squared error, and `bound` its guard's."""

    time: float
    variance: float
    bound: float


class Ladder:
    """No guard is tighter than `least_bound`, or looser than the whole model's tolerance."""

    def __init__(self, part: Subgraph, least_bound: float) -> None:
        self.part, self.rows = part, part.rows()
        self._least_bound = max(least_bound, DEFAULT_TOLERANCE)
        self._built: dict[int, Built] = {}
        _require_finite(part.graph)
        tokens = part.options.tokens or (None if part.decodes else _ENCODER_TOKENS)
        with part.scope():
            self.search = Search(
                part.graph, dataclasses.replace(part.options, sample=self.rows, tokens=tokens)
            )
        if self.rows and self.search.frontier:
            typical = self.search.typical
            usual = np.quantile(typical.sizes(typical.exact), _WORSE, axis=0)
            self.search.ceilings = (_MASSIVE * usual).tolist() if usual.all() else ()
        self.exact_time = part.graph.flops_per_token * part.tokens
        self.exact = len(self.search.frontier)
        self.rungs = {
            place: rung for place, each in enumerate(self.search.frontier) if (rung := self._rung(each))
        }
        self.rungs[self.exact] = Rung(self.exact_time, 0, 0)

    def _rung(self, candidate: Candidate) -> Rung | None:
        errors, bound, search = candidate.errors, self.part.options.tolerance, self.search
        if search.abilities.guards:
            bound = min(bound, max(self._least_bound, _HEADROOM * float(np.quantile(errors, _WORSE))))
        kept = errors * LEAST_MARGIN <= bound
        if (redone := 1 - float(kept.mean())) > MOST_REDONE * search.abilities.guards:
            return None
        time = candidate.time + search.costs.redoing(redone)
        return Rung(time * self.exact_time, float(np.square(errors[kept]).mean()), bound)

    def build(self, place: int) -> tuple[int, Built]:
        """The first rung from `place` on that passes its checks. Those that fail leave the ladder."""
        if place not in self._built:
            found, block = self._rounded(place) if place < self.exact else (place, self._exact())
            self.rungs = {at: rung for at, rung in self.rungs.items() if not place <= at < found}
            if found not in self.rungs or found == self.exact != place:
                return self.build(min(at for at in self.rungs if at >= found))
            self._built[place := found] = block
        return place, self._built[place]

    def keep(self, *places: int) -> None:
        """Let go of the other rungs' kernels."""
        self._built = {place: block for place, block in self._built.items() if place in places}

    def _rounded(self, place: int) -> tuple[int, Built]:
        tight = self.rungs[place].bound
        for bound in dict.fromkeys((tight, min(_RELAXED * tight, self.part.options.tolerance))):
            first = next(rest := self.search.plans(bound, fastest=place))
            if first.trials[0].chosen and first.trials[0].redone <= _SELDOM:
                break
        options = dataclasses.replace(self.part.options, tolerance=bound, sample=self.rows, tune=0)
        block = _built(self.part, options, itertools.chain([first], rest))
        step, trial = next(each for each in enumerate(block.report.trials) if each[1].chosen)
        if (found := place + step) in self.rungs and found < self.exact:
            self.rungs[found] = dataclasses.replace(self.rungs[found], time=trial.time * self.exact_time)
        return found, block

    def _exact(self) -> Built:
        options = self.part.options
        if options.gelu == "auto":
            options = dataclasses.replace(options, tolerance=min(options.tolerance, DEFAULT_TOLERANCE))
        return compile_alone(self.part, options)


def compile_alone(part: Subgraph, options: Options) -> Built:
    """With no sample, so that the tolerance is the part's own."""
    _require_finite(part.graph)
    return _built(part, dataclasses.replace(options, sample=None, tune=0))


def _built(part: Subgraph, options: Options, plans: Iterable[Plan] | None = None) -> Built:
    with part.scope():
        planned, kernel, report = build_checked(part.graph, options, partial(_on_copies, options), plans)
    return Built(kernel, planned.graph, report, options)


def _on_copies(options: Options, lowered: Graph) -> Kernel:
    """A kernel may keep the arrays that it is given, and these may be the host's memory."""
    weights = [dataclasses.replace(each, values=np.array(each.values)) for each in lowered.all_weights]
    return build(from_record(to_record(lowered), weights, lowered.name), options)


def _require_finite(graph: Graph) -> None:
    for weight in graph.weights:
        if not weight.is_finite():
            raise InputError(f"{weight.name}: holds NaN or infinity; expected finite numbers")
