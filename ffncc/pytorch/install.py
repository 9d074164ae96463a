"""Puts compiled blocks into a model, all or none, and takes them out again."""

import gc
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import nn

from ffncc.hosts.plan import ModelPlan
from ffncc.hosts.report import HostReport
from ffncc.pytorch.code.patches import Patch, apply_patches, revert_patches
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.running.dispatch import Dispatcher
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.watching.conditions import Condition
from ffncc.pytorch.weights.aliases import have_aliases, is_foreign
from ffncc.pytorch.weights.digests import Digest, cached_digest, digest_of
from ffncc.pytorch.weights.overrides import OVERRIDES
from ffncc.pytorch.weights.packed import PackedWeight, pack, unpack
from ffncc.pytorch.weights.pages import unmap_file_pages
from ffncc.pytorch.weights.store import SpillFile
from ffncc.support.errors import InputError

_INSTALLED = "_ffncc_installed"


def is_accelerated(model: nn.Module) -> bool:
    is_packed = any(isinstance(parameter, PackedWeight) for parameter in model.parameters())
    return is_packed or any(_INSTALLED in vars(module) for module in model.modules())


def install(model: nn.Module, runners: Mapping[Site, Runner], report: HostReport, plan: ModelPlan) -> None:
    """Patches the model and packs its weights. All that can fail comes before the first change."""
    spill = SpillFile()
    patches: list[Patch] = []
    for site, runner in runners.items():
        runner.store.fill(site.packed_slots, site.code.still_calls, spill)
        runner.weights, runner.pauses = [slot.tensor for slot in site.slots], report.paused
        patches += (own := site.code.patches(Dispatcher(runner)))
        runner.watcher.conditions.extend(_installed_conditions(site, own))
        runner.close_fast_path()
    owners = {slot.module for site in runners for slot in site.packed_slots}
    for module in model.modules():
        if not owners.isdisjoint(module.modules()):
            patches += [(module, name, partial(method, module)) for name, method in OVERRIDES.items()]
    patches += [(model, "ffncc_report", report), (model, "ffncc_plan", plan)]
    for site, runner in runners.items():
        for slot in site.packed_slots:
            pack(slot.tensor, runner.store, slot.name)
    vars(model)[_INSTALLED] = apply_patches(model, patches), list(runners.values())


def _installed_conditions(site: Site, patches: list[Patch]) -> Iterator[Condition]:
    """Yields conditions: patches that work together all stay, and tied weights do not change."""
    for layer, key, patch in patches if len(patches) > 1 else ():
        yield Condition(dict.get, layer, key, patch, f"{site.code.paths[layer]}.{key} was set", in_vars=True)
    for slot in (slot for slot in site.slots if slot.is_tied):
        yield Condition(_has_digest, slot.tensor, digest_of(slot.tensor), True, f"{slot.name} was written to")


def _has_digest(tensor: torch.Tensor, digest: Digest) -> bool:
    return digest_of(tensor) == digest


def release_originals(model: nn.Module) -> list[str]:
    """Frees the replaced weights' memory, and names those that something else can still write to."""
    runners: list[Runner] = vars(model)[_INSTALLED][1]
    gc.collect()
    held = [(runner.store.aliased, name) for runner in runners for name in runner.store.aliased]
    originals = [table[name] for table, name in held]
    aliased = have_aliases(originals, [weight for runner in runners for weight in runner.weights])
    unmap_file_pages(originals)
    for (table, name), is_aliased in zip(held, aliased, strict=True):
        if not (is_aliased or is_foreign(table[name])):
            del table[name]
    tied = {
        r.launcher.name: each for r in runners for each in r.weights if not isinstance(each, PackedWeight)
    }
    uncached = [name for name, weight in tied.items() if digest_of(weight) != cached_digest(weight)]
    return [*(name for table, name in held if name in table), *uncached]


def restore(model: nn.Module) -> nn.Module:
    """Undo `ffncc.accelerate`, in place."""
    if not isinstance(model, nn.Module) or _INSTALLED not in vars(model):
        raise InputError("restore: this is not a model that ffncc.accelerate returned")
    undo, runners = vars(model)[_INSTALLED]
    weights = [weight for runner in runners for weight in runner.weights if isinstance(weight, PackedWeight)]
    with torch.inference_mode(False):
        for weight, values in [(weight, weight.alias()) for weight in weights]:
            unpack(weight, values)
    for runner in runners:
        runner.disable()
    revert_patches(undo)
    del vars(model)[_INSTALLED]
    return model
