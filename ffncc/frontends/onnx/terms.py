"""A model as expressions over rows of numbers, free of the way that its exporter spelt things.

Every tensor is seen as one row for each token, so a reshape that keeps the last axis is no term at all.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ffncc.frontends.onnx.reader import Constant
from ffncc.ir import Array
from ffncc.ir.activations import FUNCTIONS


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[x.dtype])(x))


# The operators that work on each number by itself. The last two are ONNX's Gelu.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": lambda a, b: np.divide(a, b).astype(a.dtype),  # which also truncates integers, as ONNX does
    "Erf": _erf,
    "Exp": np.exp,
    "Greater": np.greater,
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: FUNCTIONS["sigmoid"](x, 1),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
    "gelu": lambda x: FUNCTIONS["gelu"](x, 1),
    "gelu_tanh": lambda x: FUNCTIONS["gelu_tanh"](x, 1),
}
ARITY = dict.fromkeys(("Add", "Div", "Greater", "Less", "Mul", "Pow", "Sub"), 2) | {"Where": 3}  # or else 1


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """`op` is a key of ELEMENTWISE or one of these, with the `detail` that it takes:

    Constant (a Constant), Input (its name), MatMul (a Constant stored as (out, in)), Norm (kind and eps),
    Mean, Sum and Peak (over a row), Columns (a range), Bfloat16 (a rounding), Shape, and Opaque (an Opaque).
    `origin` names the file's node, and `width` is the length of a row where that is known.
    """

    op: str
    args: tuple["Term", ...]
    detail: Any
    origin: str
    width: int | None

    @property
    def is_constant(self) -> bool:
        return self.op == "Constant"

    @property
    def operands(self) -> tuple["Term", ...]:
        """The arguments that depend on the model's inputs."""
        return tuple(arg for arg in self.args if not arg.is_constant)

    @cached_property
    def scalar(self) -> float | None:
        return float(self.detail.load().item()) if self.is_constant and self.detail.size == 1 else None

    def pairs(self, op: str) -> Iterator[tuple["Term", "Term"]]:
        """The two arguments in both orders, if this is the commutative `op`."""
        if self.op == op:
            yield self.args[0], self.args[1]
            yield self.args[1], self.args[0]

    def is_affine(self, *ops: str) -> bool:
        """Whether this is one of `ops` on one operand and a constant."""
        return self.op in ops and len(self.operands) == 1


@dataclass(frozen=True, eq=False)
class Opaque:
    """An operator that ffncc does not compute. `reason` completes a sentence about the node."""

    operator: str
    reason: str


class Terms:
    """Makes terms, giving the same object for the same expression."""

    def __init__(self) -> None:
        self.origin = ""
        self._made: dict[Hashable, Term] = {}

    def make(self, op: str, *args: Term, detail: Hashable = None, width: int | None = None) -> Term:
        if op in ELEMENTWISE:
            widths = [arg.width for arg in args]
            widest = max(width or 0 for width in widths)
            width = widest if widest > 1 or None not in widths else None
        return self._made.setdefault((op, args, detail), Term(op, args, detail, self.origin, width))

    def constant(self, constant: Constant) -> Term:
        return self.make("Constant", detail=constant, width=constant.shape[-1] if constant.shape else 1)


def between(outputs: Collection[Term], inputs: Collection[Term] = ()) -> Iterator[Term]:
    """What `outputs` need, each after its operands, without constants and without `inputs` or beyond."""
    seen: set[Term] = set()
    pending = [(term, False) for term in reversed(list(outputs))]
    while pending:
        term, ready = pending.pop()
        if ready:
            yield term
        elif term not in seen and term not in inputs and not term.is_constant:
            seen.add(term)
            pending += [(term, True), *((arg, False) for arg in reversed(term.args))]


def as_written(number: float) -> float:
    """The decimal that a float32 stands for: 1e-05, and not 9.999999747e-06."""
    narrow = np.float32(number)
    return float(str(narrow)) if float(narrow) == number else number
