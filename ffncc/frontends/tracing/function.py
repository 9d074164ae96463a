"""Finds out how to call a user's function, and makes its graph."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.frontends.terms import ROW, NotRowwise, Tensor, lift
from ffncc.frontends.terms.tensors import Axes
from ffncc.frontends.tracing.locations import definition_of, place_of
from ffncc.frontends.tracing.numpy.tracer import NumpyTracer
from ffncc.frontends.tracing.proxy import Proxy
from ffncc.frontends.tracing.reachable import Reachable
from ffncc.frontends.tracing.term_tracer import TermTracer
from ffncc.ir import Array, Graph, Input
from ffncc.support.errors import Error, InputError, UnsupportedError

_TOKEN_AXES = {2: ("tokens",), 3: ("batch", "sequence")}
_TRIAL_TOKENS = 6


@dataclass(frozen=True)
class TracedFunction:
    """The user's function, with one way to call it: a tracer, and inputs of `rank` axes.

    It takes the first `positional` of `widths` by position, and the rest by name.
    """

    code: Callable[..., Any]
    widths: dict[str, int]
    positional: int
    tracer: TermTracer
    rank: int

    @property
    def place(self) -> str:
        return definition_of(self.code)

    def _call(self, *inputs: Any) -> list[Any]:
        named = dict(list(zip(self.widths, inputs, strict=True))[self.positional :])
        try:
            result = self.code(*inputs[: self.positional], **named)
        except NotRowwise as error:
            raise UnsupportedError(f"{place_of(error)}: {self.tracer.blamed(error)}") from error
        except Error as error:
            error.args = (f"{place_of(error)}: {error}",)
            raise
        except Exception as error:
            raise InputError(
                f"{place_of(error)}: fails while traced ({type(error).__name__}: {error})"
            ) from error
        return list(result) if isinstance(result, tuple | list) else [result]

    def run(self, *rows: Array) -> list[Array]:
        """Calls the function in float64, on an even number of tokens."""
        leading = (len(rows[0]),) if self.rank == 2 else (2, len(rows[0]) // 2)
        inputs = [np.array(each, np.float64).reshape(*leading, -1) for each in rows]
        with np.errstate(all="ignore"):
            outputs = self.tracer.run(self._call, inputs)
        for output in outputs:
            if output.shape[:-1] != leading:
                raise InputError(f"{self.place}: gives shape {output.shape} for tokens of shape {leading}")
        return [output.reshape(len(rows[0]), -1) for output in outputs]

    def graph(self) -> Graph:
        axes: Axes = (*(frozenset([name]) for name in _TOKEN_AXES[self.rank]), ROW)
        sources = {name: Tensor.input(self.tracer.terms, name, w, axes) for name, w in self.widths.items()}
        outputs = self.tracer.trace(self._call, list(sources.values()))
        for output in outputs or [None]:
            if not isinstance(output, Proxy):
                raise InputError(
                    f"{self.place}: returns a {type(output).__name__}; "
                    "return an array that is computed from the inputs, or a tuple of them"
                )
            if (result := output.value.read()).axes != axes:
                raise UnsupportedError(
                    f"{result.term.origin or self.place}: the result is not one row for each token, "
                    "as the inputs are; keep the last axis of a reduction, and undo any transpose or reshape"
                )
        inputs = {source.term: Input(name, source.width) for name, source in sources.items()}
        name = getattr(self.code, "__name__", type(self.code).__name__)
        return lift([output.value.read().term for output in outputs], inputs, name)


def read_function(code: Callable[..., Any], widths: Mapping[str, Any]) -> TracedFunction:
    """Finds out which library's arrays `code` takes, and of which rank: the first on which it runs."""
    if not callable(code) or isinstance(code, type):
        raise InputError(f"trace: expected a function or a torch.nn.Module, not {code!r:.80}")
    if not widths:
        raise InputError("trace: give each input's width by its name, as in trace(function, x=768)")
    for name, width in widths.items():
        if isinstance(width, bool) or not isinstance(width, Integral) or not 1 <= int(width) <= MAX_WIDTH:
            raise InputError(f"trace: {name} is {width!r:.80}; give its width, from 1 to {MAX_WIDTH:,}")
    order, positional = _arguments(code, list(widths))
    ordered = {name: int(widths[name]) for name in order}
    rows = [np.random.default_rng(0).standard_normal((_TRIAL_TOKENS, width)) for width in ordered.values()]
    ways = [
        TracedFunction(code, ordered, positional, tracer, rank)
        for tracer in _tracers(code)
        for rank in tracer.ranks
    ]
    for way in ways:
        try:
            way.run(*rows)
        except InputError:
            continue
        return way
    return ways[0]  # Tracing it says what is wrong.


def _tracers(code: Callable[..., Any]) -> Iterator[TermTracer]:
    reachable = Reachable(code)
    if not reachable.uses_torch:
        yield NumpyTracer(reachable)
    if "torch" in sys.modules:
        from ffncc.frontends.tracing.torch.tracer import TorchTracer

        yield TorchTracer(reachable)
    if reachable.uses_torch:
        yield NumpyTracer(reachable)


def _arguments(code: Callable[..., Any], names: list[str]) -> tuple[list[str], int]:
    """The inputs' names in the function's order, and how many of them go by position.

    A name that is none of its parameters' takes the first free place: nn.Sequential calls its own `input`.
    """
    try:
        signature = inspect.signature(getattr(code, "forward", code))
    except ValueError:  # A built-in.
        return names, len(names)
    strangers = [name for name in names if name not in signature.parameters]
    placed: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            placed += strangers
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            break
        if name not in names and not (strangers and parameter.default is parameter.empty):
            break
        placed.append(name if name in names else strangers.pop(0))
    named = [name for name in names if name not in placed]
    try:
        signature.bind(*placed, **dict.fromkeys(named))
    except TypeError as error:
        raise InputError(
            f"{definition_of(code)}: takes {signature}, and {error}; give each input's width"
        ) from None
    return placed + named, len(placed)
