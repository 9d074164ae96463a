"""Rotary embeddings: the frequencies for each kind of scaling, and the graph that turns them into angles."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ffncc.frontends.checkpoint.family import Config, ConfigKey, RotaryColumns
from ffncc.ir import Array, Concat, Graph, Input, Node, Pointwise, Weight
from ffncc.support.errors import InputError, UnsupportedError

_ORIGINAL_LENGTH = ConfigKey("original_max_position_embeddings")
_FACTOR = ConfigKey("factor")


@dataclass(frozen=True)
class Rotary:
    """Channel pair `i` turns by position × `frequencies[i]`, and is multiplied by `gain`."""

    frequencies: tuple[float, ...]
    gain: float = 1
    limit: int | None = None  # For a longer text, transformers computes something else.

    def graph(self, name: str) -> Graph:
        """The graph from a position to the cosines, followed by the sines."""
        frequencies = Weight("frequencies", np.array(self.frequencies, np.float32))
        angles = Pointwise("multiply", (Input("x", 1), frequencies))
        waves: Node = Concat((Pointwise("cos", (angles,)), Pointwise("sin", (angles,))))
        return Graph(waves if self.gain == 1 else Pointwise("multiply", (waves, self.gain)), name)


@dataclass(frozen=True)
class _Unscaled:
    """What a kind of scaling starts from. Arrays are float32, since the models were trained with those."""

    parameters: Config
    theta: float
    channels: int
    max_length: int

    @property
    def periods(self) -> Array:
        """The positions per radian of each pair."""
        exponents = np.arange(0, self.channels, 2, dtype=np.float32) / self.channels
        return np.asarray(float(np.float32(self.theta)) ** exponents.astype(np.float64), np.float32)

    @property
    def original_length(self) -> int:
        return _ORIGINAL_LENGTH.count(self.parameters, self.max_length)

    @property
    def stretch(self) -> float:
        return _FACTOR.number(self.parameters, self.max_length / self.original_length)

    def number(self, key: str, default: float | None = None) -> float:
        return ConfigKey(key).number(self.parameters, default)


def _rotary(frequencies: Array, gain: float = 1, limit: int | None = None) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), gain, limit)


def _llama3(rope: _Unscaled) -> Rotary:
    """Slow pairs are stretched and fast ones kept, with a ramp between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    frequencies = 1 / rope.periods
    turns = rope.original_length / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float32)
    return _rotary((1 - kept) * frequencies / rope.number("factor") + kept * frequencies)


def _yarn(rope: _Unscaled) -> Rotary:
    """Peng et al. 2023, arXiv:2309.00071."""
    parameters, stretch = rope.parameters, rope.stretch

    def pair_with(key: str, turns: float) -> float:
        """The pair that turns so many times over the original length."""
        period = rope.original_length / (2 * math.pi * (rope.number(key) if parameters.get(key) else turns))
        return rope.channels * math.log(period) / (2 * math.log(rope.theta))

    def temperature(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    low, high = pair_with("beta_fast", 32), pair_with("beta_slow", 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.channels - 1)
    pairs = np.arange(rope.channels // 2, dtype=np.float32)
    kept = 1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    gain = temperature(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        gain = temperature(rope.number("mscale")) / temperature(rope.number("mscale_all_dim"))
    frequencies = 1 / (stretch * rope.periods) * (1 - kept) + 1 / rope.periods * kept
    return _rotary(frequencies, rope.number("attention_factor", gain))


def _longrope(rope: _Unscaled) -> Rotary:
    """Ding et al. 2024, arXiv:2402.13753, for texts within the original length."""
    factors = rope.parameters.get("short_factor")
    if not isinstance(factors, list) or len(factors) != rope.channels // 2:
        raise InputError(f"config.json needs a short_factor of {rope.channels // 2} numbers for longrope")
    factors = [ConfigKey("short_factor", each).number({}) for each in factors]
    gain = math.sqrt(1 + math.log(max(rope.stretch, 1)) / math.log(max(rope.original_length, 2)))
    frequencies = 1 / (np.array(factors, np.float32) * rope.periods)
    return _rotary(frequencies, rope.number("attention_factor", gain), rope.original_length)


_KINDS: dict[str, Callable[[_Unscaled], Rotary]] = {
    "default": lambda rope: _rotary(1 / rope.periods),
    "linear": lambda rope: _rotary(1 / rope.periods / rope.number("factor")),
    "dynamic": lambda rope: _rotary(1 / rope.periods, limit=rope.max_length),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def read_rotary(columns: RotaryColumns, config: Config, head_dim: int, is_local: bool) -> Rotary:
    """The rotary embedding of a layer with a window, or of one without."""
    parameters = {} if columns.channels else _parameters(columns, config, is_local)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if not isinstance(kind, str) or (kind := columns.kinds.get(kind, kind)) not in _KINDS:
        raise UnsupportedError(
            f"config.json has rope_type = {reprlib.repr(kind)}, and ffncc has only {', '.join(_KINDS)}"
        )
    fraction_key = columns.fraction or ConfigKey("partial_rotary_factor", 1.0)
    fraction = 1.0
    if columns.fraction or kind != "default":
        fraction = ConfigKey("partial_rotary_factor").number(parameters, fraction_key.number(config))
    channels = columns.channels.count(config) if columns.channels else int(head_dim * fraction)
    if channels % 2 or not 0 < channels <= head_dim or (fraction != 1 and not columns.fraction):
        key = (columns.channels or fraction_key).key
        raise UnsupportedError(f"config.json's {key} would turn {channels} of a head's {head_dim} channels")
    theta_key = columns.local_theta if is_local and columns.local_theta else columns.theta
    theta = ConfigKey("rope_theta").number(parameters, theta_key.number(config))
    if theta <= 1:
        raise InputError(f"config.json has {theta_key.key} = {theta}; expected a number above 1")
    rope = _Unscaled(parameters, theta, channels, columns.max_length.count(config))
    rotary = _KINDS[kind](rope)
    return Rotary(rotary.frequencies, rotary.gain, rope.original_length) if columns.grows_queries else rotary


def _parameters(columns: RotaryColumns, config: Config, is_local: bool) -> Config:
    """Merges `rope_parameters` with the older `rope_scaling`, as the family's config class does."""
    scaling, parameters = _section(config, "rope_scaling"), _section(config, "rope_parameters")
    if columns.local_theta:
        own = _section(parameters, "sliding_attention" if is_local else "full_attention")
        # The class's default type is set before it reads `rope_scaling`, and wins over the key `type`.
        own = own or {"rope_type": "default"}
        merged = {**own, **(scaling if columns.scales_local or not is_local else {})}
        return merged | {"truncate": parameters.get("truncate", True)}
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise UnsupportedError(
            "config.json has rope_parameters by kind of layer, and this family has one set"
        )
    merged = dict(scaling or parameters or columns.defaults)
    if (original := columns.original_length.read(config)) is not None:
        merged["original_max_position_embeddings"] = original
    return merged


def _section(config: Config, key: str) -> Config:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise InputError(f"config.json has {key} = {reprlib.repr(section)}; expected a JSON object")
    return section
