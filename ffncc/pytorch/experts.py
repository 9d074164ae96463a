"""Mixtures of experts. Their code branches on the data, so the table of families describes them instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ffncc.frontends.checkpoint.recipe import ModelStack, Recipe
from ffncc.frontends.spec.blueprint import Blueprint
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir.record import from_record, to_record
from ffncc.pytorch.code import Code, StandIn, run_own
from ffncc.pytorch.facts import is_overridden
from ffncc.pytorch.patches import Patch
from ffncc.pytorch.sites import Site
from ffncc.pytorch.tracing import is_intercepted
from ffncc.pytorch.weights import Parameters
from ffncc.support.errors import Error, UnsupportedError

_COLLECTORS = "transformers.utils.output_capturing"


@dataclass(frozen=True, eq=False)
class _MixtureCode(Code):
    router: nn.Module
    gives_scores: bool

    is_traced = False

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        [root] = self.roots
        result = type(root).forward(root, *inputs)
        return [result[0] if self.gives_scores else result]

    def patches(self, stand_in: StandIn) -> list[Patch]:
        return [(self.roots[0], "forward", _Mixture(self, stand_in))]

    def still_calls(self, module: nn.Module) -> bool:
        return module is self.router


@dataclass(frozen=True, eq=False)
class _Mixture:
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
        weights = {}
        for key, stored in recipe.weights.items():
            if not key.startswith("norm_"):
                owner, _, name = stored.name.partition(".")[2].rpartition(".")
                view: Any = stored.view  # It only slices and swaps axes, which tensors do as arrays do.
                suffix = "" if stored.half is None else f".half{stored.half}"
                weights[key] = parameters.weight(getattr(module.get_submodule(owner), name), view, suffix)
        spec = recipe.spec.model_copy(update={"norm": None, "residual": False})
        outline = Blueprint(
            path, spec, {key: LazyTensor.of(key, w.values) for key, w in weights.items()}
        ).outline
    except (Error, AttributeError) as error:
        raise UnsupportedError(f"its experts cannot be read: {error}") from error
    graph = from_record(to_record(outline), [weights.get(w.name, w) for w in outline.weights], path)
    parts = parameters.parts(graph.weights)
    router = parameters.parts([weights["w_router"]])[0].slot.module
    inner = [other for other in module.modules() if other is not module and other is not router]
    if (
        is_overridden(module, "forward")
        or is_overridden(router, "forward")
        or any(map(is_intercepted, inner))
    ):
        raise UnsupportedError("a hook or a patch on its experts would be skipped")
    if set(map(id, module.parameters())) - {id(part.slot.tensor) for part in parts}:
        raise UnsupportedError(f"it has weights that a {config.model_type} block does not")
    code = _MixtureCode([module], [path], "forward", router, config.model_type == "gpt_oss")
    return Site("experts", graph, parts, code)


def _sparse_recipe(config: dict[str, Any]) -> Recipe:
    """All of a model's layers that route do so alike."""
    stack = ModelStack(config["model_type"], config, "decoder", in_memory=True)
    for recipe in map(stack.recipe, range(stack.depth or 1)):
        if recipe.spec.experts:
            return recipe
    raise UnsupportedError(f"no layer of a {stack.model_type} model routes")
