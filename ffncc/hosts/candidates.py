"""One subgraph's candidate plans, from the fastest to the exact one, with their costs and their kernels."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ffncc.backend import Kernel
from ffncc.compiler.build import build, build_checked
from ffncc.compiler.built import Built
from ffncc.compiler.planner.frontier import Candidate
from ffncc.compiler.planner.margin import LEAST_MARGIN
from ffncc.compiler.planner.search import MOST_REDONE, Plan, Search
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph
from ffncc.ir.record import from_record, to_record
from ffncc.support.errors import InputError
from ffncc.support.options import DEFAULT_TOLERANCE, Options

# A guard lets a token be this many times as wrong as the plan's worse ones, those at `_WORSE`. Ordinary
# tokens are then never redone, and an outlier in every layer still leaves the model near its tolerance.
_HEADROOM, _WORSE = 5, 0.9
# A guard that would redo more than this share of the tokens is tried again, this many times looser.
_SELDOM, _RELAXED = 0.03, 3
# A model gives a few tokens massive values, and takes them away in a later layer. Their errors stay, so a
# guard judges an output as at most this many times as large as the usual ones.
_MASSIVE = 4
_ENCODER_TOKENS = 64  # to plan for, in a model that never decodes


@dataclass(frozen=True)
class CandidateCost:
    """A plan's `time` on the sample, its mean squared error, and its guard's tolerance `bound`."""

    time: float
    variance: float
    bound: float


class Candidates:
    """A subgraph's plans, by number. Guards lie between `least_bound` and the model's tolerance."""

    def __init__(self, subgraph: Subgraph, least_bound: float) -> None:
        self.subgraph, self.rows = subgraph, subgraph.rows()
        self._least_bound = max(least_bound, DEFAULT_TOLERANCE)
        self._built: dict[int, Built] = {}
        _require_finite(subgraph.graph)
        tokens = subgraph.options.tokens or (None if subgraph.decodes else _ENCODER_TOKENS)
        with subgraph.scope():
            self.search = Search(
                subgraph.graph, dataclasses.replace(subgraph.options, sample=self.rows, tokens=tokens)
            )
        if self.rows and self.search.frontier:
            typical = self.search.typical
            usual = np.quantile(typical.sizes(typical.exact), _WORSE, axis=0)
            self.search.ceilings = (_MASSIVE * usual).tolist() if usual.all() else ()
        self.exact_time = subgraph.graph.flops_per_token * subgraph.tokens
        self.exact = len(self.search.frontier)
        self.costs = {
            choice: cost for choice, each in enumerate(self.search.frontier) if (cost := self._cost(each))
        }
        self.costs[self.exact] = CandidateCost(self.exact_time, 0, 0)

    def _cost(self, candidate: Candidate) -> CandidateCost | None:
        errors, bound, search = candidate.errors, self.subgraph.options.tolerance, self.search
        if search.abilities.guards:
            bound = min(bound, max(self._least_bound, _HEADROOM * float(np.quantile(errors, _WORSE))))
        kept = errors * LEAST_MARGIN <= bound
        if (redone := 1 - float(kept.mean())) > MOST_REDONE * search.abilities.guards:
            return None
        time = candidate.time + search.costs.redoing(redone)
        return CandidateCost(time * self.exact_time, float(np.square(errors[kept]).mean()), bound)

    def build(self, choice: int) -> tuple[int, Built]:
        """Builds the first plan from `choice` on that passes its checks, and drops those that fail."""
        if choice not in self._built:
            found, block = self._rounded(choice) if choice < self.exact else (choice, self._exact())
            self.costs = {at: cost for at, cost in self.costs.items() if not choice <= at < found}
            if found not in self.costs or found == self.exact != choice:
                return self.build(min(at for at in self.costs if at >= found))
            self._built[choice := found] = block
        return choice, self._built[choice]

    def keep(self, *choices: int) -> None:
        """Frees the kernels of all other plans."""
        self._built = {choice: block for choice, block in self._built.items() if choice in choices}

    def _rounded(self, choice: int) -> tuple[int, Built]:
        tight = self.costs[choice].bound
        for bound in dict.fromkeys((tight, min(_RELAXED * tight, self.subgraph.options.tolerance))):
            first = next(rest := self.search.plans(bound, fastest=choice))
            if first.trials[0].chosen and first.trials[0].redone <= _SELDOM:
                break
        options = dataclasses.replace(self.subgraph.options, tolerance=bound, sample=self.rows, tune=0)
        block = _built(self.subgraph, options, itertools.chain([first], rest))
        step, trial = next(each for each in enumerate(block.report.trials) if each[1].chosen)
        if (found := choice + step) in self.costs and found < self.exact:
            self.costs[found] = dataclasses.replace(self.costs[found], time=trial.time * self.exact_time)
        return found, block

    def _exact(self) -> Built:
        options = self.subgraph.options
        if options.gelu == "auto":
            options = dataclasses.replace(options, tolerance=min(options.tolerance, DEFAULT_TOLERANCE))
        return compile_alone(self.subgraph, options)


def compile_alone(subgraph: Subgraph, options: Options) -> Built:
    """Compiles a subgraph with no sample, so that the tolerance is its own."""
    _require_finite(subgraph.graph)
    return _built(subgraph, dataclasses.replace(options, sample=None, tune=0))


def _built(subgraph: Subgraph, options: Options, plans: Iterable[Plan] | None = None) -> Built:
    with subgraph.scope():
        planned, kernel, report = build_checked(subgraph.graph, options, partial(_on_copies, options), plans)
    return Built(kernel, planned.graph, report, options)


def _on_copies(options: Options, lowered: Graph) -> Kernel:
    """Builds on copies of the weights: a kernel may keep them, and they may be the host's memory."""
    weights = [dataclasses.replace(each, values=np.array(each.values)) for each in lowered.all_weights]
    return build(from_record(to_record(lowered), weights, lowered.name), options)


def _require_finite(graph: Graph) -> None:
    for weight in graph.weights:
        if not weight.is_finite():
            raise InputError(f"{weight.name}: holds NaN or infinity; expected finite numbers")
