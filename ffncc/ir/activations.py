"""What each activation means, and the formulas by which backends compute it in float32.

A formula is written once, over `Ops`. Each backend supplies those few operations in its own terms.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ffncc.ir.scalars import erfc
from ffncc.support.arrays import Array
from ffncc.support.errors import InputError

QUICK_GELU_SLOPE = 1.702  # Hendrycks and Gimpel 2016, arXiv:1606.08415
# The functions that have a constant, with its usual value: the factor of x in quick_gelu's sigmoid, and
# of the negative side in the others.
SLOPES = {"quick_gelu": QUICK_GELU_SLOPE, "leaky_relu": 0.01, "elu": 1.0}
LOG2_E = 1 / math.log(2)

# A backend's own number: an array, a vector register, an ONNX value. It has + - * / with its own kind.
Value = Any


class Ops(Protocol):
    """The elementwise float32 operations that a backend supplies for the formulas."""

    def constant(self, value: float) -> Value: ...

    def fma(self, a: Value, b: Value, c: Value) -> Value: ...

    def abs(self, x: Value) -> Value: ...

    def at_least(self, x: Value, floor: float) -> Value:
        """max(x, floor); NaN stays NaN."""

    def at_most(self, x: Value, ceiling: float) -> Value:
        """min(x, ceiling); NaN stays NaN."""

    def exp2(self, x: Value) -> Value:
        """2^x within 2 ulp, for finite x <= 0 or NaN. It may be 0 below -125, and is 0 below -151."""

    def if_negative(self, x: Value, then: Value, otherwise: Value) -> Value: ...

    def share(self, x: Value) -> Value:
        """`x`, computed once however often it is used."""


Formula = Callable[[Ops, Value], Value]


@dataclass(frozen=True)
class GeluForm:
    """One way to compute `function`, a GELU.

    `cost` counts vector instructions, with 8 for a division and 9 for an exp2. `error` bounds
    |form(x) − function(x)| / |x| over the normal float32 numbers: the error in the factor that gates x.
    """

    name: str
    function: str
    formula: Formula
    cost: int
    error: float


# 2^r on [-1/2, 1/2], minimax in relative error (9e-8) with the constant held at 1.
EXP2_TERMS = (0.00132647234, 0.00967151833, 0.055507338, 0.24022242, 0.693146978, 1.0)


def polynomial(ops: Ops, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. `coefficients` go from the highest power down."""
    total = ops.constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = ops.fma(total, x, ops.constant(coefficient))
    return total


