"""Reads a model's weights by their modules' names, and checks their shapes."""

from dataclasses import replace

from ffncc.frontends.checkpoint import Checkpoint
from ffncc.frontends.checkpoint.family import HeadColumns
from ffncc.frontends.checkpoint.quantized import Dequantizer
from ffncc.frontends.spec.blueprint import placeholder, read_weight
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Graph, Weight
from ffncc.ir.block import Dense, Normalizer
from ffncc.support.errors import InputError, ShapeError


class WeightReader:
    """A reader that names weights by their roles, so that equal layers make equal graphs.

    With `outline`, weights are zeros that take no memory, and no tensor is read or downloaded.
    """

    def __init__(self, tensors: Dequantizer, outline: bool) -> None:
        self.tensors, self.outline = tensors, outline

    def tensor(self, name: str, *shape: int | None) -> LazyTensor:
        """An unread tensor, which must have this shape. None stands for any size."""
        tensor = self.tensors.weight(name)
        fits = all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=False))
        if not fits or len(shape) != len(tensor.shape):
            expected = ", ".join(str(size or "any") for size in shape)
            raise ShapeError(
                f"{tensor.name} has shape {tensor.shape}; going by the config, expected ({expected})"
            )
        return tensor

    def read(self, role: str, tensor: LazyTensor) -> Weight:
        return placeholder(role, tensor) if self.outline else read_weight(role, tensor)

    def weight(self, role: str, name: str, *shape: int | None) -> Weight:
        return self.read(role, self.tensor(name, *shape))

    def linear(
        self, module: str, d_out: int | None, d_in: int, bias: bool, transposed: bool = False
    ) -> list[LazyTensor]:
        """A linear module's unread matrix, as (out, in), and then its bias if it has one."""
        if transposed:
            matrix = self.tensor(f"{module}.weight", d_in, d_out).viewed(lambda values: values.T)
        else:
            matrix = self.tensor(f"{module}.weight", d_out, d_in)
        return [matrix, self.tensor(f"{module}.bias", matrix.shape[0])] if bias else [matrix]

    def dense(self, role: str, linear: list[LazyTensor]) -> Dense:
        return Dense(
            *(self.read(f"{kind}_{role}", tensor) for kind, tensor in zip("wb", linear, strict=False))
        )


class StackReader(WeightReader):
    """Reads one stack of layers, in the naming that it was saved in. `base` starts the base model's names."""

    def __init__(self, checkpoint: Checkpoint, side: str, outline: bool) -> None:
        super().__init__(checkpoint.dequantizer(checkpoint.stacks[side]), outline)
        self.checkpoint = checkpoint
        self.depth = checkpoint.depth(checkpoint.stacks[side])
        if not self.depth:
            raise InputError("has no layers")
        self.stack, self.base = checkpoint.locate(checkpoint.stacks[side], 0)
        self.family, self.config = self.stack.family, self.stack.settings
        assert self.family.model
        self.columns = self.family.model
        first = checkpoint.blueprint(side, 0)
        assert first.spec.norm
        self.d_model, self._norm = first.sizes["d_model"], first.spec.norm

    @property
    def eps(self) -> float:
        return self._norm.eps

    def path(self, layer: int) -> str:
        """The start of a layer's tensors' names. Layers that share their weights have the same."""
        return f"{self.base}{self.stack.recipe(layer).path}."

    def ffn(self, layer: int) -> Graph:
        blueprint = self.checkpoint.blueprint(self.stack.side, layer)
        return blueprint.outline if self.outline else blueprint.graph()

    def norm(self, role: str, module: str, width: int | None = None) -> Normalizer:
        """A norm of the family's kind."""
        norm = Normalizer(self._norm.kind, self.eps, unit_offset=self._norm.unit_offset)
        if not self.family.norms:
            return norm
        width = width or self.d_model
        has_bias = norm.kind == "layer" and self.family.norm_bias
        return replace(
            norm,
            scale=self.weight(f"{role}_scale", f"{module}.weight", width),
            bias=self.weight(f"{role}_bias", f"{module}.bias", width) if has_bias else None,
        )

    def output_module(self, head: HeadColumns) -> str:
        """The full name of a head's last module."""
        if head.in_memory and f"{head.in_memory}.weight" in self.tensors.index:
            return head.in_memory
        return self.head_module(head.output)

    def head_module(self, name: str) -> str:
        """The full name of a head's module, which lies beside the base model unless it says otherwise."""
        if "{base}" in name:
            return name.format(base=self.base)
        beside = "".join(f"{part}." for part in self.base.split(".")[:-2]) + name
        return beside if f"{beside}.weight" in self.tensors.index else name
