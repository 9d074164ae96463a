"""The compiler's options, with their defaults and their checks."""

import dataclasses
import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

from ffncc.support.errors import InputError
from ffncc.support.limits import ANSWER_LIMITS, QUALITIES, AnswerLimit

DEFAULT_TOLERANCE = 1e-5  # float32 rounding over a whole block
MODEL_TOLERANCE = 1e-4  # float32 rounding over all of a model's layers
MAX_THREADS = 1024  # above any machine's core count
LIMIT_OPTIONS = ("quality", *ANSWER_LIMITS)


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
    # For a whole model: at most one limit on its answers.
    quality: str | None = None  # a name in `QUALITIES`
    min_cosine: float | None = None
    max_logit_error: float | None = None
    max_kl: float | None = None

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Options":
        """Options from a user's keyword arguments."""
        require_known(settings, [field.name for field in dataclasses.fields(cls)])
        return cls(**settings)

    def for_backend(self, name: str) -> "Options":
        """These options on the backend `name`. The target, and what goes with it, stays with their own."""
        if name == self.backend:
            return self
        return dataclasses.replace(self, backend=name, target="native", arch=None, remote=None)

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
        self._check_limits()

    @property
    def limit_name(self) -> str | None:
        """The option that limits a whole model's answers, if one was given."""
        return next((name for name in LIMIT_OPTIONS if getattr(self, name) is not None), None)

    @property
    def allows_rounding(self) -> bool:
        return self.limit_name is not None or self.tolerance > DEFAULT_TOLERANCE

    def answer_limit(self, suited: str | None) -> AnswerLimit:
        """The limit on a whole model's answers. `suited` names the one for its kind, if that is known."""
        if self.quality is None:
            name = self.limit_name or "tolerance"
            return AnswerLimit(name, getattr(self, name))
        if suited is None:
            raise InputError(
                "quality: cannot tell what kind of answer this model gives; "
                f"in its place set one of {', '.join(ANSWER_LIMITS)} or tolerance"
            )
        return AnswerLimit(suited, QUALITIES[self.quality][suited])

    def for_block(self) -> "Options":
        """A whole model's options as they apply to one of its blocks."""
        unset: dict[str, Any] = dict.fromkeys((*LIMIT_OPTIONS, "sample"))
        return dataclasses.replace(self, **unset)

    def _check_limits(self) -> None:
        given = [name for name in LIMIT_OPTIONS if getattr(self, name) is not None]
        if len(given := given + ["tolerance"] * (self.tolerance > MODEL_TOLERANCE)) > 1:
            raise InputError(f"{' and '.join(given)} each set the limit on accuracy; give only one")
        if self.quality is not None:
            if not isinstance(self.quality, str) or self.quality.lower() not in QUALITIES:
                self._refuse("quality", " or ".join(map(repr, QUALITIES)))
            object.__setattr__(self, "quality", self.quality.lower())
        for name in set(given) & set(ANSWER_LIMITS):
            most, kind = (
                (1, "a cosine between 0 and 1") if name == "min_cosine" else (math.inf, "a number over 0")
            )
            if not 0 < self._convert(name, float, "a number") < most:
                self._refuse(name, f"{kind}, such as {QUALITIES['high'][name]:g}")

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


def require_known(given: Iterable[str], names: Sequence[str]) -> None:
    """Refuses a keyword argument that is not among `names`, and suggests the nearest that is."""
    for name in given:
        if name not in names:
            hint = "".join(f"did you mean {near}? " for near in difflib.get_close_matches(name, names, 1))
            raise InputError(f"unknown option {name!r}; {hint}the options are: {', '.join(names)}")


def _is_address(text: object) -> bool:
    found = re.fullmatch(r"\S+:(\d{1,5})", text) if isinstance(text, str) else None
    return found is not None and 0 < int(found[1]) < 2**16
