"""The functions of pointwise nodes in float32, with NumPy's results at NaN and the infinities."""

import operator
from collections.abc import Callable
from functools import partial

from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.tir import Expr


def _as_number(comparison: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: tir.select(comparison(a, b), tir.constant(1), tir.constant(0))


def _is_nan(x: Expr) -> Expr:
    """Tests the bits: TVM folds `x != x`, and CUDA 13.0 builds `|x| >= 0` as true even for NaN."""
    magnitude = tir.as_word(x) & tir.constant(0x7FFFFFFF, "uint32")
    return _as_number(operator.gt)(magnitude, tir.constant(0x7F800000, "uint32"))


def _in_float64(function: str, *operands: Expr) -> Expr:
    """Calls the float64 routine, since the float32 one can miss a whole result by a bit or two."""
    wide = (tir.cast(operand, "float64") for operand in operands)
    return tir.cast(tir.library(function, *wide, dtype="float64"), "float32")


_C_NAMES = {"abs": "fabs", "round": "rint"} | {
    name: name
    for name in ("sqrt", "exp", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos", "atan", "floor", "fmod")
}

SCALARS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": partial(tir.computed, "max.NaN.f32"),
    "minimum": partial(tir.computed, "min.NaN.f32"),
    "less": _as_number(operator.lt),
    "less_equal": _as_number(operator.le),
    "equal": _as_number(operator.eq),
    "isnan": _is_nan,
    "where": lambda condition, then, otherwise: tir.select(condition == tir.constant(0), otherwise, then),
    "power": partial(_in_float64, "pow"),
    **{name: partial(_in_float64, name) for name in ("log2", "log10", "cbrt", "hypot")},
    **{name: partial(tir.library, f"{c_name}f") for name, c_name in _C_NAMES.items()},
}
