"""The steps of `accelerate`: find, build, check, and only then change the model."""

from typing import Any, TypeVar

import torch
from torch import nn

from ffncc.hosts.budget import compile_each
from ffncc.hosts.plan import Fingerprints, ModelPlan, fingerprints, read_plan
from ffncc.hosts.report import LOG, HostReport
from ffncc.hosts.tuning import tune_shapes
from ffncc.pytorch.code.modules import is_transformers_model
from ffncc.pytorch.finding.discover import discover
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.install import install, is_accelerated, release_originals
from ffncc.pytorch.planning.budget import spend
from ffncc.pytorch.planning.gpu import narrow_dtype, rejected_blocks
from ffncc.pytorch.planning.groups import SiteGroup, check_kernel
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.weights.aliases import ALIAS_WARNING
from ffncc.pytorch.weights.parameters import stored_arrays
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.inputs import AnyPath
from ffncc.support.machine import trim_heap
from ffncc.support.options import Options

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@needing_memory("accelerating the model")
def accelerate(
    model: AnyModule, ffn_only: bool = False, plan: AnyPath | None = None, **settings: Any
) -> AnyModule:
    """Swap a model's FFN blocks, and unless `ffn_only` its other dense layers, for compiled ones, in place.

    `settings` are those of `ffncc.compile`, but `sample` is an input of the model. With one, `tolerance`
    holds on the final hidden states. `model.ffncc_report` then says what was replaced and what was left.
    `plan` is a file from `ffncc.save_plan`, which takes the place of planning and compiling.
    """
    options = Options.parse(settings)
    _check_model(model)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        report = _replace(model, ffn_only, plan, settings, options)
    if aliased := release_originals(model):
        LOG.warning(ALIAS_WARNING, f"{len(aliased)} weights (first {aliased[0]})")
    trim_heap()
    LOG.info("accelerated %s:\n%r", type(model).__name__, report)
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise InputError(f"accelerate: expected a torch.nn.Module, not a {type(model).__name__}{hint}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnsupportedError("accelerate: TorchScript does not run Python methods; pass the eager model")
    if is_accelerated(model):
        raise InputError("accelerate: the model is accelerated already; ffncc.pytorch.restore undoes that")
    if any(isinstance(module, nn.Dropout) and module.training and module.p for module in model.modules()):
        raise InputError("accelerate: the model is in training mode, with dropout; call model.eval() first")


def _replace(
    model: nn.Module, ffn_only: bool, saved: AnyPath | None, settings: dict[str, Any], options: Options
) -> HostReport:
    """Finds, plans and installs the kernels. The sites, which hold the original weights, end with it."""
    found, left = discover(model, ffn_only)
    if all(sites[0].kind == "norm" for sites in found):
        wanted = "FFN block" if ffn_only else "FFN block or dense layer"
        reasons = "".join(f"; {path}: {reason}" for path, reason in list(left.items())[:3])
        raise UnsupportedError(f"accelerate: found no {wanted} to compile in {type(model).__name__}{reasons}")
    groups = [SiteGroup.of(sites, settings, _decodes(model)) for sites in found]
    weights = fingerprints(stored_arrays(model))
    if saved is None:
        plan, dropped = _planned(model, groups, weights, options)
    else:
        plan, dropped = read_plan(saved, [group.subgraph for group in groups], weights, settings), {}
    runners, replaced = {}, {}
    for group in groups:
        if not (entry := plan.entries.get(name := group.subgraph.graph.name)):
            left |= {s.graph.name: dropped.get(s, "the plan has no kernel for it") for s in group.sites}
            continue
        for site, launcher in group.launchers(entry.block).items():
            runners[site] = Runner(site.watcher, launcher)
            narrow = narrow_dtype(site, entry.block)
            replaced[site.graph.name] = plan.replaced(name, site.kind, site.graph, narrow)
    report = plan.report(replaced, left)
    install(model, runners, report, plan)
    return report


def _planned(
    model: nn.Module, groups: list[SiteGroup], weights: Fingerprints, options: Options
) -> tuple[ModelPlan, dict[Site, str]]:
    """Builds and checks the kernels. Also gives the reason for each site that is better left as it is."""
    subgraphs = [group.subgraph for group in groups]
    has_sample = options.sample is not None or options.limit_name
    outcome = spend(model, groups, options) if has_sample else compile_each(subgraphs)
    runners = {}
    for group in groups:
        for site, launcher in group.launchers(outcome.blocks[group.subgraph]).items():
            check_kernel(site, launcher, group.subgraph)
            runners[site] = Runner(site.watcher, launcher)
    if options.tune:
        dtypes = {g.subgraph: narrow_dtype(g.sites[0], outcome.blocks[g.subgraph]) for g in groups}
        tune_shapes(outcome.blocks, options.tune, dtypes)
    if dropped := rejected_blocks(runners, options.tokens):
        message = "%d of %d blocks stay as they are on this GPU; model.ffncc_report says why"
        LOG.warning(message, len(dropped), len(runners))
    for group in groups:
        if group.sites[0] in dropped:
            del outcome.blocks[group.subgraph]
    return ModelPlan.of(outcome, weights, options), dropped


def _decodes(model: nn.Module) -> bool:
    """Says whether the model may run on one token at a time. Only a transformers model can rule that out."""
    transformers: list[Any] = list(filter(is_transformers_model, model.modules()))
    return not transformers or any(each.can_generate() for each in transformers)
