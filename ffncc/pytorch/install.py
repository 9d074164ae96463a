"""Putting compiled blocks into a model, all or none, and taking them out again."""

import gc
from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from ffncc.hosts.plan import ModelPlan
from ffncc.hosts.report import ModelReport
from ffncc.pytorch.dispatch import Dispatcher
from ffncc.pytorch.memory import have_aliases, is_foreign
from ffncc.pytorch.overrides import OVERRIDES
from ffncc.pytorch.packed import PackedWeight, pack, unpack
from ffncc.pytorch.pages import unmap_file_pages
from ffncc.pytorch.patches import Patch, apply_patches, revert_patches
from ffncc.pytorch.runner import Runner
from ffncc.pytorch.seals import digest_of, sealed, unchanged
from ffncc.pytorch.sites import Site
from ffncc.pytorch.vault import Spill
from ffncc.support.errors import InputError

_INSTALLED = "_ffncc_installed"


def is_accelerated(model: nn.Module) -> bool:
    is_packed = any(isinstance(parameter, PackedWeight) for parameter in model.parameters())
    return is_packed or any(_INSTALLED in vars(module) for module in model.modules())


def install(model: nn.Module, runners: Mapping[Site, Runner], report: ModelReport, plan: ModelPlan) -> None:
    """All that can fail comes before the first change."""
    spill = Spill()
    patches: list[Patch] = []
    for site, runner in runners.items():
        parameters = {
            slot.name: (slot.tensor.detach(), parts, site.code.still_calls(slot.module))
            for slot, parts in site.packed_slots.items()
        }
        runner.vault.fill(parameters, spill)
        runner.weights, runner.pauses = [slot.tensor for slot in site.slots], report.paused
        patches += (own := site.code.patches(Dispatcher(runner)))
        runner.guard.facts.extend(site.code.patched_facts(own))
        runner.guard.facts.extend(unchanged(slot.tensor, slot.name) for slot in site.slots if slot.is_tied)
        runner.forget()
    owners = {slot.module for site in runners for slot in site.packed_slots}
    for module in model.modules():
        if not owners.isdisjoint(module.modules()):
            patches += [(module, name, partial(method, module)) for name, method in OVERRIDES.items()]
    patches += [(model, "ffncc_report", report), (model, "ffncc_plan", plan)]
    for site, runner in runners.items():
        for slot in site.packed_slots:
            pack(slot.tensor, runner.vault, slot.name)
    vars(model)[_INSTALLED] = apply_patches(model, patches), list(runners.values())


def release_originals(model: nn.Module) -> list[str]:
    """Let go of the replaced weights' memory, and name those that something else can still write to."""
    runners: list[Runner] = vars(model)[_INSTALLED][1]
    gc.collect()
    loans = [(runner.vault.loans, name) for runner in runners for name in runner.vault.loans]
    originals = [table[name] for table, name in loans]
    aliased = have_aliases(originals, [weight for runner in runners for weight in runner.weights])
    unmap_file_pages(originals)
    for (table, name), is_aliased in zip(loans, aliased, strict=True):
        if not (is_aliased or is_foreign(table[name])):
            del table[name]
    tied = {
        r.launcher.name: each for r in runners for each in r.weights if not isinstance(each, PackedWeight)
    }
    unsealed = [name for name, weight in tied.items() if digest_of(weight) != sealed(weight)]
    return [*(name for table, name in loans if name in table), *unsealed]


def restore(model: nn.Module) -> nn.Module:
    """Undo `ffncc.accelerate`, in place."""
    if not isinstance(model, nn.Module) or _INSTALLED not in vars(model):
        raise InputError("restore: this is not a model that ffncc.accelerate returned")
    undo, runners = vars(model)[_INSTALLED]
    weights = [weight for runner in runners for weight in runner.weights if isinstance(weight, PackedWeight)]
    with torch.inference_mode(False):
        for weight, values in [(weight, weight.lend()) for weight in weights]:
            unpack(weight, values)
    for runner in runners:
        runner.retire()
    revert_patches(undo)
    del vars(model)[_INSTALLED]
    return model
