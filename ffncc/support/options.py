"""The compiler's options, with their defaults and their checks."""

import dataclasses
import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

from ffncc.support.errors import InputError

DEFAULT_TOLERANCE = 1e-5  # float32 rounding over a whole block
MAX_THREADS = 1024  # above any machine's core count


@dataclass(frozen=True, eq=False)
class Options:
    """The compiler's options, checked and normalised."""

    backend: str = "tvm"
    target: str = "native"
    threads: int | None = None  # None is every core that the process may use.
    tune: float = 0  # seconds
    tolerance: float = DEFAULT_TOLERANCE
    sample: Any = None
    gelu: str = "auto"
    tokens: int | None = None  # the batch size to plan for
    arch: str | None = None  # a CUDA architecture; None is that of the GPU present
    remote: str | None = None  # HOST:PORT of the device to tune and check on

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        """Options from a user's keyword arguments."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in settings:
            if name not in names:
                hint = "".join(f"did you mean {near}? " for near in difflib.get_close_matches(name, names, 1))
                raise InputError(f"unknown option {name!r}; {hint}the options are: {', '.join(names)}")
        return cls(**settings)

    def __post_init__(self) -> None:
        for name in ("backend", "target", "gelu"):
            if not isinstance(getattr(self, name), str):
                self._refuse(name, "a name")
            object.__setattr__(self, name, getattr(self, name).lower())
        for name in ("threads", "tokens"):
            if getattr(self, name) is not None and self._convert(name, int, "a whole number") < 1:
                self._refuse(name, "1 or more")
        if (self.threads or 0) > MAX_THREADS:
            self._refuse("threads", f"at most {MAX_THREADS}")
        if not 0 <= self._convert("tune", float, "a number of seconds") < math.inf:
            self._refuse("tune", "a number of seconds, 0 or more")
        if not 0 < self._convert("tolerance", float, "a number") < 1:
            self._refuse("tolerance", "a relative error between 0 and 1, such as 0.01 for 1%")
        if self.arch is not None and self.target != "cuda":
            self._refuse("target", "'cuda', or leave out arch")
        if self.arch is not None and not isinstance(self.arch, str):
            self._refuse("arch", "a name such as 'sm_90'")
        if self.remote is not None and (self.backend != "tvm" or self.target == "cuda"):
            raise InputError("remote is for the tvm backend's CPU targets; leave it out")
        if self.remote is not None and not _is_address(self.remote):
            self._refuse("remote", "HOST:PORT, such as '127.0.0.1:9090'")

    def _convert(self, name: str, kind: type[float], expected: str) -> float:
        """Store a NumPy scalar as Python's own number, which JSON can hold."""
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
            self._refuse(name, expected)
        try:
            number = kind(getattr(self, name))
        except OverflowError:
            self._refuse(name, f"{expected} that a float can hold")
        object.__setattr__(self, name, number)
        return number

    def _refuse(self, name: str, expected: str) -> NoReturn:
        raise InputError(f"{name} is {getattr(self, name)!r}; set it to {expected}")


def _is_address(text: object) -> bool:
    found = re.fullmatch(r"\S+:(\d{1,5})", text) if isinstance(text, str) else None
    return found is not None and 0 < int(found[1]) < 2**16
