"""Finding what can be compiled in a model, and saying why the rest cannot."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from torch import nn

from ffncc.ir import Bias, Graph, Input, MatMul, Norm, Residual, Scale
from ffncc.pytorch.code import MethodCode
from ffncc.pytorch.facts import is_overridden
from ffncc.pytorch.inline import InlineCode, spell
from ffncc.pytorch.recognize import hidden_layers, recognize
from ffncc.pytorch.siblings import with_siblings
from ffncc.pytorch.sites import Kind, Site
from ffncc.pytorch.symbols import POINTWISE, VIEWS, Symbol, ancestry, replay
from ffncc.pytorch.tracing import (
    MOST_ADAPTED_MATRICES,
    MOST_MATRICES,
    Trace,
    count_matrices,
    is_dense,
    parameter_of,
    trace,
)
from ffncc.pytorch.weights import Parameters
from ffncc.support.errors import Error, UnsupportedError

# Where BERT, ALBERT and PyTorch's own layers keep their block. No other method is safe to call.
_BLOCK_METHODS = ("feed_forward_chunk", "ff_chunk", "_ff_block")


def discover(model: nn.Module, ffn_only: bool) -> tuple[list[list[Site]], dict[str, str]]:
    """The sites of each kernel, in the model's order, and why each other module with a matrix is left."""
    search = _Search(model)
    # Larger blocks come first, since a parameter goes to the first site that asks for it.
    finders: list[Callable[[nn.Module], Iterator[Site]]] = [search.mixtures, search.blocks, search.inline]
    for finder in finders if ffn_only else [*finders, search.dense_layers, search.norms]:
        for module in search.paths:
            for site in finder(module):
                search.claim(site)
    order = {module: place for place, module in enumerate(search.paths)}
    sites = sorted(search.sites, key=lambda site: order[site.parts[0].slot.module])
    return with_siblings(sites, model), dict(search.leftovers(ffn_only))


