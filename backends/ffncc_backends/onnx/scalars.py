"""The functions of `ffncc.ir.scalars`, and a row's largest value, in standard operators."""

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx_ir import DataType

from ffncc.ir.activations import polynomial
from ffncc.ir.scalars import erfc
from ffncc_backends.onnx.activations import FormulaOps
from ffncc_backends.onnx.builder import CHANNELS, Value

_ERFC_END = 10.5  # erfc is 0 in float32 from here on.


def largest(x: Value, sizes: Value) -> Value:
    """Each row's largest value, or NaN: ReduceMax may pass over one, but the sum of `sizes`, |x|, cannot."""
    return x.op("ReduceMax", CHANNELS).op("Min", sizes.op("ReduceSum", CHANNELS))


def _where(condition: Value, then: Value, otherwise: Value) -> Value:
    """Selects with two Wheres, since ONNX Runtime's turns a −0 in its first branch into 0."""
    is_false = condition.op("Equal", 0)
    is_true = is_false.op("Xor", np.True_)  # The optimiser would remove a Not, and swap the branches.
    return is_false.op("Where", 1, then) * is_true.op("Where", 1, otherwise)


def _expm1(x: Value) -> Value:
    """exp(x) − 1, by Taylor's series near 0, where subtracting 1 would cancel."""
    series = x * polynomial(FormulaOps(x.builder), x, [1 / math.factorial(k) for k in range(10, 0, -1)])
    return x.op("Abs").op("Greater", 0.7).op("Where", x.op("Exp") - 1, series)


def _log1p(x: Value) -> Value:
    """log(1 + x), corrected to first order for what 1 + x lost in rounding."""
    near = x + 1
    logarithm = near.op("Log")
    corrected = x.op("Abs").op("Less", 1).op("Where", logarithm + (x - (near - 1)) / near, logarithm)
    return x.op("Abs").op("Greater", 0).op("Where", corrected, x)


@functools.cache
def _erfc_fit() -> list[float]:
    """(1 + 2t) exp(t²) erfc(t), which stays near 1, in powers of (t − 2) / (t + 2) from the highest."""

    def scaled(ratios: np.ndarray) -> np.ndarray:
        t = 2 * (1 + ratios) / (1 - ratios)
        return np.asarray((1 + 2 * t) * np.exp(t * t) * erfc(t))

    fit = np.polynomial.Chebyshev.interpolate(scaled, 10, [-1, (_ERFC_END - 2) / (_ERFC_END + 2)])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def _erfc(x: Value) -> Value:
    t = x.op("Abs").op("Min", _ERFC_END)
    scaled = polynomial(FormulaOps(x.builder), (t - 2) / (t + 2), _erfc_fit()) / (t * 2 + 1)
    coarse = (t * 256).op("Round") / 256  # Its square is exact.
    tail = scaled * ((coarse - t) * (coarse + t)).op("Exp") * (coarse * coarse).op("Neg").op("Exp")
    return x.op("Less", 0).op("Where", tail.op("Neg") + 2, tail)


def _logarithm(base: float) -> Callable[[Value], Value]:
    """A logarithm that divides in float64, so that a power of `base` gives a whole number."""
    return lambda x: (x.to(DataType.DOUBLE).op("Log") / np.float64(math.log(base))).to()


def _cbrt(x: Value) -> Value:
    root = x.op("Abs").to(DataType.DOUBLE).op("Pow", np.float64(1 / 3)).to()
    return root * x.op("Abs").op("Greater", 0).op("Where", x.op("Sign"), x)


def _hypot(a: Value, b: Value) -> Value:
    """The hypotenuse, squared in float64 so that nothing overflows. An infinity outranks a NaN."""
    x, y = a.to(DataType.DOUBLE), b.to(DataType.DOUBLE)
    return a.op("IsInf").op("Or", b.op("IsInf")).op("Where", math.inf, (x * x + y * y).op("Sqrt").to())


def _operator(op_type: str) -> Callable[..., Value]:
    return lambda x, *others: x.op(op_type, *others)


def _comparison(op_type: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.op(op_type, b).to()


_SAME_NAME = ("abs", "sqrt", "exp", "log", "sin", "cos", "atan", "floor", "round")
SPELLINGS: dict[str, Callable[..., Value]] = {
    **{name: _operator(name.capitalize()) for name in _SAME_NAME},
    "add": _operator("Add"),
    "subtract": _operator("Sub"),
    "multiply": _operator("Mul"),
    "divide": _operator("Div"),
    "power": _operator("Pow"),
    "fmod": lambda a, b: a.op("Mod", b, fmod=1),
    "hypot": _hypot,
    "cbrt": _cbrt,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "maximum": _operator("Max"),
    "minimum": _operator("Min"),
    "less": _comparison("Less"),
    "less_equal": _comparison("LessOrEqual"),
    "equal": _comparison("Equal"),
    "isnan": lambda x: x.op("IsNaN").to(),
    "where": _where,
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": lambda x: x.op("IsNaN").op("Where", x, x.op("Erf")),  # ONNX Runtime 1.23 makes 1 of a NaN.
    "erfc": _erfc,
}
