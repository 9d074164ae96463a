"""Finds the file and line of the user's own code that an operation or an error comes from."""

import inspect
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_LIBRARIES = frozenset({"contextlib", "ffncc", "functools", "numpy", "scipy", "torch"})


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _first_own(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    own = ((frame, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__")))
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in own), None)


def current_place() -> str:
    return _first_own(traceback.walk_stack(sys._getframe())) or "the function"


def place_of(error: BaseException) -> str:
    return _first_own(reversed(list(traceback.walk_tb(error.__traceback__)))) or current_place()


def definition_of(code: Any) -> str:
    function = inspect.unwrap(getattr(code, "forward", getattr(code, "func", code)))
    if not hasattr(function, "__code__") or is_library(function.__module__):
        return current_place()
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
