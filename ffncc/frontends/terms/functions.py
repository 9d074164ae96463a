"""The mathematics that NumPy, PyTorch and ONNX have in common, written in the IR's few operations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ffncc.frontends.terms import shapes
from ffncc.frontends.terms.language import ActivationKind, NotRowwise
from ffncc.frontends.terms.norms import make_norm
from ffncc.frontends.terms.tensors import BOOL, MIXES_TOKENS, ROW, Operand, Tensor, apply, product
from ffncc.ir import BFLOAT16, Format
from ffncc.ir.activations import FUNCTIONS, SLOPES
from ffncc.ir.scalars import SCALARS

Along = int | Sequence[int] | None

where, maximum, minimum = (partial(apply, op) for op in ("where", "maximum", "minimum"))
absolute, exp, expm1, log, log1p, sqrt, floor = (
    partial(apply, op) for op in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "floor")
)

# Klambauer et al. 2017, arXiv:1706.02515
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def activation(function: str, x: Tensor) -> Tensor:
    return apply("activation", x, detail=ActivationKind(function, None, SLOPES.get(function)))


def truth(x: Tensor) -> Tensor:
    return x if x.is_bool else negation(negation(x))


def negation(x: Tensor) -> Tensor:
    return apply("equal", x, 0)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = shapes.copied(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return where(x < 0, x * slope, x)


def elu(x: Tensor, alpha: float = 1, inner: float = 1) -> Tensor:
    return where(x < 0, expm1(x * inner) * alpha, x)


def _sign(x: Tensor) -> Tensor:
    """The sign as ±1, or x itself if that is a zero or NaN."""
    return where(x > 0, 1, where(x < 0, -1, x))


def _logaddexp(a: Operand, b: Operand) -> Tensor:
    gap = where(apply("equal", a, b), 0, absolute(apply("subtract", a, b)))  # Two infinities have none.
    return maximum(a, b) + log1p(exp(-gap))


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether `rest`, which fmod gave, lies on the other side of 0 from the divisor."""
    return where(divisor < 0, rest > 0, rest < 0)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """Python's a % b, from the exact fmod. A zero keeps the sign of `a`, as it does in PyTorch."""
    rest = apply("fmod", a, b)
    return where(negation(_wraps(rest, b)), rest, rest + b)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Python's a // b, which is not floor(a / b): that quotient may round up to a whole number."""
    rest, plain = apply("fmod", a, b), a / b
    quotient = (a - rest) / b - _wraps(rest, b)
    whole = floor(quotient)
    whole = where(negation(quotient), plain * 0, whole + (quotient - whole > 0.5))
    return where(negation(b), plain, whole)


def _sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine. Far from 0 the exponential is taken in halves, since it overflows earlier."""
    half = exp(absolute(x) / 2)
    return where(absolute(x) < 20, (expm1(x) - expm1(-x)) / 2, _sign(x) * half / 2 * half)


def _cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine as 1 + 2 sinh²(x / 2), which never rounds to below 1 or overflows early."""
    twice = expm1(x / 2) - expm1(x / -2)
    return twice / 2 * twice + 1


def _asinh(x: Tensor) -> Tensor:
    size = absolute(x)
    near = log1p(size + size / (1 / size + sqrt(1 + 1 / (size * size))))
    return _sign(x) * where(size < 1e18, near, log(size) + math.log(2))


# By NumPy's and SciPy's names, where they have the function.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: partial(apply, name) for name in SCALARS},
    **{name: partial(activation, name) for name in FUNCTIONS if name not in ("identity", *SLOPES)},
    "negative": lambda x: -x,
    "positive": shapes.copied,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sign": lambda x: where(negation(x), 0, _sign(x)),
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: _sign(x) * floor(absolute(x)),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: where(negation(rest := remainder(a, b)), where(b < 0, -0.0, 0), rest),
    "heaviside": lambda x, at_zero: where(negation(x), at_zero, maximum(_sign(x), 0)),
    "exp2": partial(apply, "power", 2),
    "logaddexp": _logaddexp,
    "logit": lambda x: log(x / (1 - x)),
    "log_sigmoid": lambda x: -activation("softplus", -x),
    "ndtr": lambda x: apply("erfc", x / -math.sqrt(2)) / 2,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "softsign": lambda x: x / (absolute(x) + 1),
    "hardswish": lambda x: x * clip(x / 6 + 0.5, 0, 1),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "not_equal": lambda a, b: negation(apply("equal", a, b)),
    "isinf": lambda x: apply("equal", absolute(x), math.inf),
    "isfinite": lambda x: absolute(x) < math.inf,
    "logical_not": negation,
    "logical_and": lambda a, b: minimum(truth(a), truth(b)),
    "logical_or": lambda a, b: maximum(truth(a), truth(b)),
    "logical_xor": lambda a, b: negation(apply("equal", truth(a), truth(b))),
}


def bitwise(name: str, *operands: Tensor) -> Tensor:
    if not all(operand.is_bool for operand in operands):
        raise NotRowwise("works on the bits of numbers")
    return ELEMENTWISE[name](*operands)


