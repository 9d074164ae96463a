"""Translates one PyTorch operation into terms, by finding its handler in `operators`.

An operation is a function of `torch` or `operator`, a method of `torch.Tensor`, or `getattr`: what
`__torch_function__` and an FX graph give.
"""

import functools
import inspect
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ffncc.frontends.tensors import LazyTensor
from ffncc.frontends.terms import Constant, NotRowwise
from ffncc.frontends.terms.arguments import UNKNOWN, Handler, declining
from ffncc.frontends.terms.functions import cast
from ffncc.frontends.tracing.torch.operators import BY_FUNCTION, BY_NAME, PendingCast

_NAMESPACES = (torch, torch.Tensor, functional, torch.special, torch.linalg, torch._C._nn, operator)
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def constant(name: str, tensor: torch.Tensor) -> Constant:
    """A constant that shares the tensor's memory, if that is on the CPU."""
    return Constant.of(name, LazyTensor.of(name, tensor).read())


def _reflected(handler: Handler) -> Handler:
    return lambda a, b: handler(b, a)


def _tables() -> tuple[dict[object, Handler], set[object]]:
    """The handler of each operation, and those operations that write to their first argument."""
    handlers: dict[object, Handler] = {}
    writers: set[object] = set()
    for name, handler in BY_NAME.items():
        for namespace in _NAMESPACES:
            for spelling in (name, f"__{name}__", f"{name}_", f"__i{name}__", f"__r{name}__"):
                if callable(op := getattr(namespace, spelling, None)):
                    handlers.setdefault(op, _reflected(handler) if spelling == f"__r{name}__" else handler)
                    is_writer = spelling == f"__i{name}__" or (
                        spelling == f"{name}_" and namespace is not operator
                    )
                    writers |= {op} if is_writer else set()
    del handlers[operator.concat], handlers[operator.iconcat]
    return handlers | BY_FUNCTION, writers


_HANDLERS, _WRITERS = _tables()


@functools.cache
def _signature_with_inplace(op: Handler) -> inspect.Signature | None:
    signature = inspect.signature(op, follow_wrapped=False) if inspect.isfunction(op) else None
    return signature if signature and "inplace" in signature.parameters else None


def separate_target(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The argument that an operation writes to, or None, and the arguments without those that say so."""
    named = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    args = list(args) or ([named.pop("input")] if "input" in named and op is not torch.where else [])
    in_place = op in _WRITERS
    if signature := _signature_with_inplace(op):
        place = list(signature.parameters).index("inplace")
        in_place = bool(args.pop(place) if place < len(args) else named.pop("inplace", False))
    target = named.pop("out", None)
    return args[0] if in_place else target, args, named


def translate(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], own: Collection[torch.dtype]) -> Any:
    """Translates one operation, with a `Tensor` for each tensor. Raises NotRowwise.

    Of one that works in place, this is the new value; `separate_target` says where it goes. The model's
    `own` float types stand for the real numbers, so a cast to one of them rounds nothing.
    """
    if op not in _HANDLERS:
        raise NotRowwise(UNKNOWN)
    _, args, kwargs = separate_target(op, args, kwargs)
    with declining():
        result = _HANDLERS[op](*args, **kwargs)
        if not isinstance(result, PendingCast):
            return result
        x, dtype = result
        if dtype is None or dtype in own:
            return replace(x, dtype=None, memory=None) if x.is_bool else x
        return cast(x, np.dtype(str(dtype).removeprefix("torch.")))
