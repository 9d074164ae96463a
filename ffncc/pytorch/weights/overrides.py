"""Versions of `nn.Module`'s methods that save packed weights, and refuse to change them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ffncc.pytorch.weights.packed import PackedWeight, refuse_change


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    if mode:
        refuse_change("cannot train")
    return type(model).train(model, mode)


def _convert(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """Refuses `.to()`, `.half()` and their kin before any parameter changes, unless they do nothing."""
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
        state[name] = value.alias() if isinstance(value, PackedWeight) and not keep_vars else value


def _script(module: nn.Module) -> None:
    refuse_change("TorchScript cannot hold a packed weight")


# PyTorch calls each on a module before it goes on to the module's children.
OVERRIDES: dict[str, Callable[..., Any]] = {
    "train": _train,
    "_apply": _convert,
    "__prepare_scriptable__": _script,
    "_load_from_state_dict": _load,
    "_save_to_state_dict": _save,
}
