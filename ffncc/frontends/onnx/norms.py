"""Recognises LayerNorm and RMSNorm from their arithmetic, while the terms are being made."""

import math

from ffncc.frontends.onnx.terms import Term, Terms, as_written
from ffncc_backends.onnx.lower import NORM_CEILING

_DEEPEST_PRODUCT = 4

Factors = list[tuple[Term, float]]


def _factors(
    term: Term, keep: Term | None = None, power: float = 1, depth: int = _DEEPEST_PRODUCT
) -> Factors:
    """`term` as a product of powers, with `keep` left whole."""
    if term is keep or not depth:
        return [(term, power)]
    match term.op, term.args:
        case "Mul" | "Div", (a, b):
            sign = 1 if term.op == "Mul" else -1
            return _factors(a, keep, power, depth - 1) + _factors(b, keep, sign * power, depth - 1)
        case "Reciprocal", (a,):
            return _factors(a, keep, -power, depth - 1)
        case "Sqrt", (a,):
            return [(a, power / 2)]
        case "Pow", (a, b) if b.scalar in (0.5, -0.5):
            return [(a, power * (b.scalar or 0))]
    return [] if term.scalar == 1 else [(term, power)]


def _unsquared(term: Term) -> Term | None:
    match term.op, term.args:
        case "Mul", (a, b) if a is b:
            return a
        case "Pow", (a, b) if b.scalar == 2:
            return a
    return None


def _is_mean_of(mean: Term | None, x: Term) -> bool:
    return mean is not None and mean.op == "Mean" and mean.args[0] is x


def _deviations(terms: Terms, variance: Term) -> Term | None:
    """The rows whose mean square is `variance`."""
    if variance.op == "Mean":
        return _unsquared(variance.args[0])
    floored = [a for a, zero in variance.pairs("Max") if zero.scalar == 0]
    moments = floored[0] if floored else variance
    if moments.op == "Sub" and moments.args[0].op == "Mean":  # mean(x²) - mean(x)²
        x, mean = _unsquared(moments.args[0].args[0]), _unsquared(moments.args[1])
        if x and mean and _is_mean_of(mean, x):
            return terms.make("Sub", x, mean)
    return None


def _without_shrinking(x: Term) -> Term:
    """x from x * (c / max(max|x|, c)), with which ffncc's exports keep squares from overflowing."""
    for rows, factor in x.pairs("Mul"):
        if factor.op == "Div" and (ceiling := factor.args[0].scalar) and NORM_CEILING <= ceiling < math.inf:
            for peak, floor in factor.args[1].pairs("Max"):
                size = peak.args[0] if peak.op == "Peak" else peak
                if floor.scalar == ceiling and size is not peak and size.op == "Abs" and size.args[0] is rows:
                    return rows
    return x


def make_norm(terms: Terms, x: Term, kind: str, eps: float) -> Term:
    # A factor that shrinks only rows past the ceiling changes nothing in a norm whose eps is below it.
    x = _without_shrinking(x) if eps < NORM_CEILING else x
    if x.op == "Sub" and _is_mean_of(x.args[1], x.args[0]):
        x, kind = x.args[0], "layer"
    return terms.make("Norm", x, detail=(kind, as_written(eps)), width=x.width)


def _as_norm(terms: Terms, product: Term) -> Term | None:
    """deviations / sqrt(variance + eps), times any constants, in any order."""
    for root in (term for term, power in _factors(product) if power == -0.5):
        sums = [(variance, eps.scalar) for variance, eps in root.pairs("Add") if eps.scalar is not None]
        variance, eps = sums[0] if sums else (root, 0.0)
        if deviations := _deviations(terms, variance):
            factors = _factors(product, deviations)
            variables = [factor for factor in factors if not factor[0].is_constant]
            scales = [factor for factor in factors if factor[0].is_constant]
            whole = len(variables) == 2 and set(variables) == {(deviations, 1), (root, -0.5)}
            if whole and all(abs(power) == 1 for _, power in scales):
                norm = make_norm(terms, deviations, "rms", eps)
                for scale, power in scales:
                    norm = terms.make("Mul" if power == 1 else "Div", norm, scale)
                return norm
    return None


def _as_folded_norm(terms: Terms, total: Term) -> Term | None:
    """x * k + (bias - mean(x) * k), as TensorFlow writes it."""
    for scaled, shift in total.pairs("Add"):
        if shift.op == "Sub" and shift.args[0].is_constant:
            for x, k in scaled.pairs("Mul"):
                for mean, same in shift.args[1].pairs("Mul"):
                    if same is k and _is_mean_of(mean, x):
                        norm = _as_norm(terms, terms.make("Mul", terms.make("Sub", x, mean), k))
                        return norm and terms.make("Add", norm, shift.args[0])
    return None


def _as_mean(terms: Terms, product: Term) -> Term | None:
    """sum(x) / width."""
    for total, by in [product.args] if product.op == "Div" else product.pairs("Mul"):
        if total.op == "Sum" and (width := total.args[0].width) and by.scalar is not None:
            expected = width if product.op == "Div" else 1 / width
            if math.isclose(by.scalar, expected, rel_tol=1e-7):
                return terms.make("Mean", *total.args, width=1)
    return None


def recognize(terms: Terms, term: Term) -> Term:
    """`term` in terms of Norm or Mean if it completes one, or else itself."""
    if term.op in ("Mul", "Div"):
        return _as_norm(terms, term) or _as_mean(terms, term) or term
    return _as_folded_norm(terms, term) or term
