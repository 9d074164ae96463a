"""The settings of a generation: a user's, over the checkpoint's generation_config.json, over the defaults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.options import require_known

DEFAULT_NEW_TOKENS = 256

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# The settings of transformers that would change the tokens and are not done here, with their idle values.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "top_h"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), None),
    "min_length": 0,
    "token_healing": False,
}


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_number(value: Any, highest: float = math.inf) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= highest


_COUNT = _is_count, "a whole number, 0 or more"
_SHARE = (lambda value: _is_number(value, 1)), "a number from 0 to 1"
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "top_k", "seed"), _COUNT),
    **dict.fromkeys(("top_p", "min_p"), _SHARE),
    "do_sample": (lambda value: value in (True, False), "True or False"),
    "temperature": (_is_number, "a number, 0 or more"),
    "repetition_penalty": (lambda value: _is_number(value) and value > 0, "a number above 0; 1 is none"),
    "stop": (lambda stops: all(isinstance(s, str) and s for s in stops), "texts that are not empty"),
    "eos_token_id": (lambda ids: all(map(_is_count, ids)), "an id, or a list of ids"),
}


@dataclass(frozen=True)
class GenerationSettings:
    """How tokens are chosen, and when a text ends. The defaults for sampling are those of transformers."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1
    top_k: int = 50  # 0 keeps every token.
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    stop: tuple[str, ...] = ()
    eos_token_id: tuple[int, ...] = ()

    @classmethod
    def parse(cls, given: Mapping[str, Any], config: Mapping[str, Any]) -> "GenerationSettings":
        """Settings from a user's keyword arguments. Giving one that only sampling reads turns sampling on."""
        names = [field.name for field in fields(cls)]
        require_known(given.keys() - _UNSUPPORTED.keys(), names)
        given = {name: value for name, value in given.items() if value is not None or name in _UNSUPPORTED}
        implied = {"do_sample": True} if given.keys() & _SAMPLING else {}
        # The checkpoint's own max_new_tokens gives way to the model's length, so `new_tokens` reads it.
        merged = {**config, "stop": config.get("stop_strings"), "max_new_tokens": None, **implied, **given}
        values = {name: value for name, value in merged.items() if value is not None}
        for name in values.keys() & _UNSUPPORTED.keys():
            if values[name] != (idle := _UNSUPPORTED[name]) and values[name] != []:
                where = "" if name in given else " in generation_config.json"
                raise UnsupportedError(
                    f"{name} is {values[name]!r}{where}, which generate does not do; pass {name}={idle!r} "
                    "to go without, or use ffncc.accelerate on the transformers model"
                )
        for name in values.keys() & {"stop", "eos_token_id"}:
            values[name] = tuple(values[name]) if isinstance(values[name], list | tuple) else (values[name],)
        for name in values.keys() & _RULES.keys():
            holds, expected = _RULES[name]
            if not holds(values[name]):
                raise InputError(f"{name} is {merged[name]!r}; set it to {expected}")
        return cls(**{name: values[name] for name in names if name in values})

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    def new_tokens(self, name: str, length: int, max_length: int, config: Mapping[str, Any]) -> int:
        """The most tokens to add to a prompt of `length`. Raises InputError if the model is too short."""
        room = max_length - length + 1  # The model never reads the last new token.
        if room < 1:
            raise InputError(f"{name}: is longer than the model's {max_length:,} tokens; shorten it")
        if self.max_new_tokens is None:
            usual = config.get("max_new_tokens") or (config.get("max_length") or 0) - length
            return min(room, usual if usual > 0 else max(DEFAULT_NEW_TOKENS, self.min_new_tokens))
        if self.max_new_tokens > room:
            raise InputError(
                f"{name}: its {length:,} tokens and {self.max_new_tokens:,} new ones go past the model's "
                f"length of {max_length:,}; shorten it, or set max_new_tokens to at most {room:,}"
            )
        return self.max_new_tokens
