"""A block in the middle of a longer function.

Its first layers give symbols in place of tensors. The last one runs the whole block, once it has seen that
the code between did what was traced: other arguments may have taken another path.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ffncc.frontends.tracing.proxy import Proxy
from ffncc.pytorch.code import Code, StandIn, run_own
from ffncc.pytorch.facts import Fact, no_global_hooks, no_hooks, not_overridden
from ffncc.pytorch.patches import Patch
from ffncc.pytorch.symbols import Recorder, Symbol, ancestry, misuse, replay
from ffncc.support.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class InlineCode(Code):
    """`roots` are the first layers, then the last. `between` are the other modules that meet a symbol."""

    spelling: object
    activation: Callable[[list[Tensor]], Tensor]
    between: dict[nn.Module, str]
    parent: nn.Module

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        *firsts, last = self.roots
        hidden = self.activation([type(first).forward(first, inputs[0]) for first in firsts])
        return [type(last).forward(last, hidden)]

    def patches(self, stand_in: StandIn) -> list[Patch]:
        *firsts, (last, _) = self.paths.items()
        deferred: list[Patch] = [
            (first, "forward", _First(first, place, stand_in)) for first, place in firsts
        ]
        return [*deferred, (last, "forward", _Last(self, stand_in))]

    def facts(self) -> Iterator[Fact]:
        """No code but the traced may meet a symbol."""
        watched = self.paths | self.between
        yield from no_global_hooks()
        for module, path in watched.items():
            yield from no_hooks(module, path)
        for module, path in self.between.items():
            yield not_overridden(module, "forward", path)
        for holder in self.parent.modules():
            for key, child in holder._modules.items():
                if child in watched:
                    yield Fact(dict.get, holder._modules, key, child, f"{watched[child]} was replaced")

    def patched_facts(self, patches: list[Patch]) -> Iterator[Fact]:
        for layer, key, patch in patches:
            yield Fact(dict.get, layer, key, patch, f"{self.paths[layer]}.{key} was set", in_vars=True)


def spell(value: object, place_of: Callable[[Symbol], str | None]) -> object:
    """The operations behind `value` as plain data, back to the symbols that have a place."""
    if not isinstance(value, Symbol):
        return "tensor" if isinstance(value, Tensor) else value
    if (place := place_of(value)) is not None:
        return ["layer", place, value.writes]
    # A flag can only be `inplace`, which torch.compile passes in another way, and which `writes` counts.
    operands = (operand for operand in (*value.args, *value.kwargs.values()) if not isinstance(operand, bool))
    return [value.name, [spell(operand, place_of) for operand in operands], value.writes]


@dataclass(frozen=True, eq=False)
class _First:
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
class _Last:
    code: InlineCode
    stand_in: StandIn

    def __call__(self, input: object) -> Any:
        if not isinstance(input, Proxy):
            return run_own(self.code.roots[-1], "forward", input)
        hidden, firsts = input.value, []

        def place_of(symbol: Symbol) -> str | None:
            if not isinstance(symbol.op, _First):
                return None
            firsts.append(symbol)
            return symbol.op.place

        if spell(hidden, place_of) != self.code.spelling or any(s.like is not firsts[0].like for s in firsts):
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
        steps = ancestry(hidden).values()
        if any(step.writes for step in steps):  # Symbols do not tell when each write came.
            raise misuse()
        firsts = [step for step in steps if isinstance(step.op, _First)]
        values = [run_own(first.op.layer, "forward", *first.args) for first in firsts]
        return run_own(self.code.roots[-1], "forward", replay(hidden, firsts, values))


def _require_unchanged(x: Tensor, other: Tensor) -> None:
    """One kernel has one input, so a gate and an up projection must have seen the same values."""
    message = "the input of a block that ffncc.accelerate fused changed in place between its first layers"
    same = ((x == other) | (x.isnan() & other.isnan())).all()
    if torch.compiler.is_compiling():
        torch._assert_async(same, message)  # A branch would break the graph.
    elif not same:
        raise UnsupportedError(f"{message}; make that change out of place")
