"""Recognises an activation by its values, so that every spelling counts and no lookalike does.

Each elementwise term carries its values at a few points, as a function of each nearby term that it depends
on alone. That costs the same for every term. Only one that agrees there is compared across all of float32.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.frontends.terms.language import ELEMENTWISE, ActivationKind, Term, between, compute
from ffncc.ir import BFLOAT16, Array
from ffncc.ir.activations import FORMS, FUNCTIONS, SLOPES, find_form

# How far the rounding of its constants can move a GELU, by their type, as a share of its size or of 1.
# The two GELUs are 4.7e-4 apart at x = -2.7.
_SLACK = {np.dtype(np.float16): 1e-4, BFLOAT16: 4e-4}
_FLOAT32_SLACK = 4e-7
# In a tail that rounding is multiplied by the exponent. A tail that is cut off is further away than this.
_TAIL_FACTOR = 1000
# A spelling such as 1 + erf(x) cancels even in float64. It is excused its own rounding, up to this much.
_ROUNDING, _MOST_ROUNDING = 2.0**-50, 1e-13
_FLOAT32 = np.finfo(np.float32)

# tanh as 2 / (1 + exp(-2x)) - 1 is a chain of six steps, and ffncc's own ELU has 30 in all.
_MOST_VARIABLES, _MOST_STEPS = 12, 64
_PERIODIC = ("sin", "cos", "floor", "round", "fmod")  # No grid shows all that these do.
_EXPONENTIALS = ("exp", "expm1", "power")
_SWITCHES = ("maximum", "minimum", "less", "less_equal", "equal")
_ZOOMS, _ZOOM_POINTS, _MOST_CROSSINGS = 4, 64, 64  # Together they go below float32's resolution.

_POINTS = np.array([-1, 1, -2.7, 0.3, 0, 1e30, -1e30])
_INFINITIES = np.array([np.inf, -np.inf])
_SIZES = np.concatenate([np.geomspace(1e-38, _FLOAT32.max, 305), np.linspace(0, 20, 401)])

# Each function's slope, from its value at -1.
_SLOPE_FROM: dict[str, Callable[[Array], Array]] = {
    "quick_gelu": lambda y: np.log(-1 / y - 1),
    "leaky_relu": lambda y: -y,
    "elu": lambda y: y / np.expm1(-1),
}
_SLOPE_RANGE = (1e-30, 1e30)
_SLOPE_DIGITS = (7, 9)  # The first gives 0.3 for the float32 nearest to it.

_USUAL = [ActivationKind(function, None, SLOPES.get(function)) for function in FUNCTIONS]
_USUAL += [ActivationKind(form.function, name) for name, form in FORMS.items()]
with np.errstate(all="ignore"):
    _USUAL_VALUES = np.array([compute("activation", named, _POINTS) for named in _USUAL])


@dataclass(frozen=True)
class _Curves:
    """A term's values at `_POINTS` of each of `variables`: itself first, then ever earlier terms."""

    variables: tuple[Term, ...]
    values: Array
    slack: float


class ActivationMatcher:
    """Keeps each elementwise term's values at a few points, and finds the activation that has them."""

    def __init__(self) -> None:
        self._curves: dict[Term, _Curves] = {}

    def variable(self, term: Term) -> Term:
        """The earliest nearby term of which `term` is a function of one number."""
        return self._known(term).variables[-1]

    def _known(self, term: Term) -> _Curves:
        return self._curves.get(term) or _Curves((term,), _POINTS[None], _FLOAT32_SLACK)

    def follow(self, term: Term) -> _Curves:
        """Computes and keeps a term's values. Its operands must have been followed before."""
        numbers = all(arg.number is not None for arg in term.args if arg.is_constant)
        if term in self._curves or term.op not in ELEMENTWISE or term.op in _PERIODIC or not numbers:
            return self._known(term)
        known = {operand: self._known(operand) for operand in term.operands}
        first, *others = known.values()
        shared = [
            variable
            for variable in first.variables[:_MOST_VARIABLES]
            if term.depth - variable.depth <= _MOST_STEPS and all(variable in o.variables for o in others)
        ]
        if not shared:
            return self._known(term)
        rows = {arg: c.values[[c.variables.index(v) for v in shared]] for arg, c in known.items()}
        values = _step(term, rows)
        slack = max(_slack([term]), *(curves.slack for curves in known.values()))
        self._curves[term] = _Curves((term, *shared), np.concatenate([_POINTS[None], values]), slack)
        return self._curves[term]

    def match(self, term: Term) -> tuple[Term, ActivationKind] | None:
        """The earliest term of which `term` is an activation, and which one."""
        curves = self.follow(term)
        start = 2 if term.op == "activation" else 1
        for row, candidates in _candidates(curves.values[start:], curves.slack):
            if named := _confirmed(term, curves.variables[start + row], candidates):
                return curves.variables[start + row], named
        return None


def _slack(steps: list[Term]) -> float:
    dtypes = (arg.detail.dtype for step in steps for arg in step.args if arg.is_constant)
    return max((_SLACK.get(dtype, _FLOAT32_SLACK) for dtype in dtypes), default=_FLOAT32_SLACK)


def _arguments(step: Term, values: dict[Term, Array]) -> list[Array]:
    return [np.asarray(arg.number) if arg.is_constant else values[arg] for arg in step.args]


