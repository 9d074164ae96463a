"""Defines terms: expressions over one token's row of numbers, however their source spelt them."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ffncc.ir import Array
from ffncc.ir.activations import activate, meaning
from ffncc.ir.reference import ArrayOps
from ffncc.ir.scalars import SCALARS
from ffncc.support.errors import UnsupportedError

ELEMENTWISE = frozenset({*SCALARS, "activation"})


class NotRowwise(UnsupportedError):
    """Raised for an operation that ffncc does not compute. The message completes a sentence about it."""


class ActivationKind(NamedTuple):
    """The arguments of an `Activation` node."""

    function: str
    form: str | None = None
    slope: float | None = None


@dataclass(frozen=True, eq=False)
class Opaque:
    """The detail of a term for an operation that was declined. `reason` completes a sentence about it."""

    operator: str
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """One node of an expression over a token's row.

    `op` is one of `SCALARS` or of these, with the `detail` that it takes: constant (a Constant), input (its
    name), opaque (an Opaque), activation (an ActivationKind), norm (kind and eps), matmul (a Constant stored
    as (out, in)), sum, mean and max (over a row), slice (a range), concat, quantize (a Format),
    broadcast (a width: a constant or a single number, as a row for each token), and call (of a block that
    is already compiled: a function from the operands' nodes to the call's node).

    `origin` says where it was written. `width` is the length of a row, where that is known, and `depth`
    that of the longest path to the term.
    """

    op: str
    args: tuple["Term", ...]
    detail: Any
    origin: str
    width: int | None
    depth: int

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def has_matrix(self) -> bool:
        """Whether the term multiplies by a matrix, and so deserves a kernel."""
        return self.op in ("matmul", "call")

    @property
    def operands(self) -> tuple["Term", ...]:
        """The arguments that are not constants."""
        return tuple(arg for arg in self.args if not arg.is_constant)

    @property
    def operator(self) -> str:
        """`op`, or for an opaque term the source's own name of the operation."""
        return str(self.detail.operator) if self.op == "opaque" else self.op

    @cached_property
    def number(self) -> float | None:
        is_number = self.is_constant and self.detail.size == 1
        return float(self.detail.load().item()) if is_number else None

    def pairs(self, op: str) -> Iterator[tuple["Term", "Term"]]:
        """Yields the two arguments in both orders, if this is the commutative `op`."""
        if self.op == op:
            yield self.args[0], self.args[1]
            yield self.args[1], self.args[0]

    def with_number(self, op: str) -> tuple["Term", float] | None:
        """The other argument and the number, if this is the commutative `op` with a number."""
        return next(((x, other.number) for x, other in self.pairs(op) if other.number is not None), None)


def between(outputs: Iterable[Term], inputs: Container[Term] = ()) -> Iterator[Term]:
    """Yields the terms that `outputs` need, each after its operands, without constants and up to `inputs`.

    This order is that of a graph's nodes, of which saved plans hold a digest.
    """
    seen: set[Term] = set()
    pending = [(term, False) for term in reversed(list(outputs))]
    while pending:
        term, ready = pending.pop()
        if ready:
            yield term
        elif term not in seen and term not in inputs and not term.is_constant:
            seen.add(term)
            pending += [(term, True), *((arg, False) for arg in reversed(term.args))]


def compute(op: str, detail: Any, *args: Array) -> Array:
    """The value of one of ELEMENTWISE for arrays of float64 or of integers."""
    if op != "activation":
        return np.asarray(SCALARS[op].meaning(*args))
    if detail.form:
        return np.asarray(activate(ArrayOps(np.float64), args[0], *detail))
    return np.asarray(meaning(args[0], detail.function, detail.slope))
