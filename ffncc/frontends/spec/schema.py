"""The schema of a spec: all that describes a block but its weights. Checkpoints are described by it too."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.frontends.wording import suggest
from ffncc.ir.activations import FUNCTIONS, SLOPES
from ffncc.support.errors import InputError

MAX_EXPERTS = 1 << 14  # Switch-C has 2,048.

# Names of PyTorch and transformers. Theirs that are missing here, like gelu_10, are other functions.
_ALIASES = {
    "identity": ("linear", "none"),
    "relu2": ("relu_squared", "squared_relu"),
    "gelu": ("gelu_erf", "gelu_exact", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"),
    "quick_gelu": ("gelu_quick",),
    "silu": ("swish",),
}
_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}


def _squashed(word: object) -> object:
    """A word without its case and separators, so that GELU_Tanh, gelu-tanh and GeluTanh are equal."""
    return re.sub(r"[-_\s]", "", word).lower() if isinstance(word, str) else word


_FUNCTIONS = {_squashed(word): name for name in FUNCTIONS for word in (name, *_ALIASES.get(name, ()))}


def find_activation(word: object) -> str | None:
    return _FUNCTIONS.get(_squashed(word)) if isinstance(word, str) else None


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else _squashed(value)


def _number(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError("it should be a number")
    return value.item() if isinstance(value, np.generic) else value


def _norm_word(value: object) -> object:
    return re.sub("norm$", "", str(_squashed(value))) if isinstance(value, str) else value


def _residual(value: object) -> object:
    words = {"true": True, "false": False}
    return words.get(word, word) if isinstance(word := _plain(value), str) else word


Word = BeforeValidator(_plain)
Number = BeforeValidator(_number)
Flag = Annotated[bool | None, Word]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), Number]
Count = Annotated[int, Field(ge=1, le=MAX_EXPERTS), Number]
# Kernels hold these in float32.
Real = Annotated[float, Field(ge=0, le=1e38), Number]
Positive = Annotated[float, Field(ge=1e-30, le=1e30), Number]


class _Section(BaseModel):
    """A mapping in a spec. It refuses a key that it does not have."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        keys = cls.model_fields
        if not isinstance(data, Mapping):
            raise ValueError(f"it should be a mapping with the keys {', '.join(keys)}")
        for key in data:
            if key not in keys:
                raise _KeyError(f"unknown key {reprlib.repr(key)}; {suggest(key, keys)}")
        return dict(data)


class _KeyError(ValueError):
    """An error about a key, whose message needs no value beside it."""


class NormSpec(_Section):
    """The `norm` section of a spec."""

    kind: Annotated[Literal["layer", "rms"], BeforeValidator(_norm_word)]
    position: Annotated[Literal["pre", "post", "sandwich"], BeforeValidator(_norm_word)]
    eps: Real
    unit_offset: Annotated[bool, Word] = False


class ExpertsSpec(_Section):
    """The `experts` section of a spec."""

    count: Count | None = None
    top_k: Count
    score: Annotated[Literal["softmax", "sigmoid"], Word]
    normalize: Annotated[bool, Word]
    scale: Positive = 1.0
    groups: Count = 1
    top_groups: Count | None = None
    group_top: Count = 1
    choice_bias: Flag = None
    shared_d_ff: Width | None = None
    shared_switch: Flag = None

    @model_validator(mode="after")
    def _groups_are_complete(self) -> Self:
        if self.groups > 1 and self.top_groups is None:
            raise _KeyError("groups needs top_groups, the number of groups that a token may use")
        return self


class Spec(_Section):
    """A spec's checked keys. A flag that is None is decided by the weights."""

    d_model: Width | None = None
    d_ff: Width | None = None
    activation: str
    gated: Flag = None
    slope: Positive | None = None
    limit: Positive | None = None
    bias: Flag = None
    residual: Annotated[Literal[True, False, "parallel"], BeforeValidator(_residual)] = False
    norm: NormSpec | None = None
    layer_scale: Flag = None
    experts: ExpertsSpec | None = None
    weights: Any = Field(None, repr=False)
    seed: Annotated[int, Field(ge=0, lt=2**64), Number] | None = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, Word] = None

    @classmethod
    def parse(cls, data: object) -> "Spec":
        try:
            spec = cls.model_validate(data)
        except ValidationError as error:
            raise InputError("; ".join(map(_explain, error.errors()[:3]))) from None
        word = str(_squashed(spec.activation))
        function = _GATED.get(word) or find_activation(word)
        if function is None:
            choices = suggest(spec.activation, [*FUNCTIONS, *_GATED])
            raise InputError(f"activation is {reprlib.repr(spec.activation)}; {choices}")
        if word in _GATED and spec.gated is False:
            raise InputError(f"activation {word} is gated, but gated is false; use {function}, or drop gated")
        if spec.slope is not None and function not in SLOPES:
            raise InputError(f"slope belongs to {', '.join(SLOPES)}, not to {function}")
        return spec.model_copy(update={"activation": function, "gated": word in _GATED or spec.gated})


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] == "missing":
        return f"the key {key} is missing"
    if isinstance(cause, _KeyError):
        return f"{key}: {cause}" if key else str(cause)
    wanted = cause or re.sub("^Input", "it", problem["msg"])
    found = "has no value" if problem["input"] is None else f"is {reprlib.repr(problem['input'])}"
    return f"{key or 'the spec'} {found}, but {wanted}"
