"""Measures candidate plans from fastest to safest, and offers the fastest that holds the tolerance.

With a guard, a plan holds it by redoing its risky tokens, and its time counts them. Without one, the
sample's worst token must hold it with a margin.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ffncc.backend import Abilities, find_backend
from ffncc.compiler.check import Reference
from ffncc.compiler.planner.cost import CostModel
from ffncc.compiler.planner.estimate import find_sites
from ffncc.compiler.planner.frontier import Candidate, frontier
from ffncc.compiler.planner.margin import LEAST_MARGIN, Calibration, Calibrator
from ffncc.compiler.planner.sample import MAX_TOKENS, MIN_TOKENS, calibration_tokens, made_up, reference_for
from ffncc.ir import Activation, Format, Graph, Precision
from ffncc.ir.activations import FORMS
from ffncc.ir.precision import BYTES
from ffncc.ir.reference import evaluate, trace
from ffncc.passes import FINISH, SIMPLIFY, SPELL_OUT_BYTES, approximate, pipeline
from ffncc.passes.driver import Pass, PassResult, run_passes
from ffncc.passes.gelu import cheapest_form, forms_of
from ffncc.passes.guard import add_guard, squared_error
from ffncc.passes.quantize import precisions
from ffncc.runtime.report import Trial
from ffncc.support.errors import InputError
from ffncc.support.options import DEFAULT_TOLERANCE, Options

# Real layers lose up to 0.76% in bfloat16, so from here up it needs no sample.
BFLOAT16_TOLERANCE = 1e-2
# A plan that redoes more of the sample than this has a time that depends too much on its input.
MOST_REDONE = 0.05
# Without a guard: other texts hold worse tokens than the sample does, and more so the shorter it is. A
# plan's worst sample token, times this, must be within the tolerance.
_MARGINS = {MIN_TOKENS: 2.0, MAX_TOKENS: 1.6}
_ESTIMATE_SLACK = 1.25  # An estimate may be this much too high, so such plans are still tried.
_MOSTLY_UNSPENT = 0.1
_GELU_SAVING = 0.02
_MOST_MEASURED = 3  # After so many plans have failed, every other one is left out.


@dataclass(frozen=True)
class Plan:
    """A graph that is ready for a backend, how it came about, and the inputs to check it on."""

    steps: list[PassResult]
    reference: Reference
    trials: list[Trial]
    notes: list[str]
    calibration: Calibration | None = None  # of its guard

    @property
    def graph(self) -> Graph:
        return self.steps[-1].graph

    @property
    def gelu(self) -> str | None:
        forms = (node.form for node in self.graph.expanded().nodes if isinstance(node, Activation))
        return next(filter(None, forms), None)


@dataclass(frozen=True)
class _Measured:
    trial: Trial
    steps: list[PassResult]
    calibration: Calibration | None = None


def plans(graph: Graph, options: Options) -> Iterator[Plan]:
    """Yields plans, fastest first. The last loses nothing, unless a GELU form is forced."""
    return Search(graph, options).plans(options.tolerance)


def simplify(graph: Graph, abilities: Abilities) -> list[PassResult]:
    """Runs the passes that settle which matmuls there are."""
    foreign = () if BYTES in abilities.precisions else (SPELL_OUT_BYTES,)
    return run_passes(graph.expanded(), (*foreign, *SIMPLIFY))


class Search:
    """The search for one graph's plans. It can be reused for any tolerance up to that of `options`."""

    def __init__(self, graph: Graph, options: Options) -> None:
        if name := options.limit_name:
            raise InputError(
                f"{name} is for a whole model, as load_model or --whole gives; give a block a tolerance"
            )
        self.options = options
        self.abilities = find_backend(options.backend).abilities(options)
        self.sampled = options.sample is not None
        self.notes: list[str] = []
        if graph.guard and not self.abilities.guards:
            self.notes.append("this backend has no guard, so it got the exact weights that the guard held")
            graph = graph.guard.exact
        self.reference = reference_for(graph, options.sample)
        self.simplified = simplify(graph, self.abilities)
        self.graph = self.simplified[-1].graph
        functions = (n.function for n in self.graph.nodes if isinstance(n, Activation) and not n.form)
        self.function = next(filter(forms_of, functions), None)
        if options.gelu != "auto" and self.function is None:
            self.notes.append(f"gelu={options.gelu} has no effect: the block has no GELU left to choose")
        self.safest = run_passes(self.graph, pipeline(options.gelu))
        self.costs = CostModel(self.graph, self.abilities, options.tokens)
        # The tokens that plans are judged on.
        self.typical = self.reference if self.sampled else made_up(self.graph)
        self.frontier = self._frontier()
        self._calibrator: Calibrator | None = None

    def plans(self, tolerance: float) -> Iterator[Plan]:
        """Yields plans, fastest first."""
        line = [each for base in (*self.frontier, Candidate()) for each in self._variants(base, tolerance)]
        trials = [self._estimated(candidate, tolerance) for candidate in line]
        waiting = [place for place in range(len(line) - 1) if not trials[place].verdict]
        waiting.sort(key=lambda place: trials[place].time)
        passed: dict[int, _Measured] = {}
        failures = 0
        while waiting or passed:
            best = min(passed, key=lambda place: trials[place].time, default=None)
            if best is not None and (not waiting or trials[best].time <= trials[waiting[0]].time):
                yield self._plan(passed.pop(best), trials, best)
                trials[best] = dataclasses.replace(trials[best], verdict="its kernel failed the check")
                continue
            place = waiting.pop(0)
            measured = self._measure(line[place], trials[place], tolerance)
            trials[place] = measured.trial
            if not measured.trial.verdict:
                passed[place] = measured
            elif (failures := failures + 1) >= _MOST_MEASURED and len(waiting) > 2:
                skipped = waiting.pop(0)
                trials[skipped] = dataclasses.replace(trials[skipped], verdict="too like a plan that failed")
        yield self._plan(_Measured(trials[-1], self.safest), trials, len(line) - 1)

    def _budget(self, tolerance: float) -> float:
        """Returns the error that the worst token may have where there is no guard."""
        margin = float(np.interp(self.reference.tokens, list(_MARGINS), list(_MARGINS.values())))
        return tolerance / margin if self.sampled else tolerance

    def _estimated(self, candidate: Candidate, tolerance: float) -> Trial:
        rounded = {name: str(r.precision) for r in candidate.roundings for name in r.matrices}
        form = self._form(candidate.gelu_budget)
        error = max(float(candidate.errors.max()), FORMS[form].error if form else 0)
        trial = Trial(form, precisions(self.graph) | rounded, candidate.time, error, measured=False)
        if not self.abilities.guards:
            return self._judged(trial, error / _ESTIMATE_SLACK, 0, tolerance)
        redone = float(np.mean(candidate.errors * LEAST_MARGIN / _ESTIMATE_SLACK > tolerance))
        return self._judged(trial, 0, redone, tolerance)

    def _judged(self, trial: Trial, worst: float, redone: float, tolerance: float) -> Trial:
        time, verdict = trial.time + self.costs.redoing(redone), ""
        if worst > self._budget(tolerance):
            verdict = f"its worst token is past {self._budget(tolerance):.2g}, the tolerance less a margin"
        elif redone > MOST_REDONE or (redone and time >= 1):
            verdict = f"its guard would redo {redone:.0%} of the tokens"
        return dataclasses.replace(trial, time=time, redone=redone, verdict=verdict)

    def _measure(self, candidate: Candidate, trial: Trial, tolerance: float) -> _Measured:
        trial = dataclasses.replace(trial, time=candidate.time, measured=True)
        passes = approximate(self.options.gelu, candidate.gelu_budget, candidate.roundings)
        steps = run_passes(self.graph, passes)
        exact, lossy, calibration = self.safest[0].graph, steps[-1].graph, None
        squares = self.abilities.guards and squared_error(exact, lossy, candidate.roundings)
        if squares:
            self._calibrator = self._calibrator or Calibrator(self.typical)
            calibration = self._calibrator.calibrate(lossy, squares, tolerance)
            redone = calibration.redone(tolerance)
            trial = dataclasses.replace(trial, error=float(calibration.errors[~redone].max(initial=0)))
            trial = self._judged(trial, 0, float(redone.mean()), tolerance)
            guard = add_guard(squares, calibration.margin, self.safest[-1].graph, tolerance)
            steps += run_passes(lossy, [Pass("guard", guard)])
        else:
            y = evaluate(lossy, *self.reference.rows, dtype=np.float32)
            error = float(self.reference.errors(y, self.reference.exact).max())
            trial = self._judged(dataclasses.replace(trial, error=error), error, 0, tolerance)
        return _Measured(trial, steps + run_passes(steps[-1].graph, FINISH), calibration)

    def _plan(self, measured: _Measured, trials: list[Trial], chosen: int) -> Plan:
        marked = [dataclasses.replace(trial, chosen=place == chosen) for place, trial in enumerate(trials)]
        notes = list(self.notes)
        if measured.steps is not self.safest and not self.abilities.guards:
            notes.append(
                "this backend has no guard, so the tolerance was measured on those tokens and is no promise "
                "about others"
            )
        return Plan([*self.simplified, *measured.steps], self.reference, marked, notes, measured.calibration)

    def _form(self, budget: float) -> str | None:
        if self.function is None:
            return None
        return cheapest_form(self.function, budget).name if self.options.gelu == "auto" else self.options.gelu

    def _variants(self, candidate: Candidate, tolerance: float) -> list[Candidate]:
        """Adds GELU budgets: as much as the rounding loses anyway, or all of a mostly unspent tolerance."""
        if self.abilities.own_gelu or self.graph.guard:
            return [candidate]
        error = float(candidate.errors.max())
        # A guard counts the form's error with the rounding's.
        budget = tolerance if self.abilities.guards and candidate.roundings else min(error, tolerance)
        plain = dataclasses.replace(candidate, gelu_budget=budget)
        if error < tolerance * _MOSTLY_UNSPENT and self._form(tolerance) != self._form(budget):
            faster = dataclasses.replace(plain, gelu_budget=tolerance, time=plain.time * (1 - _GELU_SAVING))
            return [faster, plain]
        return [plain]

    def _allowed_precisions(self) -> list[Precision]:
        if self.options.tolerance <= DEFAULT_TOLERANCE or self.graph.guard:
            return []
        offered = list(self.abilities.precisions)
        if self.sampled:
            return offered
        safe = {None, Format("bfloat16")}
        allowed = [precision for precision in offered if {precision.inputs, precision.weights} <= safe]
        allowed = allowed if self.options.tolerance >= BFLOAT16_TOLERANCE else []
        usable = safe if allowed else {None}
        formats = (f for p in offered for f in (p.inputs, p.weights) if f and f not in usable)
        if kinds := ", ".join(dict.fromkeys(format.kind for format in formats)):
            self.notes.append(
                f"a sample of {MIN_TOKENS} or more real tokens would let the planner try {kinds}"
            )
        return allowed

    def _frontier(self) -> list[Candidate]:
        """Returns the candidates that round, fastest first."""
        allowed = self._allowed_precisions()
        if not allowed or not (sites := find_sites(self.graph)):
            return []
        tokens = calibration_tokens(self.typical.tokens)
        if self.sampled:
            self.notes.append(
                f"calibrated on {len(tokens)} of the {self.typical.tokens} tokens that it was measured on"
            )
        values = trace(self.graph, *self.typical.inputs(tokens), dtype=np.float32)
        return frontier(self.costs, values, sites, allowed, 1 - MOST_REDONE if self.abilities.guards else 1)
