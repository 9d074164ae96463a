"""One node of a model, as the code that translates it sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ffncc.frontends.onnx.tensors import Tensor, Tensors
from ffncc.frontends.onnx.terms import Opaque


@dataclass(frozen=True)
class Call:
    """`name` and `declared_width` are the first output's. `outputs` counts them all."""

    t: Tensors
    operator: str
    name: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    outputs: int
    declared_width: int | None

    @property
    def x(self) -> Tensor:
        return self.required(0)

    def optional(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def required(self, place: int) -> Tensor:
        if tensor := self.optional(place):
            return tensor
        raise ValueError(f"input {place} is missing")

    def integers(self, place: int, attribute: str) -> list[int]:
        """A list that later opsets take as an input, and earlier ones as an attribute."""
        tensor = self.optional(place)
        return list(map(int, self.t.array(tensor).ravel() if tensor else self.attributes.get(attribute, [])))

    def opaque(self, reason: str, width: int | None = None) -> Tensor:
        args = (tensor.term for tensor in self.inputs if tensor)
        return Tensor(self.t.make("Opaque", *args, detail=Opaque(self.operator, reason), width=width), None)


# Gives a node's outputs from the first on. It raises NotRowwise for a form that it does not compute.
Handler = Callable[[Call], Tensor | list[Tensor]]
