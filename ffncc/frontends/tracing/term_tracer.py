"""The tracer behind `ffncc.trace`, which translates each operation to terms as it happens."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import numpy as np

from ffncc.frontends.terms import Constant, NotRowwise, Tensor, Term, Terms, shapes
from ffncc.frontends.terms.arguments import declining, mapped
from ffncc.frontends.terms.constants import memory_of
from ffncc.frontends.terms.functions import where
from ffncc.frontends.terms.tensors import MIXES_TOKENS, broadcast
from ffncc.frontends.tracing.locations import current_place
from ffncc.frontends.tracing.proxy import Proxy
from ffncc.frontends.tracing.reachable import Reachable
from ffncc.ir import Array

# The traced function, which takes all its inputs by position and returns a list.
Code = Callable[..., list[Any]]

_TO_NUMBER = "turns tokens into a Python number, to branch on or to mix"
_CONVERSIONS: dict[object, str] = {
    bool: "branches on a token's values; use `where`",
    int: _TO_NUMBER,
    float: _TO_NUMBER,
    len: "depends on the number of tokens",
    iter: f"loops over tokens, or {MIXES_TOKENS}",
    list: "turns tokens into a plain array, which cannot be followed; leave out np.asarray and "
    "np.vectorize, and of scipy.special use only the elementwise functions",
}


class _Storage:
    """The memory of a row. It holds `base`, except in the `patches` that were written since."""

    def __init__(self, tensor: Tensor) -> None:
        self.terms, self.base, self.width = tensor.terms, tensor.term, tensor.width
        self.patches: dict[range, Term] = {}

    def read(self, channels: range) -> Term:
        if not self.patches:
            return self.terms.slice(self.base, channels)
        picks = [(self.base, channel) for channel in range(self.width)]
        for written, term in self.patches.items():
            for place, channel in enumerate(written):
                picks[channel] = term, place
        return self.terms.gather([picks[channel] for channel in channels])

    def write(self, channels: range, term: Term) -> None:
        if channels == range(self.width):
            self.base, self.patches = term, {}
        else:
            self.patches.pop(channels, None)
            self.patches[channels] = term


class _View:
    """A proxy's value: some channels of a storage. As in a real array, a write shows in every other view."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage: _Storage
        self._storage, self._channels = tensor.memory or (_Storage(tensor), range(tensor.width))
        self._tensor = replace(tensor, memory=(self._storage, self._channels))

    def read(self) -> Tensor:
        return replace(self._tensor, term=self._storage.read(self._channels))

    def write(self, value: Any) -> None:
        self._storage.write(self._channels, broadcast(value, self._tensor).term)


class TermTracer:
    """Runs one library's code, on real numbers or on proxies whose operations become terms."""

    proxy: ClassVar[type[Proxy]]
    ranks: ClassVar[tuple[int, ...]]  # of the inputs to try, in order

    def __init__(self, reachable: Reachable) -> None:
        self.terms = Terms()
        self.reachable = reachable
        self._constants: dict[object, tuple[object, Array, Tensor]] = {}
        self._culprit: tuple[BaseException | None, str] = None, ""

    def run(self, code: Code, inputs: list[Array]) -> list[Array]:
        """The outputs for real inputs, in float64."""
        raise NotImplementedError

    def trace(self, code: Code, inputs: Sequence[Tensor]) -> list[Any]:
        """The outputs for proxies of `inputs`."""
        return code(*self.wrap(list(inputs)))

    def translate(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of one of the library's operations, with a proxy for each array."""
        raise NotImplementedError

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = args[1] if op is getattr else getattr(op, "__name__", op).strip("_")
        if name in ("item", "tolist"):
            raise NotRowwise(_TO_NUMBER)
        if op is operator.getitem:
            with self.operation("indexing"):
                return self.wrap(shapes.index(*self.unwrap(args)))
        if op is operator.setitem:
            with self.operation("the assignment"):
                return _assign(*self.unwrap(args))
        with self.operation(f"`{name}`"):
            return self.translate(op, args, kwargs)

    def update(self, op: Any, target: Proxy, other: Any) -> Any:
        return self.call(op, (target, other), {"out": target})

    def convert(self, proxy: Proxy, to: Callable[..., Any]) -> NoReturn:
        raise NotRowwise(_CONVERSIONS[to])

    def lifted(self, value: object) -> object:
        """A constant for one of the library's arrays. Anything else stays as it is."""
        raise NotImplementedError

    def constant(self, name: str, values: Array, owner: object) -> Tensor:
        """A copy of `values` as they are now. `owner` is kept, so that no other array gets its memory."""
        if values.dtype.kind in "cOSU":
            raise NotRowwise(f"takes an array of {values.dtype}")
        if values.size == 1 and values.dtype.kind not in "biu":
            values = values.astype(np.float64)  # It is exactly this number, and no rounding of another.
        if values.ndim == 2 and values.strides[0] < values.strides[1]:
            return shapes.permute(self.constant(name, values.T, owner))
        known = self._constants.get(memory_of(values))
        if not known or not np.array_equal(known[1], values):
            copy = values.copy()
            known = (owner, values), copy, Tensor.stored(self.terms, Constant.of(name, copy))
            self._constants[memory_of(values)] = known
        return known[2]

    def unwrap(self, value: Any) -> Any:
        return mapped(lambda leaf: leaf.value.read() if isinstance(leaf, Proxy) else self.lifted(leaf), value)

    def wrap(self, value: Any) -> Any:
        return mapped(lambda leaf: self.proxy(self, _View(leaf)) if isinstance(leaf, Tensor) else leaf, value)

    def store(self, result: Any, target: object) -> Any:
        """An operation's result: new, or written to `target` if there is one."""
        if target is None:
            return self.wrap(result)
        if not isinstance(target, Proxy):
            raise NotRowwise("writes tokens into an array of fixed size; start from zeros_like of an input")
        target.value.write(result)
        return target

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Notes where an operation was written, and its name in case it is declined."""
        self.terms.origin = current_place()
        try:
            with declining():
                yield
        except NotRowwise as error:
            self._culprit = error, name
            raise

    def blamed(self, error: NotRowwise) -> str:
        """The message of `error` as a sentence about the operation that raised it."""
        return f"{self._culprit[1] if self._culprit[0] is error else 'this line'} {error}"


def _assign(x: Tensor, key: Any, value: Any) -> None:
    """Does x[key] = value."""
    if isinstance(key, Tensor) and not key.is_constant:
        is_number = not isinstance(value, Tensor) or (value.is_constant and value.constant.size == 1)
        if not (is_number and key.is_bool and key.axes == x.axes):
            raise NotRowwise("picks numbers by their values; use `where`")
        _View(x).write(where(key, value, x))
    elif (part := shapes.index(x, key)).memory:
        _View(part).write(value)
    else:
        raise NotRowwise("has a list of channels; use a slice, or `where`")
