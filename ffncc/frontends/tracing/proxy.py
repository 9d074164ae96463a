"""Proxies, which traced code takes for arrays, and the protocol of the tracers that give them meaning."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ffncc.frontends.terms.arguments import leaves, mapped


class Tracer(Protocol):
    """Decides what an operation on proxies does: it is translated to terms, or recorded for later."""

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of `op(*args, **kwargs)`, where some arguments are proxies."""

    def update(self, op: Any, target: "Proxy", other: Any) -> Any:
        """The result of an augmented assignment, such as `target += other` where `op` adds."""

    def convert(self, proxy: "Proxy", to: Callable[..., Any]) -> Any:
        """What code gets that asks for a plain value: `to` is bool, int, float, len, iter or list."""


class Proxy:
    """Stands in for an array, and hands every operation to `tracer`. `value` is the tracer's record of it."""

    def __init__(self, tracer: Tracer, value: Any) -> None:
        self.tracer, self.value = tracer, value

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.call(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.call(operator.setitem, (self, key, value), {})

    def __bool__(self) -> bool:
        return bool(self.tracer.convert(self, bool))

    def __index__(self) -> int:
        return int(self.tracer.convert(self, int))

    def __float__(self) -> float:
        return float(self.tracer.convert(self, float))

    def __len__(self) -> int:
        return int(self.tracer.convert(self, len))

    def __iter__(self) -> Iterator[Any]:
        items: Iterable[Any] = self.tracer.convert(self, iter)
        return iter(items)

    def __array__(self, *_: object, **__: object) -> Any:
        return self.tracer.convert(self, list)


def proxies_in(nested: object) -> list[Proxy]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Proxy)]


def unwrapped(nested: object) -> Any:
    """`nested` with each proxy replaced by its value."""
    return mapped(lambda leaf: leaf.value if isinstance(leaf, Proxy) else leaf, nested)
