"""Traces PyTorch code. The module is never changed or copied: a mode widens each operation's operands."""

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ffncc.frontends.terms import NotRowwise, Tensor
from ffncc.frontends.terms.arguments import mapped
from ffncc.frontends.tracing.proxy import proxies_in
from ffncc.frontends.tracing.term_tracer import Code, TermTracer
from ffncc.frontends.tracing.torch.operators import CASTS, RMS_NORM_EPS
from ffncc.frontends.tracing.torch.proxy import TensorProxy
from ffncc.frontends.tracing.torch.translate import constant, separate_target, translate
from ffncc.ir import Array
from ffncc.support.errors import InputError

# These compute nothing, so a weight keeps its type and its memory through them.
_VIEWS = {"__get__", "__getitem__", "__len__", "contiguous", "detach", "dim", "numel", "size", "t", "view"}
_VIEWS |= {"chunk", "narrow", "permute", "reshape", "split", "squeeze", "transpose", "unbind", "unsqueeze"}
_ATTRIBUTES = {"device": torch.device("cpu"), "is_cuda": False, "is_nested": False, "requires_grad": False}


class _Float64(TorchFunctionMode):
    """A mode that computes in float64 on the CPU. Only weights, and views of them, stay narrower."""

    def __init__(self, own: Sequence[torch.dtype], weights: Container[int]) -> None:
        super().__init__()
        self.own, self.exact = own, (*own, torch.float32, torch.float64)
        self.weights = weights  # by the address of their storage

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__
        if proxies := proxies_in((args, kwargs)):
            return proxies[0].tracer.call(op, args, kwargs)
        if name in _VIEWS:
            result = op(*args, **kwargs)
            return self.own[0] if result is torch.float64 else result
        if name in (*CASTS, "to", "type", "type_as") and _is_float(args[0]):
            dtypes = (
                arg for arg in (*args, *kwargs.values(), CASTS.get(name)) if isinstance(arg, torch.dtype)
            )
            if (dtype := next(dtypes, self.own[0])) in self.exact:
                copies = kwargs.get("copy") or (dtype not in self.own and args[0].dtype == torch.float64)
                return args[0].clone() if copies else args[0]
        target = args[0] if name == "__setitem__" else separate_target(op, args, kwargs)[0]
        is_weight = isinstance(target, torch.Tensor) and target.untyped_storage().data_ptr() in self.weights
        if is_weight or (_is_float(target) and target.dtype != torch.float64):
            raise NotRowwise("writes to a weight or a buffer; if a module is in training mode, call eval()")
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
            kwargs = kwargs | {"eps": RMS_NORM_EPS}
        args, kwargs = mapped(self._widened, (args, kwargs))
        return mapped(self._widened, op(*args, **kwargs))

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in self.exact:
            return torch.float64
        if isinstance(value, torch.Tensor):
            return value.to("cpu", torch.float64 if _is_float(value) else value.dtype)
        return value


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class TorchTracer(TermTracer):
    """Translates PyTorch code."""

    proxy = TensorProxy
    ranks = (3, 2)  # On (batch, sequence, width), `dim=1` mixes tokens, and must not pass for the last axis.

    @cached_property
    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [pair for pair in self.reachable.arrays if isinstance(pair[1], torch.Tensor)]

    @cached_property
    def own(self) -> list[torch.dtype]:
        """The float types of the weights, that of the largest weight first."""
        floats = sorted((t for _, t in self._tensors if _is_float(t)), key=torch.numel, reverse=True)
        return list(dict.fromkeys(tensor.dtype for tensor in floats)) or [torch.float32]

    @cached_property
    def _names(self) -> dict[int, str]:
        tensors = [pair for pair in self._tensors[::-1] if pair[1].layout == torch.strided]
        storages = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors}
        return storages | {tensor.data_ptr(): name for name, tensor in tensors}

    def translate(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            values = self.unwrap(args)
            if op is torch.Tensor.is_floating_point:
                return not values[0].is_bool
            if op is getattr and args[1] == "dtype":
                return torch.bool if values[0].is_bool else self.own[0]
            if op is getattr and args[1] in _ATTRIBUTES:
                return _ATTRIBUTES[args[1]]
            result = translate(op, values, self.unwrap(kwargs), self.own)
            return self.store(result, separate_target(op, args, kwargs)[0])

    def run(self, code: Code, inputs: list[Array]) -> list[Array]:
        with torch.no_grad(), _Float64(self.own, self._names):
            outputs = code(*map(torch.from_numpy, inputs))
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            raise InputError("the function returns something other than PyTorch tensors")
        return [output.detach().double().numpy() for output in outputs]

    def trace(self, code: Code, inputs: Sequence[Tensor]) -> list[Any]:
        with torch.no_grad(), _Float64(self.own, self._names):
            return super().trace(code, inputs)

    def lifted(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        with torch._C.DisableTorchFunction():
            name = self._names.get(value.data_ptr()) or self._names.get(value.untyped_storage().data_ptr())
            name = name or ("matrix" if value.ndim == 2 else "vector")
            return self.constant(name, constant(name, value).load(), value)