def cast(x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    """Casts to a type other than the traced code's own, which stands for the real numbers."""
    if dtype == BOOL:
        return shapes.copied(truth(x))
    if dtype in (np.float32, np.float64) or x.is_bool:
        return replace(x, dtype=dtype if dtype.kind not in "iu" else None, memory=None)
    if dtype == BFLOAT16 and x.is_rows:
        return x.derived("quantize", x.term.width, Format("bfloat16"))
    raise NotRowwise(f"rounds to {dtype.name}")


def _reduced(op: str, x: Tensor) -> Tensor:
    return x.derived(op, 1)


def _variance(x: Tensor, correction: float = 0) -> Tensor:
    centred = x - _reduced("mean", x)
    if not correction:
        return _reduced("mean", centred * centred)
    return _reduced("sum", centred * centred) / max(x.width - correction, 0)


def _length(x: Tensor, order: float = 2) -> Tensor:
    if order == 2:
        return sqrt(_reduced("sum", x * x))
    if order == math.inf:
        return _reduced("max", absolute(x))
    if not order > 0:
        raise NotRowwise(f"takes a norm of order {order}")
    return apply("power", _reduced("sum", apply("power", absolute(x), order)), 1 / order)


def _logsumexp(x: Tensor) -> Tensor:
    peak = _reduced("max", x)
    peak = where(absolute(peak) < math.inf, peak, 0)  # A masked row's is −inf, and −inf − −inf is NaN.
    return log(_reduced("sum", exp(x - peak))) + peak


_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "sum": partial(_reduced, "sum"),
    "mean": partial(_reduced, "mean"),
    "max": partial(_reduced, "max"),
    "min": lambda x: -_reduced("max", -x),
    "any": lambda x: _reduced("max", truth(x)) > 0,
    "all": lambda x: negation(_reduced("max", negation(x))),
    "var": _variance,
    "std": lambda x, correction=0: sqrt(_variance(x, correction)),
    "norm": _length,
    "logsumexp": _logsumexp,
}


def statistic(name: str, x: Tensor, axis: Along, keep: bool, *settings: float) -> Tensor:
    """Reduces each row to one number. Without `keep`, the row's axis is dropped."""
    x.require_row(axis)
    result = _STATISTICS[name](x, *settings)
    return result if keep else shapes.squeeze(result, axis)


def softmax(x: Tensor, axis: Along) -> Tensor:
    powers = exp(x - statistic("max", x, axis, True))
    return powers / _reduced("sum", powers)


def log_softmax(x: Tensor, axis: Along) -> Tensor:
    shifted = x - statistic("max", x, axis, True)
    return shifted - log(_reduced("sum", exp(shifted)))


def affine(x: Tensor, scale: Operand | None, bias: Operand | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def normalize(x: Tensor, axis: Along, kind: str, eps: float) -> Tensor:
    x.require_row(axis)
    return x.holding(make_norm(x.terms, x.term, kind, float(eps)))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Translates a @ b, where a constant stands right of tokens in rows, or left of tokens in columns."""
    if a.is_constant == b.is_constant:
        both = "constants; fold them first" if a.is_constant else f"computed values, which {MIXES_TOKENS}"
        raise NotRowwise(f"multiplies two {both}")
    x, weights, axis = (b, a.constant, -2) if a.is_constant else (a, b.constant, -1)
    if (x.rank or 2) < 2 or (ROW if x.axes is None and axis == -1 else x.axes and x.axes[axis]) is not ROW:
        raise NotRowwise(f"{MIXES_TOKENS}: the product sums over them")
    if len(weights.shape) == 1:
        return shapes.squeeze(product(x, weights.view(lambda values: values[None])), axis)
    return product(x, weights if a.is_constant else weights.transposed)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Translates a product with a matrix, or a product channel by channel that may then be summed."""
    left, arrow, wanted = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        wanted = "".join(sorted(c for c in set(left) - {","} if c == "." or left.count(c) == 1))
    (letters, x), *others = sorted(
        zip(left.split(","), operands, strict=True), key=lambda p: p[1].is_constant
    )
    row, tokens = letters[-1], letters[:-1]
    if not x.is_rows or row == "." or len(set(letters)) < len(letters):
        raise NotRowwise("has an equation whose last letter is not a token's channels")
    if "." not in letters and x.rank not in (None, len(letters)):
        raise ValueError(f"{letters!r} does not name {x.rank} axes")
    for other, operand in others:
        if other == (row if operand.is_constant else letters):
            x = x * operand
        elif operand.is_constant and len(other) == 2 and row in other and row not in wanted:
            matrix = operand.constant if other[1] == row else operand.constant.transposed
            x, row = product(x, matrix), other.replace(row, "")
            letters = tokens + row
        else:
            raise NotRowwise(f"{MIXES_TOKENS}, or is no plain product")
    if wanted not in (tokens, letters) or not row or row in tokens:
        raise NotRowwise(f"{MIXES_TOKENS}, or changes the order of the axes")
    return shapes.copied(x) if wanted == letters else statistic("sum", x, -1, False)