def _step(step: Term, values: dict[Term, Array]) -> Array:
    return compute(step.op, step.detail, *_arguments(step, values)).astype(np.float64, copy=False)


def values_at(term: Term, variable: Term, x: Array) -> Array:
    """What `term`, an elementwise function of `variable` alone, gives where that is `x`."""
    values = {variable: x}
    for step in between([term], [variable]):
        values[step] = _step(step, values)
    return values[term]


def _candidates(rows: Array, slack: float) -> Iterator[tuple[int, list[ActivationKind]]]:
    """Yields, from the last row to the first, the activations that have that row's values at `_POINTS`."""

    def near(y: Array, expected: Array) -> Array:
        close = np.abs(y - expected) <= 2 * slack * np.maximum(np.abs(expected), 1)
        return np.asarray((close | (~np.isfinite(y) & (np.abs(_POINTS) > 100))).all(axis=-1))

    if not len(rows):
        return
    usual = near(rows[:, None], _USUAL_VALUES)
    slopes: dict[str, Any] = {
        function: slope_from(rows[:, :1]) for function, slope_from in _SLOPE_FROM.items()
    }
    sloped = {name: near(rows, FUNCTIONS[name](_POINTS, slope)) for name, slope in slopes.items()}
    for row in np.flatnonzero(np.any([usual.any(axis=1), *sloped.values()], axis=0))[::-1]:
        found = list(itertools.compress(_USUAL, usual[row]))
        for name, slope in ((name, slopes[name][row, 0]) for name in sloped if sloped[name][row]):
            if _SLOPE_RANGE[0] <= slope <= _SLOPE_RANGE[1]:
                found += [
                    ActivationKind(name, None, float(f"{slope:.{digits}g}")) for digits in _SLOPE_DIGITS
                ]
        if found and found[0].function != "identity":
            yield int(row), list(dict.fromkeys(found))


def _confirmed(term: Term, variable: Term, candidates: list[ActivationKind]) -> ActivationKind | None:
    """The first candidate that agrees with `term` across all of float32, as a function of `variable`."""
    steps = list(itertools.islice(between([term], [variable]), _MOST_STEPS))
    if steps[-1] is not term or (values := _explored(steps, variable)) is None:
        return None
    x, y, slack = values[variable], values[term], _slack(steps)
    # Where exp overflows float64, as in log(1 + exp(x)), a spelling has no value to differ by.
    overflows = np.any([np.isinf(values[step]) for step in steps if step.op in _EXPONENTIALS], axis=0)
    excused = overflows & ~np.isfinite(y)
    floor = np.fmin(_rounding(steps, values), _MOST_ROUNDING) + _FLOAT32.tiny
    limits = values_at(term, variable, _INFINITIES)
    for named in candidates:
        # A spelling may have no value at an infinity, as −inf × 0. One that it does have must stay.
        if not np.all(
            np.isnan(limits) | np.isclose(limits, compute("activation", named, _INFINITIES), slack)
        ):
            continue
        expected = compute("activation", named, x)
        size = np.minimum(
            np.maximum(np.abs(expected), np.minimum(np.abs(x), 1)), _TAIL_FACTOR * np.abs(expected)
        )
        if np.all(excused | (np.abs(y - expected) <= slack * size + floor)):
            is_best = find_form(named.function, named.form) is find_form(named.function, None)
            return named._replace(form=None) if is_best else named
    return None


def _explored(steps: list[Term], variable: Term) -> dict[Term, Array] | None:
    """Every step's values, on a grid that is dense wherever a step changes sign or branch.

    It is None if a step is constant on the grid, since that step may act between two of the points.
    """
    numbers = [abs(arg.number or 0) for step in steps for arg in step.args if arg.is_constant]
    sizes = np.concatenate([_SIZES, np.outer(numbers, [0.999, 1, 1.001]).ravel()])
    sizes = sizes[sizes <= _FLOAT32.max]
    x = np.unique(np.concatenate([sizes, -sizes]))
    for zoom in range(_ZOOMS + 1):
        values, signs = {variable: x}, [np.sign(x)]
        for step in steps:
            values[step] = _step(step, values)
            if step.op in _SWITCHES:
                signs.append(np.sign(np.subtract(*_arguments(step, values))))
            elif step.op in ("add", "subtract", "log", "log2", "log10"):
                signs.append(np.sign(values[step]))
        stacked = np.array(signs)
        crossings = np.flatnonzero((stacked[:, 1:] * stacked[:, :-1] < 0).any(axis=0))
        if len(crossings) > _MOST_CROSSINGS:
            return None
        if not len(crossings) or zoom == _ZOOMS:
            break
        x = np.union1d(x, np.linspace(x[crossings], x[crossings + 1], _ZOOM_POINTS))
    idle = (np.all(values[step] == values[step][0]) for step in steps if step.op != "isnan")
    return None if any(idle) else values


def _rounding(steps: list[Term], values: dict[Term, Array]) -> Array:
    """An estimate of how far float64's own rounding may have moved the last step."""
    errors: dict[Term, Array] = {}
    for step in steps:
        errors[step] = _ROUNDING * np.abs(values[step])
        for operand in errors.keys() & step.operands:
            moved = {arg: values[arg] for arg in step.operands} | {operand: values[operand] + errors[operand]}
            errors[step] += np.nan_to_num(np.abs(_step(step, moved) - values[step]))
    return errors[steps[-1]]
