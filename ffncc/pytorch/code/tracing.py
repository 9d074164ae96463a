"""Runs a module's own code on symbols, without touching the module."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ffncc.frontends.terms.arguments import leaves
from ffncc.frontends.tracing.proxy import unwrapped
from ffncc.pytorch.code.modules import converted_copy, count_matrices, is_conv1d, is_dense, is_intercepted
from ffncc.pytorch.code.symbols import Symbol, Tape, symbols_in

MOST_MATRICES = 3  # gate, up and down
MOST_ADAPTED_MATRICES = 9  # each with a low-rank branch


def parameter_of(symbol: object) -> torch.Tensor | None:
    return symbol.like if isinstance(symbol, Symbol) and symbol.op is nn.Parameter else None


@dataclass
class Trace:
    """The record of what one method of a module did to proxies.

    `calls` has each dense layer's result, and `entered` the symbols that each module met. `kept` are those
    that the modules stored in themselves, and `leaked` those stored anywhere, such as in a global list.
    """

    tape: Tape = field(default_factory=Tape)
    inputs: list[Symbol] = field(default_factory=list)
    output: object = None
    calls: dict[Symbol, nn.Module] = field(default_factory=dict)
    entered: list[tuple[nn.Module, list[Symbol]]] = field(default_factory=list)
    kept: list[Symbol] = field(default_factory=list)
    leaked: list[Symbol] = field(default_factory=list)

    def count(self, layer: nn.Module) -> int:
        return sum(called is layer for called in self.calls.values())

    @property
    def escaped(self) -> list[Symbol]:
        return self.kept + self.leaked + [leaf for leaf in leaves(self.output) if isinstance(leaf, Symbol)]

    @property
    def is_pure(self) -> bool:
        """Whether the function does nothing but compute its one result."""
        if not isinstance(self.output, Symbol):
            return False
        needed = set(self.output.ancestry())
        used = all(symbol in needed or symbol.op is nn.Parameter for symbol in self.tape.symbols)
        return used and self.tape.is_complete and not self.kept


def trace(
    module: nn.Module, method: str, most_matrices: int = MOST_MATRICES, also: str | None = None
) -> Trace:
    """Calls `method` with a symbol for each required argument, and for the one named `also`.

    BlockCode that fails leaves a partial trace. A submodule with more matrices is one opaque operation.
    """
    result = Trace()
    tape, like = result.tape, next(module.parameters())
    copies = []

    def call(child: nn.Module, copy: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_intercepted(child) and count_matrices(child) <= most_matrices:
            with suppress(Exception):  # Anything may go wrong in code that expected tensors.
                output = (_conv1d if is_conv1d(child) else type(child).forward)(copy, *args, **kwargs)
                result.entered.append((child, symbols_in([args, kwargs, output])))
                if is_dense(child):
                    result.calls[output.value] = child
                return output
        return tape.proxy(child, args, kwargs, like)

    def adapt(original: nn.Module, copy: nn.Module) -> None:
        copies.append(copy)
        if original is not module:
            vars(copy)["forward"] = partial(call, original, copy)

    copy = converted_copy(module, lambda p: tape.proxy(nn.Parameter, (), {}, p), adapt)
    arguments = inspect.signature(getattr(module, method)).parameters.values()
    required = (a for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD)
    inputs = [tape.proxy(None, (), {}, like) for _ in required]
    result.inputs = symbols_in(inputs)
    with suppress(Exception):
        code = partial(_conv1d, copy) if is_conv1d(module) else getattr(copy, method)
        result.output = unwrapped(code(*inputs, **({also: tape.proxy(None, (), {}, like)} if also else {})))
    result.kept = [s for s in symbols_in([vars(copy) for copy in copies]) if s.op is not nn.Parameter]
    # Symbols do not refer to proxies, so one that is still alive was stored by the code.
    result.leaked = symbols_in([proxy() for proxy in tape.proxies])
    return result


def _conv1d(layer: Any, x: Any) -> Any:
    return nn.functional.linear(x, layer.weight.t(), layer.bias)
