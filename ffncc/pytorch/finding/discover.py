"""Finds what can be compiled in a model, and says why the rest cannot."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from torch import nn

from ffncc.pytorch.code.block import MethodCode
from ffncc.pytorch.code.inline import InlineCode
from ffncc.pytorch.code.modules import count_matrices, is_dense, is_overridden, is_transformers_model
from ffncc.pytorch.code.symbols import Symbol
from ffncc.pytorch.code.tracing import MOST_ADAPTED_MATRICES, MOST_MATRICES, Trace, parameter_of, trace
from ffncc.pytorch.finding.inline import inline_site
from ffncc.pytorch.finding.recognize import kind_of, recognize
from ffncc.pytorch.finding.siblings import with_siblings
from ffncc.pytorch.finding.sites import Kind, Site
from ffncc.pytorch.weights.parameters import Parameters
from ffncc.support.errors import Error, UnsupportedError

# Where BERT, ALBERT and PyTorch's own layers keep their block. No other method is safe to call.
_BLOCK_METHODS = ("feed_forward_chunk", "ff_chunk", "_ff_block")


def discover(model: nn.Module, ffn_only: bool) -> tuple[list[list[Site]], dict[str, str]]:
    """Gives the sites of each kernel, in the model's order, and why each other matrix's module is left."""
    search = _Search(model)
    # Larger blocks come first, since a parameter goes to the first site that asks for it.
    finders: list[Callable[[nn.Module], Iterator[Site]]] = [search.mixtures, search.blocks, search.inline]
    for finder in finders if ffn_only else [*finders, search.dense_layers, search.norms]:
        for module in search.paths:
            for site in finder(module):
                search.claim(site)
    order = {module: place for place, module in enumerate(search.paths)}
    sites = sorted(search.sites, key=lambda site: order[next(iter(site.slots)).module])
    return with_siblings(sites, model), dict(search.leftovers(ffn_only))


class _Search:
    """One search of a model: a finder for each kind of site, and the parameters claimed so far."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path or type(model).__name__ for path, module in model.named_modules()}
        self.parents = Counter(child for module in self.paths for child in module.children())
        self.parameters = Parameters(model)
        self.tied_parameters = Parameters(model, with_ties=True)
        self.trace = cache(trace)
        self.sites: list[Site] = []
        self.claimed: set[int] = set()
        self.reasons: dict[nn.Module, str] = {}
        self.unwatchable: dict[nn.Module, str] = {}  # Smaller blocks inside these may still be taken.
        for module in self.paths:
            if isinstance(module, nn.MultiheadAttention):
                self._leave(module, "nn.MultiheadAttention passes its weights to one native operation")

    def claim(self, site: Site) -> None:
        tensors = {id(slot.tensor) for slot in site.slots}
        # A layer with a second parent is called from elsewhere too.
        root = None if isinstance(site.code, InlineCode) else site.code.roots[0]
        shared = any(self.parents[slot.module] > 1 for slot in site.slots if slot.module is not root)
        if shared or tensors & self.claimed or any(slot.module in self.reasons for slot in site.slots):
            return
        try:
            _ = site.watcher
        except UnsupportedError as error:
            self.unwatchable[site.code.roots[-1]] = str(error)
        else:
            self.sites.append(site)
            self.claimed |= tensors

    def _leave(self, module: nn.Module, reason: str) -> None:
        self.reasons |= dict.fromkeys(module.modules(), reason)

    def _is_free(self, module: nn.Module) -> bool:
        """Says whether a module runs its class's code, is safe to trace, and has an unclaimed parameter."""
        unclaimed = any(id(parameter) not in self.claimed for parameter in module.parameters())
        return unclaimed and not is_transformers_model(module) and not is_overridden(module, "forward")

    def mixtures(self, module: nn.Module) -> Iterator[Site]:
        experts = module._modules.get("experts")
        if hasattr(experts, "gate_up_proj") and hasattr(experts, "config"):
            # Slow to import, and most models have none.
            from ffncc.pytorch.finding.experts import expert_site

            try:
                yield expert_site(module, self.paths[module], self.parameters)
            except UnsupportedError as error:
                self._leave(module.get_submodule("experts"), str(error))

    def blocks(self, module: nn.Module) -> Iterator[Site]:
        methods = [m for m in _BLOCK_METHODS if hasattr(type(module), m) and not is_overridden(module, m)]
        is_small = 2 <= count_matrices(module) <= MOST_ADAPTED_MATRICES
        for method in ["forward", *methods] if is_small else methods:
            yield from self._whole(module, method, "ffn")

    def dense_layers(self, module: nn.Module) -> Iterator[Site]:
        if count_matrices(module) == 1:
            yield from self._whole(module, "forward", "dense")

    def _whole(self, module: nn.Module, method: str, kind: Kind) -> Iterator[Site]:
        if not self._is_free(module) or _has_options(getattr(module, method)):
            return
        most = MOST_ADAPTED_MATRICES if count_matrices(module) > MOST_MATRICES else MOST_MATRICES
        traced = self.trace(module, method, most)
        if not traced.is_pure or any(symbol.writes for symbol in traced.inputs):
            return
        assert isinstance(traced.output, Symbol)
        if kind == "norm" and traced.output.name == "layer_norm":
            return
        name = self.paths[module] if method == "forward" else f"{self.paths[module]}.{method}"
        with suppress(Error):  # Anything that is no function of one token, or weights that cannot be packed.
            parameters = self.tied_parameters if is_dense(module) else self.parameters
            graph, slots, order = recognize(traced.tape, traced.output, traced.inputs, parameters, name)
            if slots and kind_of(graph) == kind:
                yield Site(kind, graph, slots, MethodCode([module], [self.paths[module]], method, order))

    def norms(self, module: nn.Module) -> Iterator[Site]:
        """Finds a spelt-out norm, whose seven operations cost one token as much as a matmul."""
        if not count_matrices(module) and not any(module.children()):
            yield from self._whole(module, "forward", "norm")

    def inline(self, module: nn.Module) -> Iterator[Site]:
        near = [layer for layer in _near(module) if is_dense(layer) and self._is_free(layer)]
        if near and self._is_free(module):
            traced = self.trace(module, "forward", MOST_MATRICES)
            self._leave_directly_read(near, traced)
            for last in traced.calls:
                with suppress(Error):
                    if site := inline_site(traced, last, module, self.paths, self.parameters):
                        yield site

    def _leave_directly_read(self, layers: list[nn.Module], traced: Trace) -> None:
        readers = (symbol for symbol in traced.tape.symbols if symbol.name != "size")
        reads = Counter(id(parameter_of(operand)) for symbol in readers for operand in symbol.inputs)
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
                rest = self.unwatchable.get(module, f"{type(module).__name__} is not a dense layer")
                yield path, self.reasons.get(module, rest)
                continue
            obstacle = next(filter(None, map(self.parameters.obstacle, own)), None)
            rest = "it is in no FFN block, and ffn_only is set" if ffn_only else "it has code of its own"
            yield path, self.reasons.get(module) or obstacle or self.unwatchable.get(module, rest)


def _has_options(function: Callable[..., object]) -> bool:
    arguments = inspect.signature(function).parameters.values()
    return any(each.default is not each.empty or each.kind > each.POSITIONAL_OR_KEYWORD for each in arguments)


def _near(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules whose calls a trace of `module` can see."""
    for child in module.children():
        if count_matrices(child) <= MOST_MATRICES:
            yield from child.modules()
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from child.children()


def _is_wrapped(module: nn.Module) -> bool:
    """Says whether a module is a dense layer whose weight is computed, as after pruning or `weight_norm`."""
    return isinstance(module, nn.Linear) and "weight" not in module._parameters
