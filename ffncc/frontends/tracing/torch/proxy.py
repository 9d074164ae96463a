"""The proxy for PyTorch tensors, which `ffncc.trace` and `ffncc.accelerate` share."""

from typing import Any

import torch

from ffncc.frontends.tracing.proxy import Proxy, proxies_in

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("matmul", "rmatmul", "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")


class TensorProxy(Proxy):
    """Stands in for a `torch.Tensor`. Functions, methods, attributes and operators all go to its tracer."""

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return proxies_in((args, kwargs))[0].tracer.call(op, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if not callable(member := getattr(torch.Tensor, name)):
            return self.tracer.call(getattr, (self, name), {})
        return lambda *args, **kwargs: self.tracer.call(member, (self, *args), kwargs)


def _operator(name: str) -> Any:
    op = getattr(torch.Tensor, f"__{name}__")
    return lambda self, *others: self.tracer.call(op, (self, *others), {})


def _augmented(name: str) -> Any:
    op = getattr(torch.Tensor, f"__{name}__")
    return lambda self, other: self.tracer.update(op, self, other)


# Python looks operators up on the class, and never through `__getattr__`.
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(TensorProxy, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(TensorProxy, f"__i{_name}__", _augmented(_name))
