"""Records what PyTorch code does to proxies, as a graph of symbols. Nothing is computed or translated."""

import dis
import sys
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ffncc.frontends.terms.arguments import leaves, mapped
from ffncc.frontends.tracing.proxy import Proxy, proxies_in, unwrapped
from ffncc.frontends.tracing.torch.proxy import TensorProxy
from ffncc.ir.walk import postorder
from ffncc.support.errors import UnsupportedError

_ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rdiv", "pow", "neg")
# Of one tensor and plain numbers, each of these gives a function of one number.
POINTWISE = frozenset(
    {*_ARITHMETIC, "div", "square", "sqrt", "abs", "exp", "erf", "tanh", "sigmoid", "relu", "gelu", "silu"}
    | {"celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "selu"}
    | {"cos", "expm1", "log", "log1p", "log_sigmoid", "rsqrt", "sin", "softplus", "softsign"}
)
VIEWS = ("chunk", "getitem")
_CASTS = frozenset({"to", "type", "type_as", "float", "contiguous", "clone"})
# No layer does this much, but a loop that waits for a symbol to turn false would.
_MOST_OPERATIONS = 10_000


class Symbol:
    """One recorded operation, `op(*args, **kwargs)`. Its result has the dtype and device of `like`."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: torch.Tensor) -> None:
        self.op, self.args, self.kwargs, self.like = op, args, kwargs, like
        self.writes = 0  # by operations in place, whose results the code need not use
        self.written_at = _MOST_OPERATIONS  # the first one's place on the tape

    @property
    def name(self) -> str:
        name = str(getattr(self.op, "__name__", ""))
        return name[2:-2] if name.startswith("__") else name

    @property
    def inputs(self) -> list["Symbol"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Symbol)]

    def arguments(self, values: Mapping["Symbol", Any]) -> Any:
        """Gives `args` and `kwargs`, with each symbol's value in its place."""
        return mapped(lambda a: values[a] if isinstance(a, Symbol) else a, (self.args, self.kwargs))

    def ancestry(self, stop: Container["Symbol"] = ()) -> tuple["Symbol", ...]:
        """Lists the symbols that this one is made from and then itself, up to but without `stop`."""
        return postorder([self], lambda symbol: symbol.inputs, stop)

    def note_write(self, place: int) -> None:
        self.writes, self.written_at = self.writes + 1, min(self.written_at, place)
        if self.name in VIEWS and isinstance(self.args[0], Symbol):
            self.args[0].note_write(place)


class Recorder:
    """The tracer of a fused block's hidden value in a running model, which only the activation may touch."""

    place = 0  # of the latest operation, where they are counted

    def proxy(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor) -> Proxy:
        return TensorProxy(self, Symbol(op, unwrapped(tuple(args)), unwrapped(kwargs), like))

    def check(self, symbol: Symbol) -> None:
        if symbol.name not in POINTWISE and symbol.name not in VIEWS:
            raise hidden_value_error()

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        first, name = proxies_in((args, kwargs))[0], getattr(op, "__name__", "")
        like = first.value.like
        known = ("dtype", "device", "shape") if first.value.op is nn.Parameter else ("dtype", "device")
        if op is getattr and args[1] in known:
            return getattr(like, args[1])
        if name == "dropout" and _is_inactive(*args, **kwargs):
            return first
        is_cast = name in _CASTS and bool(args) and args[0] is first
        if is_cast and all(_keeps_values(like, target) for target in (*args[1:], *kwargs.values())):
            return first
        result = self.proxy(op, args, kwargs, like)
        if result.value.name in POINTWISE and any(flag is True for flag in (*args, *kwargs.values())):
            first.value.note_write(self.place)
        self.check(result.value)
        return result

    def update(self, op: Any, target: Proxy, other: Any) -> Any:
        result = self.call(op, (target, other), {})
        target.value.note_write(self.place)
        return result

    def convert(self, proxy: Proxy, to: Callable[..., Any]) -> Any:
        if to is len:
            raise TypeError("a proxy has no length")  # `list` and `zip` then go on without one.
        if to is not iter:
            raise hidden_value_error()
        return [proxy[0], proxy[1]]  # the halves of a joint gate and up projection


@dataclass(eq=False)
class Tape(Recorder):
    """The tracer that finds blocks. It lists every symbol; `is_complete` says that nothing else ran."""

    symbols: list[Symbol] = field(default_factory=list)
    is_complete: bool = True
    proxies: list[weakref.ref[Proxy]] = field(default_factory=list)

    def proxy(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor) -> Proxy:
        if len(self.symbols) >= _MOST_OPERATIONS:
            raise UnsupportedError("the trace does not end")
        proxy = super().proxy(op, args, kwargs, like)
        self.place = len(self.symbols)
        self.symbols.append(proxy.value)
        self.proxies.append(weakref.ref(proxy))
        return proxy

    def check(self, symbol: Symbol) -> None:
        """Accepts every operation."""

    def update(self, op: Any, target: Proxy, other: Any) -> Any:
        if not target.value.inputs:
            self.is_complete = False  # The caller's own tensor changes.
        return super().update(op, target, other)

    def convert(self, proxy: Proxy, to: Callable[..., Any]) -> Any:
        if to is iter:
            return [proxy[place] for place in range(_unpacked_count())]
        if to in (len, list):
            return super().convert(proxy, to)
        self.is_complete = False
        return 1  # A guess, so that the trace goes on past an assertion or a sum of sizes.


def _unpacked_count() -> int:
    """Finds how many items the code unpacks from a proxy, as in `b, t, c = x.shape`; otherwise two.

    A symbol has no rank or length, and Python does not tell `__iter__` how many items it wants. Only the
    caller's instruction does, which is where torch.fx looks too. A wrong count only ends the trace early.
    """
    caller = sys._getframe(3)  # past this function, `convert` and `__iter__`
    opcode, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    return argument if dis.opname[opcode] == "UNPACK_SEQUENCE" else 2


def _keeps_values(like: torch.Tensor, target: object) -> bool:
    """Says whether a cast to `target`, an argument of `to`, rounds nothing."""
    wide = (torch.float32, torch.float64, like.dtype)
    return isinstance(target, Proxy | torch.device) or (isinstance(target, torch.dtype) and target in wide)


def _is_inactive(input: object, p: object = 0.5, training: object = True, *_: object, **__: object) -> bool:
    """Says whether a dropout with these arguments does nothing."""
    return training is False or (isinstance(p, int | float) and p == 0)


def hidden_value_error() -> UnsupportedError:
    return UnsupportedError(
        "something other than its activation read or changed the hidden values of a block that "
        "ffncc.accelerate fused inside a longer function, such as a dropout or an adapter that was off. "
        "Call ffncc.pytorch.restore(model), make the change, and accelerate it again"
    )


def symbols_in(value: object) -> list[Symbol]:
    """Lists the symbols of the proxies in nested lists, tuples and dicts."""
    return [proxy.value for proxy in proxies_in(value)]


def replay(output: Symbol, given: Mapping[Symbol, torch.Tensor]) -> torch.Tensor:
    """Computes `output` from the values of the symbols that it is made from."""
    values = dict(given)
    for symbol in output.ancestry(given):
        args, kwargs = symbol.arguments(values)
        values[symbol] = symbol.op(*args, **kwargs)
    return values[output]
