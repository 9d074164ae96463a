"""The argument of an operator's handler: one node's inputs and attributes, and the terms of its file."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.frontends.terms import Constant, NotRowwise, Opaque, Tensor, Terms
from ffncc.ir import Array
from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.support.errors import UnsupportedError

# Arithmetic on constants is done while reading: shapes, scalars and a norm's vectors, never matrices.
MAX_FOLDED_SIZE = 1 << 17
MAX_FOLDED_TOTAL = 1 << 26
FLOATS = (*FLOAT_DTYPES, np.dtype(np.float64))


class FileTerms(Terms):
    """The terms of one ONNX file. Constants keep their types, and arithmetic on them is limited."""

    def __init__(self) -> None:
        super().__init__()
        self._spent = 0

    def reserve(self, size: int) -> None:
        """Counts a constant of `size` numbers against the limits, before it is read or computed."""
        if size > MAX_FOLDED_SIZE:
            raise NotRowwise("computes with a large constant; fold the model's constants first")
        self._spent += size
        if self._spent > MAX_FOLDED_TOTAL:
            raise UnsupportedError(f"computes over {MAX_FOLDED_TOTAL:,} constant numbers; fold them first")

    def array(self, x: Tensor) -> Array:
        self.reserve(x.constant.size)
        return x.constant.load()

    def fold(self, op: str, detail: Hashable, constants: Sequence[Constant]) -> Array:
        self.reserve(int(np.prod(np.broadcast_shapes(*(c.shape for c in constants)), dtype=object)))
        for constant in constants:
            self.reserve(constant.size)
        values = super().fold(op, detail, constants)
        dtypes = [constant.dtype for constant in constants[op == "where" :] if constant.name]
        # The cast also truncates a quotient of integers, as ONNX does.
        return values.astype(dtypes[0]) if dtypes and values.dtype != bool else values


@dataclass(frozen=True)
class OperatorCall:
    """One ONNX node with its translated inputs, as its handler sees it.

    `name` and `declared_width` are the first output's. `outputs` counts them all.
    """

    terms: FileTerms
    operator: str
    name: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    outputs: int
    declared_width: int | None
    opset: int

    @property
    def x(self) -> Tensor:
        return self.required(0)

    @property
    def every(self) -> list[Tensor]:
        return [self.required(place) for place in range(len(self.inputs))]

    def optional(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def required(self, place: int) -> Tensor:
        if tensor := self.optional(place):
            return tensor
        raise ValueError(f"input {place} is missing")

    def integers(self, place: int, attribute: str) -> list[int]:
        """A list of integers that later opsets take as an input, and earlier ones as an attribute."""
        tensor = self.optional(place)
        return list(
            map(int, self.terms.array(tensor).ravel() if tensor else self.attributes.get(attribute, []))
        )

    def literal(self, values: Array | np.generic, name: str = "") -> Tensor:
        return Tensor.literal(self.terms, values, name or self.name)

    def opaque(self, reason: str, width: int | None = None) -> Tensor:
        args = (tensor.term for tensor in self.inputs if tensor)
        return Tensor(
            self.terms, self.terms.make("opaque", *args, detail=Opaque(self.operator, reason), width=width)
        )


# Gives a node's outputs from the first on. It raises NotRowwise for a form that it does not compute.
Handler = Callable[[OperatorCall], Tensor | Sequence[Tensor]]
