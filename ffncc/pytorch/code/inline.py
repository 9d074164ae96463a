"""The code of a block in the middle of a longer function, and its patches.

Its first layers give symbols in place of tensors. The last one runs the whole block, once it has seen that
the code between did what was traced: other arguments may have taken another path.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ffncc.frontends.tracing.proxy import Proxy
from ffncc.pytorch.code.block import BlockCode, StandIn, run_own
from ffncc.pytorch.code.patches import Patch
from ffncc.pytorch.code.symbols import Recorder, Symbol, hidden_value_error, replay
from ffncc.support.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class InlineCode(BlockCode):
    """A block whose `roots` are its first layers, then its last. `expression` is what lies between them."""

    expression: object
    activation: Callable[[list[Tensor]], Tensor]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        *firsts, last = self.roots
        hidden = self.activation([type(first).forward(first, inputs[0]) for first in firsts])
        return [type(last).forward(last, hidden)]

    def patches(self, stand_in: StandIn) -> list[Patch]:
        *firsts, (last, _) = self.paths.items()
        patches = [(first, "forward", _FirstLayer(first, place, stand_in)) for first, place in firsts]
        return [*patches, (last, "forward", _LastLayer(self, stand_in))]


def expression_of(value: object, place_of: Callable[[Symbol], str | None]) -> object:
    """Gives the operations behind `value` as plain data, back to the symbols that have a place."""
    if not isinstance(value, Symbol):
        return "tensor" if isinstance(value, Tensor) else value
    if (place := place_of(value)) is not None:
        return ["layer", place, value.writes]
    # A flag can only be `inplace`, which torch.compile passes in another way, and which `writes` counts.
    operands = (operand for operand in (*value.args, *value.kwargs.values()) if not isinstance(operand, bool))
    return [value.name, [expression_of(operand, place_of) for operand in operands], value.writes]


@dataclass(frozen=True, eq=False)
class _FirstLayer:
    """Replaces a first layer's `forward`: it computes nothing, and gives a proxy."""

    layer: nn.Module
    place: str
    stand_in: StandIn

    def __call__(self, input: Tensor) -> Any:
        if not self.stand_in.admits([input]):
            return run_own(self.layer, "forward", input)
        # The code may write to the input before the last layer runs. No flag tells: an inference tensor
        # has no version counter.
        return Recorder().proxy(self, (input.clone(),), {}, input)


@dataclass(frozen=True, eq=False)
class _LastLayer:
    """Replaces the last layer's `forward`: given the proxy that was traced, it runs the whole block."""

    code: InlineCode
    stand_in: StandIn

    def __call__(self, input: object) -> Any:
        if not isinstance(input, Proxy):
            return run_own(self.code.roots[-1], "forward", input)
        hidden, firsts = input.value, []

        def place_of(symbol: Symbol) -> str | None:
            if not isinstance(symbol.op, _FirstLayer):
                return None
            firsts.append(symbol)
            return symbol.op.place

        if expression_of(hidden, place_of) != self.code.expression or any(
            s.like is not firsts[0].like for s in firsts
        ):
            self.stand_in.decline("the code between its layers took another path")
            return self._replayed(hidden)
        x = firsts[0].args[0]
        for first in firsts[1:]:
            if first.op is not firsts[0].op:
                _require_unchanged(x, first.args[0])
        outputs = self.stand_in.attempt([x])
        return self.code.run([x])[0] if outputs is None else outputs[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _replayed(self, hidden: Symbol) -> Any:
        steps = hidden.ancestry()
        if any(step.writes for step in steps):  # Symbols do not tell when each write came.
            raise hidden_value_error()
        firsts = (step for step in steps if isinstance(step.op, _FirstLayer))
        values = {first: run_own(first.op.layer, "forward", *first.args) for first in firsts}
        return run_own(self.code.roots[-1], "forward", replay(hidden, values))


def _require_unchanged(x: Tensor, other: Tensor) -> None:
    """Raises unless a gate and an up projection saw the same values, since a kernel has one input."""
    message = "the input of a block that ffncc.accelerate fused changed in place between its first layers"
    same = ((x == other) | (x.isnan() & other.isnan())).all()
    if torch.compiler.is_compiling():
        torch._assert_async(same, message)  # A branch would break the graph.
    elif not same:
        raise UnsupportedError(f"{message}; make that change out of place")
