"""Makes terms: the same object for the same expression, and a named one for an activation or a norm."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ffncc.frontends.terms.activations import ActivationMatcher, values_at
from ffncc.frontends.terms.constants import Constant
from ffncc.frontends.terms.language import ELEMENTWISE, NotRowwise, Term, compute
from ffncc.frontends.terms.norms import match_norm
from ffncc.frontends.terms.products import Factors, factors
from ffncc.ir import Array

# The second argument that leaves the first as it is.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_NEUTRAL_EITHER_SIDE = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}
MAX_RUNS = 64  # Each run of channels is a node, and a loop in the kernel.


class Terms:
    """Makes the terms of one function or model, simplifies them, and names their activations and norms.

    Set `origin` before each operation. A term that is made twice is one object, with the first origin.
    """

    def __init__(self) -> None:
        self.origin = ""
        self._made: dict[Hashable, Term] = {}
        self._numbers: dict[str, Term] = {}
        self._recognized: dict[Term, Term] = {}
        self._activations = ActivationMatcher()

    def make(self, op: str, *args: Term, detail: Hashable = None, width: int | None = None) -> Term:
        """Makes a term exactly as it is given."""
        if (op, args, detail) not in self._made:
            width = _common_width(args) if op in ELEMENTWISE else width
            depth = max((arg.depth + 1 for arg in args), default=0)
            self._made[op, args, detail] = Term(op, args, detail, self.origin, width, depth)
        return self._made[op, args, detail]

    def constant(self, constant: Constant) -> Term:
        return self.make("constant", detail=constant, width=constant.shape[-1] if constant.shape else 1)

    def number(self, value: float) -> Term:
        key = float(value).hex()
        if key not in self._numbers:
            self._numbers[key] = self.constant(Constant.of("", np.array(value, np.float64)))
        return self._numbers[key]

    def broadcast(self, x: Term, width: int | None) -> Term:
        """Makes rows of `width` from `x`, if it is a constant or one number for each token."""
        x = x.args[0] if x.op == "broadcast" else x
        if x.width == width and not x.is_constant:
            return x
        if width is None:
            raise NotRowwise("fills rows of unknown length")
        return self.make("broadcast", x, detail=width, width=width)

    def apply(self, op: str, *args: Term, detail: Hashable = None) -> Term:
        """Makes one of ELEMENTWISE, in its simplest form."""
        if any(arg.op == "broadcast" for arg in args):
            inner = (arg.args[0] if arg.op == "broadcast" else arg for arg in args)
            return self.broadcast(self.apply(op, *inner, detail=detail), _common_width(args))
        with np.errstate(all="ignore"):  # Constants and lookalikes may overflow.
            if all(arg.is_constant for arg in args):
                return self.constant(self._folded(op, detail, args))
            term = self.make(op, *args, detail=detail)
            if term not in self._recognized:
                found = self._simplified(term) or match_norm(self, term) or self._activation(term)
                self._recognized[term] = found or self._gated(term) or term
            return self._recognized[term]

    def fold(self, op: str, detail: Hashable, constants: Sequence[Constant]) -> Array:
        arrays = (constant.load() for constant in constants)
        return compute(op, detail, *(a if a.dtype.kind in "iu" else a.astype(np.float64) for a in arrays))

    def _folded(self, op: str, detail: Hashable, args: Sequence[Term]) -> Constant:
        constants = [arg.detail for arg in args]
        values = self.fold(op, detail, constants)
        largest = max(constants, key=lambda constant: (constant.size, bool(constant.name)))
        adds_one = op == "add" and any(arg.number == 1 for arg in args) and largest.size > 1
        return Constant.of(largest.name, values, largest if adds_one else None)

    def _simplified(self, term: Term) -> Term | None:
        if (pair := term.with_number(term.op) if term.op in _NEUTRAL_EITHER_SIDE else None) and (
            pair[1] == _NEUTRAL_EITHER_SIDE[term.op]
        ):
            return pair[0]
        if term.op in _NEUTRAL and term.args[1].number == _NEUTRAL[term.op]:
            return term.args[0]
        if term.op == "power":
            return self._power(term.args[0], term.args[1].number)
        # A bias goes next to its matmul, before the skip. One that is added to a computed skip is that one's.
        for inner, last in term.pairs("add"):
            for first, skip in inner.pairs("add"):
                product, bias = (last, first) if skip.op == "input" and first.is_constant else (first, last)
                is_bias = bias.is_constant and bias.number is None
                if is_bias and product.op == "matmul" and skip.op not in ("constant", "matmul"):
                    return self.make("add", self.make("add", product, bias), skip)
        return None

    def _power(self, x: Term, exponent: float | None) -> Term | None:
        """Rewrites a power as the cheaper steps in which activations and norms are recognised."""
        if exponent == -1 or (exponent == -0.5 and x.width == 1):
            return self.apply("divide", self.number(1), self.apply("power", x, self.number(-exponent)))
        if exponent in (2, 3, 4):
            square = self.apply("multiply", x, x)
            return square if exponent == 2 else self.apply("multiply", square, x if exponent == 3 else square)
        return self.apply("sqrt", x) if exponent == 0.5 else None

    def _activation(self, term: Term) -> Term | None:
        """Rewrites a term as the named activation that has its values, if there is one."""
        if not (found := self._activations.match(term)):
            return None
        x, named = found
        result = self._followed("activation", x, detail=named)
        # An activation keeps a NaN. A spelling that selects, as where(x > 0, x, 0) does, may hide it.
        if not math.isnan(at_nan := values_at(term, x, np.array([math.nan])).item()):
            result = self._followed("where", self._followed("isnan", x), self.number(at_nan), result)
        return result

    def _followed(self, op: str, *args: Term, detail: Hashable = None) -> Term:
        """Makes a term as it is given, and lets it become a part of a larger activation."""
        term = self.make(op, *args, detail=detail)
        self._activations.follow(term)
        return term

    def _gated(self, term: Term) -> Term | None:
        """Names an activation whose factors are mixed with others, as in up * gate * sigmoid(gate)."""
        if term.op not in ("multiply", "divide") or term.args[0] is term.args[1]:
            return None
        parts = factors(term)
        numbers = [part for part in parts if part[0].number is not None]
        groups: defaultdict[Term, Factors] = defaultdict(list)
        for part in parts:
            if not part[0].is_constant:
                groups[self._activations.variable(part[0])].append(part)
        for group in (group for group in groups.values() if len(groups) > 1 and len(group) > 1):
            for chosen in (group, group + numbers)[: 1 + bool(numbers)]:
                if named := self._activation(self._product(self.number(1), chosen)):
                    return self._product(named, [part for part in parts if part not in chosen])
        return None

    def _product(self, start: Term, parts: Factors) -> Term:
        for factor, power in parts:
            start = self._followed("multiply" if power == 1 else "divide", start, factor)
        return start

    def slice(self, x: Term, channels: range) -> Term:
        if not channels:
            raise NotRowwise("takes no channel of its row")
        if channels == range(x.width or 0):
            return x
        if x.op == "slice":
            step = x.detail.step * channels.step
            first = x.detail[channels.start]
            x, channels = x.args[0], range(first, first + step * len(channels), step)
            return self.slice(x, channels)
        if x.op == "broadcast" and x.args[0].width == 1:
            return self.broadcast(x, len(channels))
        tight = range(channels[0], channels[-1] + (1 if channels.step > 0 else -1), channels.step)
        return self.make("slice", x, detail=tight, width=len(channels))

    def concat(self, parts: Sequence[Term]) -> Term:
        widths = [part.width or 0 for part in parts]
        return (
            parts[0]
            if len(parts) == 1
            else self.make("concat", *parts, width=sum(widths) * all(widths) or None)
        )

    def gather(self, picks: Sequence[tuple[Term, int]]) -> Term:
        """Makes the row that has, in each place, one channel of one term."""
        parts = []
        for source, group in itertools.groupby(picks, lambda pick: pick[0]):
            channels = [channel for _, channel in group]
            start = 0
            while start < len(channels):
                step = channels[start + 1] - channels[start] if start + 1 < len(channels) else 1
                stop = start + 1
                while stop < len(channels) and channels[stop] - channels[stop - 1] == step:
                    stop += 1
                run = range(channels[start], channels[stop - 1] + (step or 1), step or 1)
                parts.append(self.broadcast(self.slice(source, run), stop - start))
                start = stop
            if len(parts) > MAX_RUNS:
                raise NotRowwise(f"puts a row together from over {MAX_RUNS} pieces; reorder a matrix instead")
        if not parts:
            raise NotRowwise("takes no channel of its row")
        return self.concat(parts)


def _common_width(args: Sequence[Term]) -> int | None:
    widths = {arg.width for arg in args} - {1}
    if len(known := sorted(filter(None, widths))) > 1 or 0 in widths:
        raise NotRowwise(f"joins rows of widths {' and '.join(map(str, known))}, which must agree")
    return known[0] if known else None if widths else 1
