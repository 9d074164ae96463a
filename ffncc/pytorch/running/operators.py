"""A compiled block as the operator `ffncc::block`, for autograd, `torch.compile` and the tracers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ffncc.pytorch.code.modules import FLOATS, Autocast, Dtypes
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.weights.packed import refuse_change


def call(
    inputs: Sequence[Tensor], trainable: Tensor | None, handle: int, dtypes: Dtypes, autocast: Autocast
) -> list[Tensor]:
    """Calls the operator. It gets the outputs' widths and dtypes, as PyTorch's caches know no block."""
    kinds = [FLOATS.index(dtype) for dtype in dtypes]  # A schema has no list of dtypes.
    widths = list(_output_widths(handle))
    outputs: list[Tensor] = _block(list(inputs), trainable, handle, widths, kinds, autocast)
    return outputs


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _output_widths(handle: int) -> tuple[int, ...]:
    return tuple(Runner.find(handle).launcher.output_widths)


@torch.library.custom_op("ffncc::block", mutates_args=())
def _block(
    inputs: list[Tensor],
    trainable: Tensor | None,
    handle: int,
    widths: list[int],
    kinds: list[int],
    autocast: Autocast,
) -> list[Tensor]:
    return Runner.find(handle).run_traced(inputs, tuple(FLOATS[kind] for kind in kinds), autocast)


@_block.register_fake
def _block_shapes(
    inputs: list[Tensor], trainable: Any, handle: int, widths: list[int], kinds: list[int], autocast: Autocast
) -> list[Tensor]:
    x, outputs = inputs[0], zip(widths, kinds, strict=True)
    return [x.new_empty((*x.shape[:-1], width), dtype=FLOATS[kind]) for width, kind in outputs]


# An operator of its own: torch.compile traces the backward pass even if nobody will run it.
@torch.library.custom_op("ffncc::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor) -> Tensor:
    refuse_change("a compiled block has no backward pass")


@_no_gradient.register_fake
def _no_gradient_shape(gradient: Tensor) -> Tensor:
    return gradient.new_empty(())


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.shapes, ctx.trains = [x.shape for x in inputs[0]], inputs[1] is not None


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[object, ...]:
    refusal = _no_gradient(gradients[0])
    return [refusal.expand(shape) for shape in ctx.shapes], refusal if ctx.trains else None, *[None] * 4


_block.register_autograd(_backward, setup_context=_remember_shapes)
BLOCK = torch.ops.ffncc.block.default
