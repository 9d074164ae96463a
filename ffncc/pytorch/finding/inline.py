"""Finds an FFN in the middle of a longer function, in that function's trace."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from ffncc.pytorch.code.inline import InlineCode, expression_of
from ffncc.pytorch.code.symbols import POINTWISE, VIEWS, Symbol, replay
from ffncc.pytorch.code.tracing import Trace
from ffncc.pytorch.finding.recognize import kind_of, recognize
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.watching.conditions import Condition, no_global_hooks, no_hooks, not_overridden
from ffncc.pytorch.weights.parameters import Parameters


def inline_site(
    traced: Trace, last: Symbol, parent: nn.Module, paths: Mapping[nn.Module, str], parameters: Parameters
) -> Site | None:
    """Gives the FFN that ends in the dense layer's result `last`, if nothing else reads its hidden values."""
    if not isinstance(hidden := last.args[0], Symbol):
        return None
    activation = hidden.ancestry(traced.calls)
    # While the model runs, symbols follow only these operations.
    if any(step.name not in (*POINTWISE, *VIEWS) for step in activation):
        return None
    steps = {hidden, *(operand for step in activation for operand in step.inputs)}
    firsts = [symbol for symbol in traced.calls if symbol in steps]
    source = firsts[0].args[0] if firsts else None
    if not isinstance(source, Symbol) or any(first.args[0] is not source for first in firsts):
        return None
    layers = [traced.calls[symbol] for symbol in (*firsts, last)]
    readers = (symbol for symbol in traced.tape.symbols if symbol not in steps and symbol is not last)
    seen = [*traced.escaped, *(operand for reader in readers for operand in reader.inputs)]
    if not steps.isdisjoint(seen) or any(traced.count(layer) > 1 for layer in layers):
        return None
    names = [paths[layer] for layer in layers]
    graph, slots, _ = recognize(traced.tape, last, [source], parameters, names[-1])
    if kind_of(graph) != "ffn" or {slot.module for slot in slots} != set(layers):
        return None

    def activate(values: list[Tensor]) -> Tensor:
        return replay(hidden, dict(zip(firsts, values, strict=True)))

    expression = expression_of(hidden, dict(zip(firsts, names, strict=False)).get)
    code = InlineCode(layers, names, "forward", expression, activate)
    met = {module: paths[module] for module, symbols in traced.entered if not steps.isdisjoint(symbols)}
    return Site("ffn", graph, slots, code, list(_conditions(parent, code.paths | met, layers)))


def _conditions(parent: nn.Module, met: dict[nn.Module, str], layers: list[nn.Module]) -> Iterator[Condition]:
    """Yields the conditions under which no code but that of the modules in `met` sees a symbol."""
    yield from no_global_hooks()
    for module, path in met.items():
        yield from no_hooks(module, path)
        if module not in layers:
            yield not_overridden(module, "forward", path)
    for holder in parent.modules():
        for key, child in holder._modules.items():
            if child in met:
                yield Condition(dict.get, holder._modules, key, child, f"{met[child]} was replaced")