class _Search:
    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path or type(model).__name__ for path, module in model.named_modules()}
        self.parents = Counter(child for module in self.paths for child in module.children())
        self.parameters = Parameters(model)
        self.tied_parameters = Parameters(model, with_ties=True)
        self.trace = cache(trace)
        self.sites: list[Site] = []
        self.claimed: set[int] = set()
        self.reasons: dict[nn.Module, str] = {}
        self.unguarded: dict[nn.Module, str] = {}  # Smaller blocks inside these may still be taken.
        for module in self.paths:
            if isinstance(module, nn.MultiheadAttention):
                self._leave(module, "nn.MultiheadAttention passes its weights to one native operation")

    def claim(self, site: Site) -> None:
        tensors = {id(slot.tensor) for slot in site.slots}
        # A layer with a second parent is called from elsewhere too.
        shared = any(
            self.parents[slot.module] > 1 for slot in site.slots if self._is_inner(site, slot.module)
        )
        if shared or tensors & self.claimed or any(slot.module in self.reasons for slot in site.slots):
            return
        try:
            _ = site.guard
        except UnsupportedError as error:
            self.unguarded[site.code.roots[-1]] = str(error)
        else:
            self.sites.append(site)
            self.claimed |= tensors

    @staticmethod
    def _is_inner(site: Site, module: nn.Module) -> bool:
        return isinstance(site.code, InlineCode) or module is not site.code.roots[0]

    def _leave(self, module: nn.Module, reason: str) -> None:
        self.reasons |= dict.fromkeys(module.modules(), reason)

    def _is_free(self, module: nn.Module) -> bool:
        """Whether its code is its class's, is safe to trace, and has a parameter that no site has."""
        is_whole_transformer = hasattr(module, "base_model_prefix")
        unclaimed = any(id(parameter) not in self.claimed for parameter in module.parameters())
        return unclaimed and not is_whole_transformer and not is_overridden(module, "forward")

    def mixtures(self, module: nn.Module) -> Iterator[Site]:
        experts = module._modules.get("experts")
        if hasattr(experts, "gate_up_proj") and hasattr(experts, "config"):
            from ffncc.pytorch.experts import expert_site  # Slow to import, and most models have none.

            try:
                yield expert_site(module, self.paths[module], self.parameters)
            except UnsupportedError as error:
                self._leave(module.get_submodule("experts"), str(error))

    def blocks(self, module: nn.Module) -> Iterator[Site]:
        methods = [
            name for name in _BLOCK_METHODS if hasattr(type(module), name) and not is_overridden(module, name)
        ]
        is_small = 2 <= count_matrices(module) <= MOST_ADAPTED_MATRICES
        for method in ["forward", *methods] if is_small else methods:
            yield from self._whole(module, method, "ffn")

    def dense_layers(self, module: nn.Module) -> Iterator[Site]:
        if count_matrices(module) == 1:
            yield from self._whole(module, "forward", "dense")

    def _whole(self, module: nn.Module, method: str, kind: Kind) -> Iterator[Site]:
        if not self._is_free(module) or _has_options(getattr(module, method)):
            return
        is_adapted = count_matrices(module) > MOST_MATRICES
        traced = (
            self.trace(module, method, MOST_ADAPTED_MATRICES) if is_adapted else self.trace(module, method)
        )
        if not traced.is_pure or any(symbol.writes for symbol in traced.inputs):
            return
        assert isinstance(traced.output, Symbol)
        if kind == "norm" and traced.output.name == "layer_norm":
            return
        name = self.paths[module] if method == "forward" else f"{self.paths[module]}.{method}"
        with suppress(Error):  # Anything that is no function of one token, or weights that cannot be packed.
            parameters = self.tied_parameters if is_dense(module) else self.parameters
            graph, parts, order = recognize(traced.tape, traced.output, traced.inputs, parameters, name)
            if parts and _kind_of(graph) == kind:
                yield Site(kind, graph, parts, MethodCode([module], [self.paths[module]], method, order))

    def norms(self, module: nn.Module) -> Iterator[Site]:
        """A norm that is spelt out takes seven operations, which for one token cost as much as a matmul."""
        if not count_matrices(module) and not any(module.children()):
            yield from self._whole(module, "forward", "norm")

    def inline(self, module: nn.Module) -> Iterator[Site]:
        near = [layer for layer in _near(module) if is_dense(layer) and self._is_free(layer)]
        if near and self._is_free(module):
            traced = self.trace(module, "forward")
            self._leave_directly_read(near, traced)
            for last, layer in traced.calls:
                with suppress(Error):
                    yield from self._ending_in(last, layer, module)

    def _ending_in(self, last: Symbol, last_layer: nn.Module, parent: nn.Module) -> Iterator[Site]:
        traced = self.trace(parent, "forward")
        layers = {id(symbol): layer for symbol, layer in traced.calls}
        if not isinstance(hidden := last.args[0], Symbol):
            return
        steps = ancestry(hidden, lambda symbol: id(symbol) in layers)
        firsts = [step for step in steps.values() if id(step) in layers]
        # While the model runs, symbols follow only these operations.
        if any(id(step) not in layers and step.name not in (*POINTWISE, *VIEWS) for step in steps.values()):
            return
        sources = list({id(first.args[0]): first.args[0] for first in firsts}.values())
        if len(sources) != 1 or not isinstance(sources[0], Symbol):
            return
        modules = [*(layers[id(first)] for first in firsts), last_layer]
        readers = [symbol for symbol in traced.tape.symbols if id(symbol) not in steps and symbol is not last]
        seen = [*traced.escaped, *(operand for reader in readers for operand in reader.operands)]
        if any(id(symbol) in steps for symbol in seen) or any(traced.count(layer) > 1 for layer in modules):
            return
        graph, parts, _ = recognize(traced.tape, last, sources, self.parameters, self.paths[last_layer])
        if _kind_of(graph) != "ffn" or {part.slot.module for part in parts} != set(modules):
            return
        names = [self.paths[module] for module in modules]
        places = dict(zip(map(id, firsts), names, strict=False))
        between = {
            module: self.paths[module]
            for module, symbols in traced.entered
            if module not in modules and any(id(symbol) in steps for symbol in symbols)
        }
        spelling = spell(hidden, lambda symbol: places.get(id(symbol)))
        code = InlineCode(
            modules,
            names,
            "forward",
            spelling,
            lambda values: replay(hidden, firsts, values),
            between,
            parent,
        )
        yield Site("ffn", graph, parts, code)

    def _leave_directly_read(self, layers: list[nn.Module], traced: Trace) -> None:
        readers = (symbol for symbol in traced.tape.symbols if symbol.name != "size")
        reads = Counter(id(parameter_of(operand)) for symbol in readers for operand in symbol.operands)
        for layer in layers:
            is_packed = not any(map(self.parameters.obstacle, layer.parameters()))
            if is_packed and reads[id(layer.weight)] > traced.count(layer):
                self.reasons.setdefault(layer, "its parent reads its weight directly")

    def leftovers(self, ffn_only: bool) -> Iterator[tuple[str, str]]:
        for module, path in self.paths.items():
            own = list(module.parameters(recurse=False))
            if not any(p.ndim > 1 and id(p) not in self.claimed for p in own) and not _is_wrapped(module):
                continue
            if not isinstance(module, nn.Linear) and not is_dense(module):
                rest = self.unguarded.get(module, f"{type(module).__name__} is not a dense layer")
                yield path, self.reasons.get(module, rest)
                continue
            obstacle = next(filter(None, map(self.parameters.obstacle, own)), None)
            rest = "it is in no FFN block, and ffn_only is set" if ffn_only else "it has code of its own"
            yield path, self.reasons.get(module) or obstacle or self.unguarded.get(module, rest)


def _has_options(function: Callable[..., object]) -> bool:
    arguments = inspect.signature(function).parameters.values()
    return any(each.default is not each.empty or each.kind > each.POSITIONAL_OR_KEYWORD for each in arguments)


def _kind_of(graph: Graph) -> Kind | None:
    """Several blocks in a row are no block: each is replaced by itself."""
    depth, matmuls = hidden_layers(graph), len(graph.matmuls)
    if depth == 1 or (depth and matmuls <= MOST_MATRICES):
        return "ffn"
    if not matmuls:
        return "norm" if len(graph.nodes) == 2 and isinstance(graph.output, Norm) else None
    is_plain = all(isinstance(node, Input | MatMul | Bias | Scale | Norm | Residual) for node in graph.nodes)
    return "dense" if matmuls == 1 and is_plain else None


def _near(module: nn.Module) -> Iterator[nn.Module]:
    """The modules whose calls a trace of `module` can see."""
    for child in module.children():
        if count_matrices(child) <= MOST_MATRICES:
            yield from child.modules()
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from child.children()


def _is_wrapped(module: nn.Module) -> bool:
    """Whether it is a dense layer whose weight is computed, as after pruning or `weight_norm`."""
    return isinstance(module, nn.Linear) and "weight" not in module._parameters