def _sigmoid64(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _gated64(x: Array, gate: Array) -> Array:
    """x * gate, with the limit 0 at x = -inf."""
    return np.where(gate == 0, 0, x) * gate


TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715

# The meaning of each function in float64. The second argument is its slope.
FUNCTIONS: dict[str, Callable[[Array, float], Array]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "relu2": lambda x, _: np.maximum(x, 0) ** 2,
    "gelu": lambda x, _: _gated64(x, erfc(x / -math.sqrt(2)) / 2),
    # (1 + tanh(z)) / 2 = sigmoid(2z), which does not cancel for negative z.
    "gelu_tanh": lambda x, _: _gated64(x, _sigmoid64(2 * TANH_SCALE * (x + TANH_CUBIC * x**3))),
    "quick_gelu": lambda x, slope: _gated64(x, _sigmoid64(slope * x)),
    "silu": lambda x, _: _gated64(x, _sigmoid64(x)),
    "sigmoid": lambda x, _: _sigmoid64(x),
    "tanh": lambda x, _: np.tanh(x),
    "softplus": lambda x, _: np.logaddexp(x, 0),
    "mish": lambda x, _: _gated64(x, np.tanh(np.logaddexp(x, 0))),  # Misra 2019, arXiv:1908.08681
    "leaky_relu": lambda x, slope: np.where(x < 0, slope * x, x),
    "elu": lambda x, slope: np.where(x < 0, slope * np.expm1(np.minimum(x, 0)), x),
}


def meaning(x: Array, function: str, slope: float | None = None) -> Array:
    return FUNCTIONS[function](x.astype(np.float64, copy=False), slope or SLOPES.get(function, 0))


# Past this power of two every float32 is 0, so a tail needs no larger argument.
_UNDERFLOW = 160.0


def _times_sigmoid(ops: Ops, x: Value, size: Value, exponent: Value) -> Value:
    """x * sigmoid(z) for an odd z(x), given |x| and -|z| log2(e): relu(x) - |x| sigmoid(-|z|)."""
    tail = ops.share(ops.exp2(exponent))
    return ops.at_least(x, 0) - size * tail / (tail + ops.constant(1))


def _swish(slope: float) -> Formula:
    def formula(ops: Ops, x: Value) -> Value:
        size = ops.share(ops.at_most(ops.abs(x), _UNDERFLOW / (slope * LOG2_E)))
        return _times_sigmoid(ops, x, size, size * ops.constant(-slope * LOG2_E))

    return formula


def _decay(ops: Ops, x: Value) -> Value:
    """exp(−|x|)."""
    return ops.share(ops.exp2(ops.at_most(ops.abs(x), _UNDERFLOW) * ops.constant(-LOG2_E)))


def _sigmoid(ops: Ops, x: Value) -> Value:
    tail = _decay(ops, x)
    return ops.if_negative(x, tail, ops.constant(1)) / (tail + ops.constant(1))


def _expm1(ops: Ops, x: Value) -> Value:
    """exp(x) − 1 for x <= 0. Above −1/2, where subtracting 1 would cancel, it is Taylor's series."""
    near = ops.share(ops.at_least(x, -1))
    series = near * polynomial(ops, near, [1 / math.factorial(power) for power in range(8, 0, -1)])
    return ops.share(ops.if_negative(x + ops.constant(0.5), _decay(ops, x) - ops.constant(1), series))


def _tanh(ops: Ops, x: Value) -> Value:
    below = _expm1(ops, ops.share(ops.abs(x) * ops.constant(-2)))
    return ops.if_negative(x, below, ops.constant(0) - below) / (below + ops.constant(2))


def _softplus(ops: Ops, x: Value) -> Value:
    """relu(x) + log(1 + t), and log(1 + t) = 2 atanh(t / (2 + t)), whose argument is at most 1/3."""
    tail = _decay(ops, x)
    ratio = ops.share(tail / (tail + ops.constant(2)))
    series = polynomial(ops, ops.share(ratio * ratio), [2 / power for power in range(13, 0, -2)])
    return ops.fma(ratio, series, ops.at_least(x, 0))


def _mish(ops: Ops, x: Value) -> Value:
    """tanh(softplus(x)) = n / (n + 2) with n = eˣ (eˣ + 2). For x > 0 both are divided by e²ˣ."""
    tail, one, two = _decay(ops, x), ops.constant(1), ops.constant(2)
    above = ops.share(ops.if_negative(x, tail * (tail + two), ops.fma(tail, two, one)))
    return ops.at_least(x, -_UNDERFLOW) * (above / ops.fma(ops.if_negative(x, one, tail * tail), two, above))


def _relu2(ops: Ops, x: Value) -> Value:
    positive = ops.share(ops.at_least(x, 0))
    return positive * positive


def _gelu_tanh(ops: Ops, x: Value) -> Value:
    size = ops.share(ops.at_most(ops.abs(x), 12))
    factor = -2 * TANH_SCALE * LOG2_E
    return _times_sigmoid(ops, x, size, size * polynomial(ops, size * size, [factor * TANH_CUBIC, factor]))


# Each GELU is relu(x) − t g(t), with t = |x| and a tail g that falls from 1/2 to 0. Computing the tail
# alone cannot cancel, and gives exactly x or 0 far from the origin. The coefficients are minimax fits.

_ERF_TAIL_END = 15  # exp(−t²/2) is 0 in float32 from here on.


def _gelu_erf(ops: Ops, x: Value) -> Value:
    """g = exp(−t²/2) times a ratio of polynomials, which keeps the relative error small in the tail too."""
    size = ops.share(ops.at_most(ops.abs(x), _ERF_TAIL_END))
    above = polynomial(ops, size, [-0.015285671, -0.11209257, -0.34903315, -0.49999994])
    below = polynomial(ops, size, [0.03832433, 0.28065997, 0.9178406, 1.4959437, 1])
    bell = ops.exp2(size * size * ops.constant(-LOG2_E / 2))
    return ops.fma(size * above / below, bell, ops.at_least(x, 0))


def _gelu_erf_exp(ops: Ops, x: Value) -> Value:
    """g = 2^p(t)."""
    size = ops.share(ops.at_most(ops.abs(x), _ERF_TAIL_END))
    fit = [-0.0005188573, 0.0073871925, -0.052537996, -0.4592767, -1.1510831, -1.0000008]
    return ops.at_least(x, 0) - size * ops.exp2(polynomial(ops, size, fit))


def _squared_tail(end: float, squarings: int, fit: Sequence[float]) -> Formula:
    """g = (end − t) p(t), squared so many times, and 0 past `end`. It needs no exponential."""

    def formula(ops: Ops, x: Value) -> Value:
        size = ops.share(ops.at_most(ops.abs(x), end))
        tail = (ops.constant(end) - size) * polynomial(ops, size, fit)
        for _ in range(squarings):
            root = ops.share(tail)
            tail = root * root
        return ops.at_least(x, 0) - size * tail

    return formula


_ERF_POLY = _squared_tail(6.25, 3, [0.00018239892, -0.0007490056, -0.0036732333, 0.008839384, 0.14672068])
_ERF_COARSE = _squared_tail(3.875, 1, [0.00595001, -0.02509401, -0.024741452, 0.18244492])
_TANH_POLY = _squared_tail(5.375, 3, [0.00017701101, -0.00066805957, -0.0032422096, 0.014735511, 0.17060506])
_TANH_COARSE = _squared_tail(3.875, 1, [0.005798373, -0.024753703, -0.024860403, 0.18245022])

# The first form of a function is its most accurate.
FORMS = {
    form.name: form
    for form in (
        GeluForm("erf", "gelu", _gelu_erf, 31, 2.5e-7),
        GeluForm("erf_exp", "gelu", _gelu_erf_exp, 19, 4.5e-7),
        GeluForm("erf_poly", "gelu", _ERF_POLY, 14, 2.6e-6),
        GeluForm("erf_coarse", "gelu", _ERF_COARSE, 11, 1.95e-4),
        GeluForm("sigmoid", "gelu", _swish(QUICK_GELU_SLOPE), 24, 9.5e-3),
        GeluForm("tanh", "gelu_tanh", _gelu_tanh, 26, 1.5e-7),
        GeluForm("tanh_poly", "gelu_tanh", _TANH_POLY, 14, 9e-6),
        GeluForm("tanh_coarse", "gelu_tanh", _TANH_COARSE, 11, 1.7e-4),
    )
}

# Each takes the function's slope.
_FORMULAS: dict[str, Callable[[float], Formula]] = {
    "identity": lambda _: lambda ops, x: x,
    "relu": lambda _: lambda ops, x: ops.at_least(x, 0),
    "relu2": lambda _: _relu2,
    "quick_gelu": _swish,
    "silu": lambda _: _swish(1),
    "sigmoid": lambda _: _sigmoid,
    "tanh": lambda _: _tanh,
    "softplus": lambda _: _softplus,
    "mish": lambda _: _mish,
    "leaky_relu": lambda slope: lambda ops, x: ops.if_negative(x, x * ops.constant(slope), x),
    "elu": lambda slope: lambda ops, x: ops.if_negative(x, _expm1(ops, x) * ops.constant(slope), x),
}


def find_form(function: str, name: str | None) -> GeluForm | None:
    """The GELU form that `name` stands for, or the most accurate one. Other functions have none."""
    if name is None:
        return next((form for form in FORMS.values() if form.function == function), None)
    if name not in FORMS or find_form(function, None) is None:
        raise InputError(f"{name!r} is not a form of {function}; the GELU forms are: {', '.join(FORMS)}")
    return FORMS[name]


def activate(ops: Ops, x: Value, function: str, form: str | None = None, slope: float | None = None) -> Value:
    """Computes an activation with a backend's `ops`."""
    chosen = find_form(function, form)
    formula = chosen.formula if chosen else _FORMULAS[function](slope or SLOPES.get(function, 0))
    return formula(ops, ops.share(x))
