"""Records what PyTorch code does to proxies, as a graph of symbols. Nothing is computed or translated."""

import dis
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ffncc.frontends.terms.arguments import leaves
from ffncc.frontends.tracing.proxy import Proxy, proxies_in, unwrapped
from ffncc.frontends.tracing.torch.proxy import TensorProxy
from ffncc.support.errors import UnsupportedError

ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rdiv", "pow", "neg")
# Of one tensor and plain numbers, each of these gives a function of one number.
POINTWISE = frozenset(
    {*ARITHMETIC, "div", "square", "sqrt", "abs", "exp", "erf", "tanh", "sigmoid", "relu", "gelu", "silu"}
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
    def operands(self) -> list["Symbol"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Symbol)]

    def note_write(self, place: int) -> None:
        self.writes, self.written_at = self.writes + 1, min(self.written_at, place)
        if self.name in VIEWS and isinstance(self.args[0], Symbol):
            self.args[0].note_write(place)


class Recorder:
    """The tracer of a fused block's hidden value in a running model, which only the activation may touch."""

    @property
    def place(self) -> int:
        """The number of the latest operation, where they are counted."""
        return 0

    def proxy(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor) -> Proxy:
        """A proxy for the result of any operation."""
        return TensorProxy(self, Symbol(op, unwrapped(tuple(args)), unwrapped(kwargs), like))

    def check(self, symbol: Symbol) -> None:
        if symbol.name not in POINTWISE and symbol.name not in VIEWS:
            raise misuse()

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        first, name = proxies_in((args, kwargs))[0], getattr(op, "__name__", "")
        like = first.value.like
        known = ("dtype", "device", "shape") if first.value.op is nn.Parameter else ("dtype", "device")
        if op is getattr and args[1] in known:
            return getattr(like, args[1])
        if name == "dropout" and is_inactive(*args, **kwargs):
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
            raise misuse()
        return [proxy[0], proxy[1]]  # the halves of a joint gate and up projection


@dataclass(eq=False)
class Tape(Recorder):
    """The tracer that finds blocks. It lists every symbol, and is `faithful` while they tell all that ran."""

    symbols: list[Symbol] = field(default_factory=list)
    faithful: bool = True
    proxies: list[weakref.ref[Proxy]] = field(default_factory=list)

    @property
    def place(self) -> int:
        return len(self.symbols) - 1

    def proxy(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], like: torch.Tensor) -> Proxy:
        if len(self.symbols) >= _MOST_OPERATIONS:
            raise UnsupportedError("the trace does not end")
        proxy = super().proxy(op, args, kwargs, like)
        self.symbols.append(proxy.value)
        self.proxies.append(weakref.ref(proxy))
        return proxy

    def check(self, symbol: Symbol) -> None:
        """Accepts every operation."""

    def update(self, op: Any, target: Proxy, other: Any) -> Any:
        if not target.value.operands:
            self.faithful = False  # The caller's own tensor changes.
        return super().update(op, target, other)

    def convert(self, proxy: Proxy, to: Callable[..., Any]) -> Any:
        if to is iter:
            return [proxy[place] for place in range(_unpacked_count())]
        if to in (len, list):
            return super().convert(proxy, to)
        self.faithful = False
        return 1  # A guess, so that the trace goes on past an assertion or a sum of sizes.


def _unpacked_count() -> int:
    """How many items the traced code unpacks from a proxy, as in `b, t, c = x.shape`; otherwise two.

    A symbol has no rank or length, and Python does not tell `__iter__` how many items it wants. Only the
    caller's instruction does, which is where torch.fx looks too. A wrong count only ends the trace early.
    """
    caller = sys._getframe(3)  # past this function, `convert` and `__iter__`
    opcode, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    return argument if dis.opname[opcode] == "UNPACK_SEQUENCE" else 2


def _keeps_values(like: torch.Tensor, target: object) -> bool:
    """Whether a cast to `target`, an argument of `to`, rounds nothing."""
    wide = (torch.float32, torch.float64, like.dtype)
    return isinstance(target, Proxy | torch.device) or (isinstance(target, torch.dtype) and target in wide)


def is_inactive(input: object, p: object = 0.5, training: object = True, *_: object, **__: object) -> bool:
    """Whether a dropout with these arguments does nothing."""
    return training is False or (isinstance(p, int | float) and p == 0)


def misuse() -> UnsupportedError:
    return UnsupportedError(
        "something other than its activation read or changed the hidden values of a block that "
        "ffncc.accelerate fused inside a longer function, such as a dropout or an adapter that was off. "
        "Call ffncc.pytorch.restore(model), make the change, and accelerate it again"
    )


def symbols_in(value: object) -> list[Symbol]:
    """The symbols of the proxies in nested lists, tuples and dicts."""
    return [proxy.value for proxy in proxies_in(value)]


def ancestry(symbol: Symbol, stop: Callable[[Symbol], bool] = lambda _: False) -> dict[int, Symbol]:
    """`symbol` and all that it is made from, by `id`, as far back as the symbols that `stop` accepts."""
    found: dict[int, Symbol] = {}
    pending = [symbol]
    while pending:
        current = pending.pop()
        if id(current) not in found:
            found[id(current)] = current
            pending += [] if stop(current) else current.operands
    return found


def replay(output: Symbol, sources: list[Symbol], tensors: list[torch.Tensor]) -> torch.Tensor:
    """Computes `output` from the values of `sources`."""
    values = {id(source): tensor for source, tensor in zip(sources, tensors, strict=True)}

    def value(item: Any) -> Any:
        if isinstance(item, Symbol) and id(item) not in values:
            values[id(item)] = item.op(
                *map(value, item.args), **{k: value(v) for k, v in item.kwargs.items()}
            )
        return values[id(item)] if isinstance(item, Symbol) else item

    value(output)
    return values[id(output)]
