"""Inspects and copies `nn.Module`s."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # the dtypes that kernels take
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
Dtypes = tuple[torch.dtype, ...]
Autocast = torch.dtype | None  # the dtype that autocast is on for


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(module, "base_model_prefix")


def is_conv1d(module: nn.Module) -> bool:
    """Says whether a module is GPT-2's dense layer, whose matrix is (in, out)."""
    forward = type(module).forward
    return (forward.__module__, forward.__qualname__) == ("transformers.pytorch_utils", "Conv1D.forward")


def is_dense(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def is_overridden(owner: object, name: str) -> bool:
    """Says whether the instance hides an attribute of its class. An unwrapped method left on it does not."""
    if name not in vars(owner):
        return False
    value = vars(owner)[name]
    inherited = getattr(type(owner), name, None)
    return not (isinstance(value, MethodType) and value.__self__ is owner and value.__func__ is inherited)


def is_intercepted(module: nn.Module) -> bool:
    return is_overridden(module, "forward") or any(vars(module)[hooks] for hooks in HOOKS)


def count_matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def converted_copy(
    module: nn.Module,
    convert: Callable[[torch.Tensor], Any],
    adapt: Callable[[nn.Module, nn.Module], None] = lambda original, copy: None,
) -> nn.Module:
    """Copies a module with converted tensors, and no hooks or patched `forward`. `adapt` edits each copy."""
    copy = object.__new__(type(module))
    state = vars(copy)
    for key, value in vars(module).items():
        state[key] = value.copy() if type(value) in (list, set, dict, OrderedDict) else value
    state.pop("forward", None)
    # A module calls `_compiled_call_impl` in place of all that runs hooks, even the global ones.
    state.update({hooks: OrderedDict() for hooks in HOOKS}, _compiled_call_impl=partial(_forward, copy))
    for table in ("_parameters", "_buffers"):
        state[table] = {
            key: tensor if tensor is None else convert(tensor) for key, tensor in state[table].items()
        }
    state["_modules"] = {
        key: m if m is None else converted_copy(m, convert, adapt) for key, m in module._modules.items()
    }
    adapt(module, copy)
    return copy


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)
