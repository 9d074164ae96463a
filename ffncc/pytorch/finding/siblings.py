"""Finds dense layers that read the same input, such as attention's q, k and v, so that they share a kernel.

A wrong guess costs only time: each of them still looks at the input that it gets.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from ffncc.pytorch.code.modules import is_dense, is_overridden, is_transformers_model
from ffncc.pytorch.code.tracing import trace
from ffncc.pytorch.finding.sites import Site


def with_siblings(sites: Sequence[Site], model: nn.Module) -> list[list[Site]]:
    """Puts all of `sites` in groups, in order."""
    dense = {
        site.code.roots[0]: site
        for site in sites
        if site.kind == "dense" and site.device.type == "cpu" and is_dense(site.code.roots[0])
    }
    groups: dict[Site, list[Site]] = {}
    for parent in model.modules():
        layers = [child for child in parent.children() if child in dense and dense[child] not in groups]
        is_traceable = not is_transformers_model(parent) and not is_overridden(parent, "forward")
        for alike in _by_input(parent, layers) if len(layers) > 1 and is_traceable else ():
            group = [dense[layer] for layer in alike]
            if len({site.graph.d_model for site in group}) == 1:
                groups |= dict.fromkeys(group, group)
    whole = (groups.get(site, [site]) for site in sites)
    return list({id(group): group for group in whole}.values())


def _by_input(parent: nn.Module, layers: list[nn.Module]) -> list[list[nn.Module]]:
    """Groups layers by their input, with and without each optional argument, which may feed k and v."""
    arguments = inspect.signature(parent.forward).parameters.values()
    optional = [each.name for each in arguments if each.default is None]
    plain, *others = (trace(parent, "forward", also=name) for name in (None, *optional))
    groups = defaultdict(list)
    for layer in (layer for layer in layers if plain.count(layer) == 1):
        sources = (
            tuple(id(output.args[0]) for output, called in each.calls.items() if called is layer)
            for each in (plain, *others)
        )
        groups[tuple(sources)].append(layer)
    return list(groups.values())
