"""Finds mixtures of experts. Their code branches on the data, so the table of families describes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ffncc.frontends.checkpoint.recipe import ModelStack, Recipe
from ffncc.frontends.spec.blueprint import Blueprint
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Weight
from ffncc.ir.record import from_record, to_record
from ffncc.pytorch.code.block import BlockCode, StandIn, run_own
from ffncc.pytorch.code.modules import is_intercepted, is_overridden
from ffncc.pytorch.code.patches import Patch
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.weights.parameters import Parameters, Slot, views_of
from ffncc.support.errors import Error, UnsupportedError

_COLLECTORS = "transformers.utils.output_capturing"


@dataclass(frozen=True, eq=False)
class _MixtureCode(BlockCode):
    """A mixture's `forward`, which may also return its router's scores."""

    router: nn.Module
    gives_scores: bool

    is_traced = False

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        [root] = self.roots
        result = type(root).forward(root, *inputs)
        return [result[0] if self.gives_scores else result]

    def patches(self, stand_in: StandIn) -> list[Patch]:
        return [(self.roots[0], "forward", _MixturePatch(self, stand_in))]

    def still_calls(self, module: nn.Module) -> bool:
        return module is self.router


@dataclass(frozen=True, eq=False)
class _MixturePatch:
    """Replaces a mixture's `forward`. It still calls the router where its scores are wanted."""

    code: _MixtureCode
    stand_in: StandIn

    def __call__(self, hidden_states: torch.Tensor) -> Any:
        code, outputs = self.code, None
        hooks = code.router._forward_hooks.values()
        # transformers collects `router_logits` with a hook, which stays. Any other may change the routing.
        if code.router._forward_pre_hooks or any(hook.__module__ != _COLLECTORS for hook in hooks):
            self.stand_in.decline("its router has a hook")
        else:
            outputs = self.stand_in.attempt([hidden_states])
        if outputs is None:
            return run_own(code.roots[0], "forward", hidden_states)
        if code.gives_scores or hooks:
            _, scores, _ = code.router(hidden_states.reshape(-1, hidden_states.shape[-1]))
        return (outputs[0], scores) if code.gives_scores else outputs[0]


def expert_site(module: nn.Module, path: str, parameters: Parameters) -> Site:
    config: Any = module.get_submodule("experts").config
    try:
        recipe = _sparse_recipe(config.to_dict())
        weights, wholes = {}, dict[Slot, Weight]()
        for key, stored in recipe.weights.items():
            if not key.startswith("norm_"):
                owner, _, name = stored.name.partition(".")[2].rpartition(".")
                slot = parameters.slot(getattr(module.get_submodule(owner), name))
                wholes[slot] = wholes.get(slot) or slot.read()
                suffix = "" if stored.half is None else f".half{stored.half}"
                weights[key] = Weight(slot.name + suffix, stored.view(wholes[slot].values))
        spec = recipe.spec.model_copy(update={"norm": None, "residual": False})
        tensors = {key: LazyTensor.of(key, weight.values) for key, weight in weights.items()}
        outline = Blueprint(path, spec, tensors).outline
    except (Error, AttributeError) as error:
        raise UnsupportedError(f"its experts cannot be read: {error}") from error
    graph = from_record(to_record(outline), [weights.get(w.name, w) for w in outline.weights], path)
    slots = {slot: views_of(slot, whole, graph.weights) for slot, whole in wholes.items()}
    router = next(slot.module for slot in slots if slot.name == weights["w_router"].name)
    inner = [other for other in module.modules() if other is not module and other is not router]
    if any(is_overridden(each, "forward") for each in (module, router)) or any(map(is_intercepted, inner)):
        raise UnsupportedError("a hook or a patch on its experts would be skipped")
    if set(map(id, module.parameters())) - {id(slot.tensor) for slot in slots}:
        raise UnsupportedError(f"it has weights that a {config.model_type} block does not")
    code = _MixtureCode([module], [path], "forward", router, config.model_type == "gpt_oss")
    return Site("experts", graph, slots, code)


def _sparse_recipe(config: dict[str, Any]) -> Recipe:
    """Gives the recipe of the first layer that routes. All such layers of a model are alike."""
    stack = ModelStack(config["model_type"], config, "decoder", in_memory=True)
    for recipe in map(stack.recipe, range(stack.depth or 1)):
        if recipe.spec.experts:
            return recipe
    raise UnsupportedError(f"no layer of a {stack.model_type} model routes")
