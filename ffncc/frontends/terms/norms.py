"""Recognises LayerNorm and RMSNorm by their algebra: rows / sqrt(mean(rows²) + eps), in any arrangement."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ffncc.frontends.terms.language import ActivationKind, Term
from ffncc.frontends.terms.products import factors

if TYPE_CHECKING:
    from ffncc.frontends.terms.builder import Terms

_SAME_NUMBER = 2e-7  # 1 / width or its root, rounded to float32
_DEEPEST = 6
# Beside the squares of a row with a number this large, an eps that is no larger is nothing.
_HUGE = 2.0**40


class _MeanSquare(NamedTuple):
    """An expression of the form factor * mean(rows²) + offset."""

    rows: Term
    factor: float = 1
    offset: float = 0


def _unsquared(terms: "Terms", term: Term) -> Term | None:
    if term.op == "activation" and term.detail.function == "relu2":
        return terms.apply("activation", *term.args, detail=ActivationKind("relu"))
    return term.args[0] if term.op == "multiply" and term.args[0] is term.args[1] else None


def _is_mean_of(mean: Term | None, x: Term) -> bool:
    return mean is not None and mean.op == "mean" and mean.args[0] is x


def _uncentred(term: Term) -> Term | None:
    """The x of a term x - mean(x)."""
    return term.args[0] if term.op == "subtract" and _is_mean_of(term.args[1], term.args[0]) else None


def _mean_square(terms: "Terms", term: Term, depth: int = _DEEPEST) -> _MeanSquare | None:
    def scaled(inner: Term, factor: float = 1, offset: float = 0) -> _MeanSquare | None:
        found = _mean_square(terms, inner, depth - 1) if depth else None
        return found and _MeanSquare(found.rows, found.factor * factor, found.offset * factor + offset)

    if term.op in ("mean", "sum") and (rows := _unsquared(terms, term.args[0])):
        once = _uncentred(rows)
        rows = once if once and _uncentred(once) else rows  # To centre twice is to centre once.
        count = 1 if term.op == "mean" else rows.width
        return _MeanSquare(rows, count) if count else None
    if pair := term.with_number("add"):
        return scaled(pair[0], offset=pair[1])
    if pair := term.with_number("multiply"):
        return scaled(*pair)
    if term.op == "divide" and (divisor := term.args[1].number):
        return scaled(term.args[0], 1 / divisor)
    if (root := _unsquared(terms, term)) and root.op == "sqrt":
        return scaled(root.args[0])
    if term.op == "activation" and term.detail.function == "relu":  # Moments may round to below zero.
        found = scaled(term.args[0])
        return found if found and found.factor >= 0 and found.offset >= 0 else None
    if term.op == "subtract" and term.args[0].op == "mean":  # mean(x²) - mean(x)²
        x, mean = _unsquared(terms, term.args[0].args[0]), _unsquared(terms, term.args[1])
        if x and mean and _is_mean_of(mean, x):
            return _MeanSquare(terms.make("subtract", x, mean))
    return None


def _without_shrinking(x: Term) -> Term:
    """The x of a term x * (c / max(max|x|, c)), by which exports keep huge rows from overflowing."""
    for rows, factor in x.pairs("multiply"):
        if factor.op == "divide" and (ceiling := factor.args[0].number) and _HUGE <= ceiling < math.inf:
            for peak, floor in factor.args[1].pairs("maximum"):
                size = peak.args[0] if peak.op == "max" else peak
                if floor.number == ceiling and size is not peak and size.op == "abs" and size.args[0] is rows:
                    return rows
    return x


def make_norm(terms: "Terms", x: Term, kind: str, eps: float) -> Term:
    x = _without_shrinking(x) if eps < _HUGE else x
    if uncentred := _uncentred(x):
        x, kind = uncentred, "layer"
    narrow = np.float32(eps)
    written = float(str(narrow)) if float(narrow) == eps else eps  # 1e-05, and not 9.999999747e-06
    return terms.make("norm", x, detail=(kind, written), width=x.width)


def _as_norm(terms: "Terms", product: Term) -> Term | None:
    """Rewrites a product as a norm, if its numbers cancel. Its vectors become the norm's scale."""
    for root in (term for term, power in factors(product, roots=True) if power == -0.5):
        found = _mean_square(terms, root)
        if not found or not (found.factor > 0 and 0 <= found.offset / found.factor < math.inf):
            continue
        parts = factors(product, found.rows, roots=True)
        variables = [part for part in parts if not part[0].is_constant]
        constants = [part for part in parts if part[0].is_constant]
        vectors = [part for part in constants if part[0].number is None]
        if len(variables) != 2 or set(variables) != {(found.rows, 1), (root, -0.5)}:
            continue
        number = np.prod([np.float64(c.number) ** power for c, power in constants if c.number is not None])
        if math.isclose(number, math.sqrt(found.factor), rel_tol=_SAME_NUMBER):
            scales = vectors
        elif found.factor == 1:
            scales = constants
        else:
            continue
        if all(abs(power) == 1 for _, power in scales):
            norm = make_norm(terms, found.rows, "rms", found.offset / found.factor)
            for scale, power in scales:
                norm = terms.make("multiply" if power == 1 else "divide", norm, scale)
            return norm
    return None


def _as_folded_norm(terms: "Terms", total: Term) -> Term | None:
    """Rewrites x * k + (bias - mean(x) * k), which TensorFlow writes, as a norm."""
    for scaled, shift in total.pairs("add"):
        if shift.op == "subtract" and shift.args[0].is_constant:
            for x, k in scaled.pairs("multiply"):
                for mean, same in shift.args[1].pairs("multiply"):
                    if same is k and _is_mean_of(mean, x):
                        norm = _as_norm(terms, terms.make("multiply", terms.make("subtract", x, mean), k))
                        return norm and terms.make("add", norm, shift.args[0])
    return None


def _as_mean(terms: "Terms", product: Term) -> Term | None:
    """Rewrites sum(x) / width as a mean."""
    for total, by in [product.args] if product.op == "divide" else product.pairs("multiply"):
        if total.op == "sum" and (width := total.args[0].width) and by.number is not None:
            expected = width if product.op == "divide" else 1 / width
            if math.isclose(by.number, expected, rel_tol=_SAME_NUMBER):
                return terms.make("mean", *total.args, width=1)
    return None


def match_norm(terms: "Terms", term: Term) -> Term | None:
    """Rewrites `term` as a norm or a mean, if it completes one."""
    if term.op in ("multiply", "divide"):
        return _as_norm(terms, term) or _as_mean(terms, term)
    return _as_folded_norm(terms, term)
