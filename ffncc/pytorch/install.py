"""Putting compiled blocks into a model, all or none, and taking them out again."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ffncc.hosts.plan import ModelPlan
from ffncc.hosts.report import ModelReport
from ffncc.pytorch.code import Patch
from ffncc.pytorch.memory import have_aliases, is_foreign, unmap_file_pages
from ffncc.pytorch.packed import PackedWeight, pack, refuse_change, unpack
from ffncc.pytorch.runner import Runner
from ffncc.pytorch.seals import digest_of, sealed, unchanged
from ffncc.pytorch.sites import Site
from ffncc.pytorch.vault import Spill
from ffncc.support.errors import InputError

_INSTALLED = "_ffncc_installed"
# Each patch, with the attributes that it hid: one or none.
_Undo = list[tuple[Patch, dict[str, object]]]


def _apply(patches: list[Patch]) -> _Undo:
    undo: _Undo = []
    for module, key, value in patches:
        state = vars(module)
        undo.append(((module, key, value), {key: state[key]} if key in state else {}))
        state[key] = value
    return undo


def _revert(undo: _Undo) -> None:
    for (module, key, value), hidden in reversed(undo):
        if vars(module).get(key) is value:  # What the user has put over a patch is theirs.
            del vars(module)[key]
            vars(module).update(hidden)


@contextmanager
def patched(model: nn.Module, patches: list[Patch]) -> Iterator[None]:
    undo = _apply(_without_fast_paths(model, patches))
    try:
        yield
    finally:
        _revert(undo)


def _without_fast_paths(model: nn.Module, patches: list[Patch]) -> list[Patch]:
    """With this flag set, the encoder layer hands its weights to one native operation and calls no child."""
    changed = {module for module, _, _ in patches}
    layers = (
        m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer) and changed & set(m.modules())
    )
    return [*patches, *((layer, "activation_relu_or_gelu", 0) for layer in layers)]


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
        patches += (own := site.code.patches(runner))
        runner.guard.facts.extend(site.code.patched_facts(own))
        runner.guard.facts.extend(unchanged(slot.tensor, slot.name) for slot in site.slots if slot.is_tied)
        runner.forget()
    patches = _without_fast_paths(model, patches)
    owners = {slot.module for site in runners for slot in site.packed_slots}
    for module in model.modules():
        if not owners.isdisjoint(module.modules()):
            patches += [(module, name, partial(method, module)) for name, method in _METHODS.items()]
    patches += [(model, "ffncc_report", report), (model, "ffncc_plan", plan)]
    for site, runner in runners.items():
        for slot in site.packed_slots:
            pack(slot.tensor, runner.vault, slot.name)
    vars(model)[_INSTALLED] = _apply(patches), list(runners.values())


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
    _revert(undo)
    del vars(model)[_INSTALLED]
    return model


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    if mode:
        refuse_change("cannot train")
    return type(model).train(model, mode)


def _convert(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """`.to()`, `.half()` and their kin: refused before any parameter has changed, unless they do nothing."""
    packed = (weight for weight in module.parameters() if isinstance(weight, PackedWeight))
    for dtype, device in {(weight.dtype, weight.device) for weight in packed}:
        result = convert(torch.zeros(1, dtype=dtype, device=device))
        if (result.dtype, result.device) != (dtype, device):
            refuse_change(f"cannot convert to {result.dtype} on {result.device}")
    apply: Callable[..., nn.Module] = type(module)._apply
    return apply(module, lambda t: t if isinstance(t, PackedWeight) else convert(t), recurse)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
        if isinstance(tensor, PackedWeight) and prefix + name in state:
            refuse_change(f"cannot load {prefix}{name}")
    type(module)._load_from_state_dict(module, state, prefix, *rest)


def _save(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    own: dict[str, Any] = {}
    type(module)._save_to_state_dict(module, own, prefix, keep_vars)
    for name, value in own.items():
        state[name] = value.lend() if isinstance(value, PackedWeight) and not keep_vars else value


def _script(module: nn.Module) -> None:
    refuse_change("TorchScript cannot hold a packed weight")


# PyTorch calls each on a module before it goes on to the module's children.
_METHODS: dict[str, Callable[..., Any]] = {
    "train": _train,
    "_apply": _convert,
    "__prepare_scriptable__": _script,
    "_load_from_state_dict": _load,
    "_save_to_state_dict": _save,
}
