"""The scalar functions of pointwise nodes, on vectors, with no maths library to call.

Those that need a series are computed in float64, where no cancellation reaches float32's last bit.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, intrinsic, let
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors

_ROUNDER = 1.5 * 2**52  # Adding this leaves a number's nearest integer in the low bits.
_NEAR_ZERO = 1e-4  # Below this, three terms of a series are exact enough.
_ERFC_END = 10.5  # erfc is 0 in float32 from here on.
# A float32 times a number of this many bits is exact in float64.
_PART_BITS = 28
# 1/π as a sum of such numbers. It has enough of them to leave 60 bits of the largest float32's phase.
_INVERSE_PI = [
    part * 2.0 ** (-_PART_BITS * place)
    for place, part in enumerate(
        (0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F), start=1
    )
]
_WIDEST_RATIO_BITS = 277  # The largest float32 is under 2^128, and the smallest is 2^-149.


@functools.cache
def _erfc_fit() -> list[float]:
    """Fits erfc(t) exp(t²) by a polynomial in 2 / (2 + t), and gives it from the highest power down."""

    def scaled(points: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(t) * math.exp(t * t) for t in 2 / points - 2])

    fit = np.polynomial.Chebyshev.interpolate(scaled, 14, [2 / (2 + _ERFC_END), 1])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]))


class _Doubles:
    """Functions on vectors of float64 that hold float32 numbers."""

    def __init__(self, v: Vectors) -> None:
        self.v, self.longs = v, f"int64x{v.lanes}"

    def number(self, value: float) -> Expr:
        return self.v.splat(T.FloatImm("float64", value))

    def long(self, value: int) -> Expr:
        return self.v.splat(T.int64(value))

    def pick(self, condition: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
        a, b = (self.number(each) if isinstance(each, int | float) else each for each in (then, otherwise))
        return let(T.Select(condition, a, b))

    def below(self, x: Expr, limit: float) -> Expr:
        return T.LT(x, self.number(limit))

    def equals(self, x: Expr, value: float) -> Expr:
        return T.EQ(x, self.number(value))

    def abs(self, x: Expr) -> Expr:
        return intrinsic(self.v.doubles, "fabs", x)

    def signed_as(self, x: Expr, sign: Expr) -> Expr:
        return intrinsic(self.v.doubles, "copysign", x, sign)

    def series(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        """Evaluates a polynomial, given from the highest power down."""
        x, total = let(x), self.number(coefficients[0])
        for coefficient in coefficients[1:]:
            total = self.v.fma(total, x, self.number(coefficient))
        return total

    def nearest(self, x: Expr) -> tuple[Expr, Expr]:
        """The nearest integer as a number, and as low bits. For |x| below 2^51."""
        shifted = let(x + self.number(_ROUNDER))
        return let(shifted - self.number(_ROUNDER)), T.reinterpret(self.longs, shifted)

    def exp(self, x: Expr) -> Expr:
        x = let(T.Max(self.number(-700), T.Min(self.number(700), x)))
        power, bits = self.nearest(x * self.number(1 / math.log(2)))
        rest = self.series(
            x - power * self.number(math.log(2)), [1 / math.factorial(k) for k in range(11, -1, -1)]
        )
        return let(rest * T.reinterpret(self.v.doubles, bits + self.long(1023) << self.long(52)))

    def expm1(self, x: Expr) -> Expr:
        near = x * self.series(x, [1 / 6, 1 / 2, 1])
        return self.pick(self.below(self.abs(x), _NEAR_ZERO), near, self.exp(x) - self.number(1))

    def log(self, x: Expr) -> Expr:
        """The logarithm of x = m 2^e with m within √2 of 1, by log m = 2 atanh((m − 1) / (m + 1))."""
        bits = let(T.reinterpret(self.longs, x))
        power = let(bits - self.long(int(np.float64(0.5**0.5).view(np.int64))) >> self.long(52))
        mantissa = let(T.reinterpret(self.v.doubles, bits - (power << self.long(52))))
        ratio = let((mantissa - self.number(1)) / (mantissa + self.number(1)))
        whole = T.Cast(self.v.doubles, T.Cast(self.v.ints, power)) * self.number(math.log(2))
        y = whole + ratio * self.series(ratio * ratio, [2 / k for k in range(15, 0, -2)])
        y = self.pick(self.below(x, math.inf), y, x)
        return self.pick(self.equals(x, 0), -math.inf, self.pick(self.below(x, 0), math.nan, y))

    def log1p(self, x: Expr) -> Expr:
        near = x * self.series(x, [1 / 3, -1 / 2, 1])
        return self.pick(self.below(self.abs(x), _NEAR_ZERO), near, self.log(let(x + self.number(1))))

    def log2(self, x: Expr) -> Expr:
        return self.log(x) * self.number(1 / math.log(2))

    def log10(self, x: Expr) -> Expr:
        return self.log(x) * self.number(1 / math.log(10))

    def cbrt(self, x: Expr) -> Expr:
        return self.signed_as(self.exp(self.log(self.abs(x)) * self.number(1 / 3)), x)

    def hypot(self, a: Expr, b: Expr) -> Expr:
        infinite = T.Or(self.equals(self.abs(a), math.inf), self.equals(self.abs(b), math.inf))
        return self.pick(infinite, math.inf, intrinsic(self.v.doubles, "sqrt", a * a + b * b))

    def fmod(self, a: Expr, b: Expr) -> Expr:
        """The remainder by long division, `_PART_BITS` of the quotient at a time, so each step is exact."""
        rest, divisor = self.abs(a), let(T.Min(self.number(1e60), self.abs(b)))  # 0 × inf would be NaN.
        inverse = let(self.number(1) / divisor)
        for shift in reversed(range(0, _WIDEST_RATIO_BITS, _PART_BITS)):
            digits, _ = self.nearest(rest * inverse * self.number(2.0**-shift))
            rest = let(rest - digits * divisor * self.number(2.0**shift))
        return self.signed_as(self.pick(self.below(rest, 0), rest + divisor, rest), a)

    def power(self, a: Expr, b: Expr) -> Expr:
        size = self.abs(a)
        y = self.pick(
            T.Or(self.equals(b, 0), T.And(self.equals(size, 1), T.EQ(b, b))), 1, self.exp(b * self.log(size))
        )
        rounded, bits = self.nearest(T.Max(self.number(-(2.0**30)), T.Min(self.number(2.0**30), b)))
        whole = T.Or(T.EQ(rounded, b), T.LT(self.number(2**30), self.abs(b)))
        odd = T.And(whole, T.EQ(bits & self.long(1), self.long(1)))
        no_root = T.And(T.Not(whole), T.And(self.below(a, 0), self.below(size, math.inf)))
        return self.pick(
            self.equals(a, 1), 1, self.pick(no_root, math.nan, self.pick(odd, self.signed_as(y, a), y))
        )

    def _tail(self, x: Expr) -> Expr:
        """The function erfc(|x|)."""
        size = let(T.Min(self.number(_ERFC_END), self.abs(x)))
        ratio = self.series(self.number(2) / (size + self.number(2)), _erfc_fit())
        return let(ratio * self.exp(T.Sub(self.number(0), size * size)))

    def erfc(self, x: Expr) -> Expr:
        tail = self._tail(x)
        return self.pick(self.below(x, 0), self.number(2) - tail, tail)

    def erf(self, x: Expr) -> Expr:
        near = x * self.series(x * x, [c * 2 / math.sqrt(math.pi) for c in (-1 / 42, 1 / 10, -1 / 3, 1)])
        return self.pick(
            self.below(self.abs(x), 0.1), near, self.signed_as(self.number(1) - self._tail(x), x)
        )

    def _sine(self, size: Expr, phase: float, sign: Expr) -> Expr:
        """The function sin(size + phase π), negated where the top bit of `sign` is set.

        Whole half turns are dropped from each exact part of size / π; Payne and Hanek 1983.
        """
        rest, even = self.number(phase), 2.0**53  # Every float64 from there on is even.
        for part in _INVERSE_PI:
            angle = let(size * self.number(part))
            whole = self.pick(
                self.below(angle, even), let(angle + self.number(even)) - self.number(even), angle
            )
            rest = let(rest + (angle - whole))
            half_turns, bits = self.nearest(rest)
            rest, sign = let(rest - half_turns), let(sign ^ (bits << self.long(63)))
        rest = let(rest * self.number(math.pi))
        y = rest * self.series(
            rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1)]
        )
        return T.reinterpret(self.v.doubles, T.reinterpret(self.longs, y) ^ sign)

    def sin(self, x: Expr) -> Expr:
        return self._sine(self.abs(x), 0, T.reinterpret(self.longs, self.signed_as(self.number(0), x)))

    def cos(self, x: Expr) -> Expr:
        return self._sine(self.abs(x), 0.5, self.long(0))

    def atan(self, x: Expr) -> Expr:
        """The arctangent, by a series after the angle is halved three times to a tangent under 0.2."""
        t = let(T.Max(self.number(-1e30), T.Min(self.number(1e30), x)))
        for _ in range(3):
            t = let(
                t / (self.number(1) + intrinsic(self.v.doubles, "sqrt", self.v.fma(t, t, self.number(1))))
            )
        return let(t * self.series(t * t, [8 * (-1) ** k / (2 * k + 1) for k in range(6, -1, -1)]))


def _round(v: Vectors, x: Expr) -> Expr:
    size, whole = v.abs(x), v.constant(2.0**23)  # From there on, every float32 is whole.
    rounded = intrinsic(v.floats, "copysign", let(size + whole) - whole, x)
    return let(T.Select(T.LT(size, whole), rounded, x))


def _truth(v: Vectors, condition: Expr) -> Expr:
    return T.Select(condition, v.constant(1), v.constant(0))


def _floor(v: Vectors, x: Expr) -> Expr:
    rounded = _round(v, x)
    return rounded - _truth(v, T.LT(x, rounded))


_SINGLES: dict[str, Callable[..., Expr]] = {
    "add": lambda v, a, b: T.Add(a, b),
    "subtract": lambda v, a, b: T.Sub(a, b),
    "multiply": lambda v, a, b: T.Mul(a, b),
    "divide": lambda v, a, b: T.Div(a, b),
    "maximum": Vectors.maximum,
    "minimum": lambda v, a, b: T.Select(T.EQ(a, a), T.Min(a, b), a),
    "less": lambda v, a, b: _truth(v, T.LT(a, b)),
    "less_equal": lambda v, a, b: _truth(v, T.LE(a, b)),
    "equal": lambda v, a, b: _truth(v, T.EQ(a, b)),
    "isnan": lambda v, x: _truth(v, T.Not(T.EQ(x, x))),
    "where": lambda v, condition, a, b: T.Select(T.EQ(condition, v.constant(0)), b, a),
    "abs": Vectors.abs,
    "sqrt": lambda v, x: intrinsic(v.floats, "sqrt", x),
    "floor": _floor,
    "round": _round,
}


def compute_scalar(v: Vectors, function: str, *operands: Expr) -> Expr:
    """Emits one of `SCALARS`: a row of `_SINGLES`, or the method of `_Doubles` with its name."""
    if function in _SINGLES:
        return _SINGLES[function](v, *operands)
    return T.Cast(v.floats, getattr(_Doubles(v), function)(*(let(T.Cast(v.doubles, x)) for x in operands)))
