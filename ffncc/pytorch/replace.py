"""`accelerate`: find, build, check, and only then change the model."""

from typing import Any, TypeVar

import torch
from torch import nn

from ffncc.hosts.budget import compile_each
from ffncc.hosts.plan import Fingerprints, ModelPlan, fingerprints, read_plan
from ffncc.hosts.report import LOG, ModelReport
from ffncc.hosts.tuning import tune_shapes
from ffncc.pytorch.budget import spend
from ffncc.pytorch.build import Team, check
from ffncc.pytorch.discover import discover
from ffncc.pytorch.gpu import losers, narrow_dtype
from ffncc.pytorch.install import install, is_accelerated, release_originals
from ffncc.pytorch.memory import ALIAS_WARNING
from ffncc.pytorch.runner import Runner
from ffncc.pytorch.sites import Site
from ffncc.pytorch.weights import stored_arrays
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.inputs import AnyPath
from ffncc.support.machine import trim_heap
from ffncc.support.options import Options

Model = TypeVar("Model", bound=nn.Module)


@needing_memory("accelerating the model")
def accelerate(model: Model, ffn_only: bool = False, plan: AnyPath | None = None, **settings: Any) -> Model:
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
) -> ModelReport:
    """The sites, which hold the original weights, end with this call."""
    groups, left = discover(model, ffn_only)
    if all(sites[0].kind == "norm" for sites in groups):
        wanted = "FFN block" if ffn_only else "FFN block or dense layer"
        reasons = "".join(f"; {path}: {reason}" for path, reason in list(left.items())[:3])
        raise UnsupportedError(f"accelerate: found no {wanted} to compile in {type(model).__name__}{reasons}")
    teams = [Team.of(sites, settings, _decodes(model)) for sites in groups]
    parts, weights = [team.part for team in teams], fingerprints(stored_arrays(model))
    if saved is None:
        plan, dropped = _planned(model, teams, weights, options)
    else:
        plan, dropped = read_plan(saved, parts, weights, settings), {}
    runners, replaced = {}, {}
    for team in teams:
        if not (entry := plan.entries.get(name := team.part.graph.name)):
            left |= {
                site.graph.name: dropped.get(site, "the plan has no kernel for it") for site in team.sites
            }
            continue
        for site, launcher in team.launchers(entry.block).items():
            runners[site] = Runner(site.guard, launcher)
            narrow = narrow_dtype(site, entry.block)
            replaced[site.graph.name] = plan.replaced(name, site.kind, site.graph, narrow)
    report = plan.report(replaced, left)
    install(model, runners, report, plan)
    return report


def _planned(
    model: nn.Module, teams: list[Team], weights: Fingerprints, options: Options
) -> tuple[ModelPlan, dict[Site, str]]:
    """With the reason for each site that is better left as it is."""
    parts = [team.part for team in teams]
    outcome = compile_each(parts) if options.sample is None else spend(model, teams, options.sample)
    runners = {}
    for team in teams:
        for site, launcher in team.launchers(outcome.blocks[team.part]).items():
            check(site, launcher, team.part)
            runners[site] = Runner(site.guard, launcher)
    if options.tune:
        dtypes = {team.part: narrow_dtype(team.sites[0], outcome.blocks[team.part]) for team in teams}
        tune_shapes(outcome.blocks, options.tune, dtypes)
    if dropped := losers(runners, options.tokens):
        message = "%d of %d blocks stay as they are on this GPU; model.ffncc_report says why"
        LOG.warning(message, len(dropped), len(runners))
    for team in teams:
        if team.sites[0] in dropped:
            del outcome.blocks[team.part]
    return ModelPlan.of(outcome, weights, options), dropped


def _decodes(model: nn.Module) -> bool:
    """Only a transformers model can say that it does not."""
    transformers: list[Any] = [module for module in model.modules() if hasattr(module, "base_model_prefix")]
    return not transformers or any(each.can_generate() for each in transformers)
