"""What a user can ask of the compiler."""

from dataclasses import dataclass
from typing import Any

DEFAULT_TOLERANCE = 1e-5  # float32 rounding over a whole block


@dataclass(frozen=True, eq=False)
class Options:
    backend: str = "tvm"
    target: str = "native"
    threads: int | None = None  # None is every core that the process may use.
    tune: float = 0  # seconds
    tolerance: float = DEFAULT_TOLERANCE
    sample: Any = None
    gelu: str = "auto"
    tokens: int | None = None  # the batch size to plan for
