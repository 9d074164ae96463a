"""Finds a model's feed-forward sublayers, whatever their operators, so that each keeps its number.

One begins where a matmul's input comes from other matmuls through something nonlinear, with no attention
on the way. It ends where that result is added to what it was computed from, or else where it has the
width of its input again.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ffncc.frontends.terms import Term, between
from ffncc.frontends.terms.language import ELEMENTWISE

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_MIXERS = ("Attention", "Attn", "GRU", "LSTM", "RNN", "Scan")
_LINEAR = ("add", "subtract", "multiply", "divide")
# Declined nodes of these kinds are no activation.
_PASSIVE = {"Add", "Sub", "Mul", "Div", "Sum", "Cast", "CastLike", "Dropout", "Concat", "Expand", "Flatten"}
_PASSIVE |= {"Gather", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}

# These bound the search from one matmul, which keeps the whole of it linear in the model's size.
_MOST_UPS, _MOST_PRODUCTS, _MOST_TERMS = 32, 16, 256


@dataclass(frozen=True)
class Sublayer:
    """Where one feed-forward sublayer lies among a model's terms.

    It reads `x`, and its first matmuls read `hidden`. `end` is its result: the sum with `skip`, if there is
    one. The skip is `x` itself for a residual sublayer, `x` plus attention for a parallel one, and anything
    else for a stray one. A bare one has no skip.
    """

    x: Term
    hidden: Term
    end: Term
    kind: Literal["residual", "parallel", "stray", "bare"]
    skip: Term | None = None


@dataclass(frozen=True)
class _Upstream:
    """What lies on the way back from a term to the nearest matmuls, `ups`.

    `ups` is None if that way leads past attention. `stage` counts the attention calls before the term.
    `nonlinear` and `foreign` say that the way has a nonlinear operator, or one from outside the standard
    domain.
    """

    stage: int = 0
    ups: frozenset[Term] | None = frozenset()
    nonlinear: bool = False
    foreign: bool = False


def is_affine(term: Term, *ops: str) -> bool:
    """Whether a term adds a constant, or multiplies by one."""
    is_inverse = term.op == "divide" and term.args[0].is_constant
    return term.op in (ops or _LINEAR) and len(term.operands) == 1 and not is_inverse


def is_nonlinear(term: Term) -> bool:
    if term.op == "opaque":
        return term.operator not in _PASSIVE and "Norm" not in term.operator
    return term.op in (*ELEMENTWISE, "max") and not is_affine(term) and term.op not in ("add", "subtract")


def _is_matrix(term: Term) -> bool:
    return term.is_constant and sum(size > 1 for size in term.detail.shape) > 1


class SublayerFinder:
    """Searches a model's terms for its feed-forward sublayers, and lists them in order in `found`.

    Each search stops at attention and at a fixed size, which a graph library's searches would not.
    """

    def __init__(self, outputs: Iterable[Term]) -> None:
        self.terms = list(between(outputs))
        self.places = {term: place for place, term in enumerate(self.terms)}
        self.readers: defaultdict[Term, list[Term]] = defaultdict(list)
        # Only for terms that depend on the numbers in an input, and not just on its shape.
        self._upstream: dict[Term, _Upstream] = {}
        self._matrices: dict[Term, int] = {}
        for term in self.terms:
            for operand in dict.fromkeys(term.operands):
                self.readers[operand].append(term)
            self._matrices[term] = self._count_matrices(term)
            if self._operands(term) or term.operator in ("input", "Input"):
                self._upstream[term] = self._upstream_of(term)
        self._taken: set[Term] = set()
        self.found = list(self._find())

    def _operands(self, term: Term) -> list[Term]:
        return [operand for operand in dict.fromkeys(term.args) if operand in self._upstream]

    def _count_matrices(self, term: Term) -> int:
        """How many constant matrices a product reads, or an unfolded constant is made of."""
        if term.op != "opaque" or (self._operands(term) and term.operator in _PASSIVE):
            return term.op == "matmul"
        return sum(
            _is_matrix(a) or (a not in self._upstream and self._matrices.get(a, 0) > 0) for a in term.args
        )

    def is_product(self, term: Term) -> bool:
        return self._matrices[term] > 0 and bool(self._operands(term)) and not self._is_attention(term)

    def _is_attention(self, term: Term) -> bool:
        operator, pairs = term.operator, sum(arg in self._upstream for arg in term.args) > 1
        return any(word in operator for word in (*_MIXERS, *(_PRODUCTS if pairs else ())))

    def _is_sum(self, term: Term) -> bool:
        adds = term.operator in ("add", "subtract", "Add", "Sub", "Sum") or "Skip" in term.operator
        return adds and len(self._operands(term)) > 1

    def _upstream_of(self, term: Term) -> _Upstream:
        pasts = [self._upstream[operand] for operand in self._operands(term)]
        stage, foreign = max((past.stage for past in pasts), default=0), "." in term.operator
        if self._is_attention(term):
            return _Upstream(stage + 1, None)
        if self.is_product(term):
            return _Upstream(stage, frozenset([term]), foreign)
        # A sum that goes round a matmul or an attention call is the model's residual stream.
        if self._is_sum(term) and len({(past.stage, bool(past.ups)) for past in pasts}) > 1:
            return _Upstream(stage, None)
        pasts = [past for past in pasts if past.stage == stage]
        ups = frozenset[Term]().union(*(past.ups or () for past in pasts))
        if len(ups) > _MOST_UPS or (not ups and any(past.ups is None for past in pasts)):
            return _Upstream(stage, None)
        nonlinear = is_nonlinear(term) or any(past.nonlinear and past.ups for past in pasts)
        return _Upstream(stage, ups, nonlinear, foreign or any(past.foreign for past in pasts))

    def _find(self) -> Iterator[Sublayer]:
        for down in filter(self.is_product, self.terms):
            ups = None if down in self._taken else self._ups(down)
            hidden = ups and self._dominator([self._operands(up)[0] for up in ups], ups)
            if hidden and (sublayer := self._around(down, hidden)):
                inputs = {sublayer.x, sublayer.skip if sublayer.kind != "residual" else sublayer.x}
                self._taken.update(self._between(sublayer.end, inputs))
                yield sublayer

    def _between(self, end: Term, inputs: set[Term | None]) -> Iterator[Term]:
        """The terms from `inputs` to `end`, without those that come before the inputs, such as a mask."""
        first = min(self.places[term] for term in inputs if term)
        seen, pending = {*inputs, end}, [end]
        while pending:
            yield (term := pending.pop())
            for operand in self._operands(term):
                if operand not in seen and self.places[operand] > first:
                    seen.add(operand)
                    pending.append(operand)

    def _ups(self, down: Term) -> frozenset[Term] | None:
        """The matmuls before the activation that `down` reads, if it reads one."""
        if self._matrices[down] > 1:  # One operator with the whole network in it.
            return frozenset([down])
        past = self._upstream[self._operands(down)[0]]
        if not past.ups or not past.nonlinear or past.ups & self._taken:
            return None
        if past.foreign and down.op == "matmul":  # It may be attention, given q, k and v.
            depth, sources = down.detail.shape[1], [up.args[0] for up in past.ups]
            widths = {up.width for up in past.ups} - {None, depth, 2 * depth}
            if widths or max(map(sources.count, sources)) > 2:
                return None
        return past.ups

    def _dominator(self, terms: list[Term], readers: Iterable[Term]) -> Term | None:
        """The latest term from which alone `terms` are computed, in the stage of their `readers`."""
        stage = max(self._upstream[reader].stage for reader in readers)
        seen = set(terms)
        heap = sorted((-self.places[term], term) for term in seen)
        while len(heap) > 1:
            term = heapq.heappop(heap)[1]
            if not self._is_free(term, stage) or len(seen) > _MOST_TERMS:
                return None
            for operand in set(self._operands(term)) - seen:
                seen.add(operand)
                heapq.heappush(heap, (-self.places[operand], operand))
        return heap[0][1]

    def _is_free(self, term: Term, stage: int) -> bool:
        """Whether a term could be inside a new sublayer of this stage."""
        computes = bool(self._operands(term)) and not self._is_attention(term)
        return computes and self._upstream[term].stage == stage and term not in self._taken

    def _origins(self, hidden: Term) -> list[Term]:
        """The terms that a skip may carry: `hidden`, and its dominators from the latest back."""
        origins, stage = [hidden], self._upstream[hidden].stage
        while len(origins) < _MOST_PRODUCTS and self._is_free(origins[-1], stage):
            if not (earlier := self._dominator(self._operands(origins[-1]), [hidden])):
                break
            origins.append(earlier)
        return origins

    def _branch(self, reader: Term, known: set[Term]) -> set[Term] | None:
        """The set of `reader` and the new terms that it needs, if it is computed from `known` alone."""
        stage, new, pending = self._upstream[reader].stage, {reader}, [reader]
        while pending:
            term = pending.pop()
            if not self._is_free(term, stage) or len(new) > _MOST_TERMS:
                return None
            # A gate may be a mask, which no matmul made. Nothing else may come from outside.
            others = {
                operand for operand in self._operands(term) if operand not in known and operand not in new
            }
            others = {o for o in others if self._is_sum(term) or not self._is_mask(o)}
            pending += others
            new |= others
        return new

    def _is_mask(self, term: Term) -> bool:
        past = self._upstream[term]
        return past == _Upstream(nonlinear=past.nonlinear) and term.width in (None, 1)

    def _summands(self, total: Term, origins: list[Term]) -> Iterator[Term]:
        pending = self._operands(total)
        for _ in range(_MOST_PRODUCTS):
            if pending:
                yield (term := pending.pop(0))
                if term not in origins and (self._is_sum(term) or is_affine(term)):
                    pending += self._operands(term)

    def _around(self, down: Term, hidden: Term) -> Sublayer | None:
        """The sublayer whose down projection is `down`, found by following its result to a sum."""
        origins = self._origins(hidden)
        known = {*origins, *self._between(down, {hidden})}
        path, products = [down], 0
        while products < _MOST_PRODUCTS:
            branches = ((reader, self._branch(reader, known)) for reader in self.readers[path[-1]])
            reader, branch = next(((r, new) for r, new in branches if new), (None, None))
            if not reader or not branch or self._upstream[reader].stage != self._upstream[down].stage:
                break
            known |= branch
            path.append(reader)
            products += self.is_product(reader)
            if self._is_sum(reader) and any(term in origins for term in self._summands(reader, origins)):
                return self._with_residual(reader, hidden, origins, known)
        return self._parallel(path[-1], hidden, origins) or self._without_residual(path, hidden)

    def _with_residual(
        self, end: Term, hidden: Term, origins: list[Term], known: set[Term]
    ) -> Sublayer | None:
        if _is_square_softmax(known - set(origins)):
            return None
        while later := next((r for r in self.readers[end] if self._adds_branch(r, end, known)), None):
            known |= self._branch(later, known) or set()
            end = later
        read = {operand for term in known - set(origins) for operand in term.operands}
        x = next(origin for origin in reversed(origins) if origin in read)
        return Sublayer(x, hidden, end, "residual", x)

    def _adds_branch(self, reader: Term, end: Term, known: set[Term]) -> bool:
        """Whether `reader` adds to `end` a branch that does not read `end`, such as an adapter's."""
        branch = self._is_sum(reader) and self._branch(reader, known)
        return bool(branch and len(branch) > 1 and not any(end in term.args for term in branch - {reader}))

    def _skip(self, branch: Term) -> tuple[Term, Term] | None:
        for total in filter(self._is_sum, self.readers[branch]):
            return total, next(operand for operand in self._operands(total) if operand is not branch)
        return None

    def _parallel(self, branch: Term, hidden: Term, origins: list[Term]) -> Sublayer | None:
        """The sublayer that ends in x + attention + `branch`, in any order, if there is one."""
        if found := self._skip(branch):
            total, skip = found
            sums = [term for term in (skip, *self.readers[total]) if term.op == "add"]
            for x in origins[1:] if total.op == "add" else ():
                if any(x in term.args for term in sums):
                    return Sublayer(x, hidden, total, "parallel", skip)
        return None

    def _without_residual(self, path: list[Term], hidden: Term) -> Sublayer | None:
        depths = [reader.detail.shape[1] for reader in self.readers[hidden] if reader.op == "matmul"]
        last = next((term for term in path if term.op == "matmul" and [term.width] == depths[:1]), None)
        if last is None:
            return None
        rest = path[path.index(last) + 1 :]
        if not any(map(self.is_product, rest)) and any(map(self._is_attention, self.readers[path[-1]])):
            return None  # It is q, k or v.
        inside = itertools.takewhile(
            lambda term: is_affine(term) or term.op == "norm" or self._is_sum(term), rest
        )
        end = [last, *inside][-1]
        found = self._skip(end)
        return (
            Sublayer(hidden, hidden, found[0], "stray", found[1])
            if found
            else Sublayer(hidden, hidden, end, "bare")
        )


def _is_square_softmax(terms: set[Term]) -> bool:
    """Whether `terms` are a softmax between square matrices: attention over fixed keys and values."""
    matmuls = [term for term in terms if term.op == "matmul"]
    is_square = len({size for matmul in matmuls for size in matmul.detail.shape}) == 1
    return is_square and any(
        [arg.op for arg in matmul.args[0].args] == ["exp", "sum"] and matmul.args[0].op == "divide"
        for matmul in matmuls
    )
