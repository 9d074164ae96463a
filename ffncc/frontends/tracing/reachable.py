"""Finds the arrays that a function can reach, so that weights get the names that its code uses."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ffncc.frontends.tracing.locations import is_library
from ffncc.support.arrays import is_torch

_MOST_OBJECTS = 200_000  # The search only finds names, so it may stop anywhere.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Reachable:
    """The `arrays` that a function can reach, each with its shortest name, and whether it uses PyTorch."""

    def __init__(self, code: object) -> None:
        self.arrays: list[tuple[str, Any]] = []
        self.uses_torch = False
        seen: dict[int, object] = {}
        pending = deque([("", code)])
        while pending:
            name, value = pending.popleft()
            if id(value) in seen or isinstance(value, str | bytes | int | float | None):
                continue
            seen[id(value)] = value
            home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
            self.uses_torch |= str(home).partition(".")[0] == "torch" or _is_module(value)
            if isinstance(value, np.ndarray) or is_torch(value):
                self.arrays.append((name, value))
            elif len(seen) + len(pending) < _MOST_OBJECTS:
                pending += _members(name, value)


def _is_module(value: object) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    def inside(items: Any) -> Iterator[tuple[str, Any]]:
        for key, item in items:
            yield name if key in _MODULE_TABLES else f"{name}.{key}".lstrip("."), item

    if isinstance(value, partial):
        with suppress(ValueError):  # A built-in has no signature.
            yield from zip(inspect.signature(value.func).parameters, value.args, strict=False)
        yield from [*value.keywords.items(), ("", value.func)]
    elif isinstance(value, MethodType):
        yield from [(name, value.__self__), ("", value.__func__)]
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, dict):
        yield from inside((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from inside(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif not isinstance(value, ModuleType | type) and isinstance(getattr(value, "__dict__", None), Mapping):
        yield from inside(vars(value).items())
        yield from (("", getattr(type(value), method, None)) for method in ("__call__", "forward"))


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            yield "" if name == "self" else name, cell.cell_contents
    yield from zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    yield from (function.__kwdefaults__ or {}).items()
    if not is_library(function.__globals__.get("__name__")):
        yield from ((name, function.__globals__.get(name)) for name in _names(code))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
