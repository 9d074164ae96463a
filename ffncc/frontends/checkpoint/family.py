"""The columns of the table of families."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ffncc.support.errors import InputError, UnsupportedError

Config = Mapping[str, Any]

MAX_COUNT = 1 << 24  # float32 holds every position up to this.

STACKED_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@dataclass(frozen=True)
class ConfigKey:
    """A key of config.json, and its default. With no key, the family fixes the value."""

    key: str | None
    default: Any = None
    nullable: bool = False  # whether null turns the setting off, rather than giving the default

    def read(self, config: Config) -> Any:
        value = config.get(self.key, self.default) if self.key else self.default
        if isinstance(self.default, bool):
            return bool(value)
        return self.default if value is None and not self.nullable else value

    def count(self, config: Config, otherwise: int | None = None, least: int = 1) -> int:
        """Reads a whole number. `otherwise` stands in for a setting that is off."""
        value = otherwise if (found := self.read(config)) is None else found
        if type(value) is not int or not least <= value <= MAX_COUNT:
            raise self._wrong(value, f"a whole number from {least} to {MAX_COUNT:,}")
        return value

    def number(self, config: Config, otherwise: float | None = None) -> float:
        """Reads a positive number. `otherwise` stands in for a setting that is off."""
        value: Any = otherwise if (found := self.read(config)) is None else found
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self._wrong(value, "a positive number")
        return float(value)

    def _wrong(self, value: object, expected: str) -> InputError:
        return InputError(f"config.json has {self.key} = {reprlib.repr(value)}; expected {expected}")


def require(settings: Config, allowed: Mapping[str, tuple[Any, ...]], file: str, subject: str) -> None:
    """Refuses a key whose value is not among those allowed for it."""
    for key, values in allowed.items():
        if settings.get(key, values[0]) not in values:
            raise UnsupportedError(
                f"{file} has {key} = {reprlib.repr(settings[key])}, and {subject} "
                f"can be reproduced only with {' or '.join(map(str, values))}"
            )


ON, OFF, UNSET = ConfigKey(None, True), ConfigKey(None, False), ConfigKey(None)


@dataclass(frozen=True)
class StackColumns:
    """The columns for one stack of layers: a layer's path, and the config keys of depth and d_ff."""

    path: str
    count: str = "num_hidden_layers"
    d_ff: str | None = "intermediate_size"
    groups: ConfigKey | None = None  # ALBERT's layers share this many sets of weights.


@dataclass(frozen=True)
class ExpertColumns:
    """The columns for a mixture of experts."""

    router: str
    matrices: tuple[str, ...]
    rule: Mapping[str, ConfigKey]  # by the spec's keys under `experts`
    d_ff: str = "intermediate_size"
    sparse: Callable[[Config, int], bool] = lambda _config, _layer: True  # which layers have experts
    bias: bool = False  # of the router and the routed experts
    bare_names: bool = False  # A matrix is NAME and its bias NAME_bias, with no .weight or .bias.
    choice_bias: str | None = None
    shared: tuple[str, ...] = ()
    shared_d_ff: tuple[str, ...] = ()  # config keys whose product it is
    shared_switch: str | None = None

    def stacked(self) -> "ExpertColumns":
        """Returns the columns for transformers 5's layout, with all experts stacked in two tensors."""
        if "{expert}" not in self.matrices[0]:
            return self
        return replace(self, router="mlp.gate", matrices=STACKED_EXPERTS, bare_names=True)


@dataclass(frozen=True)
class EmbeddingColumns:
    """The columns for a model's first step: its tables, and what is done to the sum of their rows."""

    tokens: str
    positions: str | None = None
    types: str | None = None
    norm: str | None = None
    first_position: int = 0  # the row of a text's first token
    padding_id: ConfigKey = UNSET  # RoBERTa's positions start after this row.
    scaled: bool = False  # Tokens' rows are multiplied by sqrt(d_model).
    projection: str | None = None  # from narrower tables to d_model, after the norm
    always_projects: bool = False  # even if the tables are d_model wide
    token_projections: tuple[str, str] | None = None  # OPT's, from narrower tokens and back to them


@dataclass(frozen=True)
class RotaryColumns:
    """The columns for rotary embeddings. The config's `rope_parameters` win over these keys."""

    max_length: ConfigKey
    theta: ConfigKey = ConfigKey("rope_theta", 10_000.0)
    local_theta: ConfigKey | None = None  # if layers with a window have parameters of their own
    scales_local: bool = False  # whether `rope_scaling` applies to those layers too
    fraction: ConfigKey | None = None  # of a head's channels that turn, if the family can turn only some
    channels: ConfigKey | None = None  # GPT-J's: so many turn, in neighbouring pairs, with no scaling
    original_length: ConfigKey = ConfigKey("original_max_position_embeddings")
    kinds: Mapping[str, str] = field(default_factory=dict)  # the family's other names for kinds of scaling
    defaults: Config = field(default_factory=dict)  # for a config with no `rope_parameters`
    grows_queries: bool = False  # Queries are scaled up past `original_max_position_embeddings`.


@dataclass(frozen=True)
class AttentionColumns:
    """The columns for a layer's attention sublayer, which has the form and the kind of norm of its FFN."""

    qkv: tuple[str, ...]  # three modules, or one that holds them all
    output: str
    norms: tuple[str, ...]
    bias: ConfigKey = ON
    output_bias: ConfigKey | None = None  # if it differs from `bias`
    heads: ConfigKey = ConfigKey("num_attention_heads")
    kv_heads: ConfigKey = UNSET
    head_dim: ConfigKey = UNSET
    by_head: bool = False  # One module holds q, k and v of the first head, then of the next.
    first_norm: bool = True  # whether layer 0 has the norm before its attention
    head_norms: tuple[str, str] | None = None  # of q and k
    causal: Callable[[Config], bool] = lambda _config: False
    is_local: Callable[[Config, int], bool] = lambda _config, _layer: False  # which layers have a window
    window: Callable[[Config], int] = lambda _config: 0  # the furthest key that such a layer sees
    scale: Callable[[Config, int, int], float] = lambda _config, _layer, head_dim: head_dim**-0.5
    cap: ConfigKey = UNSET
    rotary: RotaryColumns | None = None
    distance_bias: str | None = None  # MPNet's table, which all layers share


@dataclass(frozen=True)
class HeadColumns:
    """The columns for a head: output(norm(activation(dense(x)))). `{base}` is the base model's prefix."""

    output: str
    bias: ConfigKey = ON
    in_memory: str | None = None  # transformers 5's name for `output`, if it differs
    dense: str | None = None
    dense_bias: ConfigKey = ON
    activation: ConfigKey = ConfigKey(None, "tanh")
    norm: str | None = None
    pooling: ConfigKey = ConfigKey(None, "cls")  # a classifier's: cls, mean or last
    padding_id: ConfigKey = ConfigKey("pad_token_id")  # "last" is the last token with another id.
    tied: ConfigKey = OFF  # whether a language model's output is its table of tokens
    cap: ConfigKey = UNSET


@dataclass(frozen=True)
class ModelColumns:
    """The columns for all of a model but its FFNs."""

    embeddings: EmbeddingColumns
    attention: AttentionColumns
    final_norm: str | None = None
    has_final_norm: Callable[[Config], bool] = lambda _config: True
    classifier: HeadColumns | None = None
    tagger: HeadColumns | None = None
    language_model: HeadColumns | None = None
    tokenizer: str | None = None  # transformers' class, for a checkpoint that names none
    fixed_tokenizer: bool = False  # whether transformers disregards the class that a checkpoint names
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # Other values are refused.

    def but(self, **changes: Any) -> "ModelColumns":
        return replace(self, **changes)

    def attending(self, **changes: Any) -> "ModelColumns":
        """Returns the columns with these changes to those of attention."""
        return self.but(attention=replace(self.attention, **changes))


@dataclass(frozen=True)
class When:
    """Columns that change if the config's `key` is there and is `value`."""

    key: str
    value: bool | str
    changes: Mapping[str, Any]

    def holds(self, config: Config) -> bool:
        if self.key not in config:
            return False
        return (bool(config[self.key]) if isinstance(self.value, bool) else config[self.key]) == self.value


@dataclass(frozen=True)
class Family:
    """One row of the table: a family's FFN sublayer, and the `model` around it, by their names on disk.

    `matrices` is (up, down) or (gate, up, down); a gate and an up of one name are one tensor, gate first.
    `norms` has a second name for a sandwich.
    """

    stacks: Mapping[str, StackColumns]
    form: Literal["pre", "post", "sandwich", "parallel"]
    norm: Literal["layer", "rms", "rms1"]  # rms1 multiplies by 1 + scale.
    activation: ConfigKey
    eps: ConfigKey
    matrices: tuple[str, ...]
    norms: tuple[str, ...]
    bias: bool = True
    norm_bias: bool = True  # of a layer norm
    d_model: str = "hidden_size"
    transposed: bool = False  # Matrices are stored as (in, out).
    interleaved: bool = False  # A tensor that is both gate and up has them in turns, and not in halves.
    gelu_is_tanh: bool = False
    layer_scale: str | None = None
    slope: ConfigKey = UNSET
    limit: ConfigKey = UNSET
    experts: ExpertColumns | None = None
    model: ModelColumns | None = None  # None if only the FFNs can be read
    # Columns that differ in transformers 5's memory, and so on disk after `save_original_format=False`.
    in_memory: Mapping[str, Any] = field(default_factory=dict)
    variants: tuple[When, ...] = ()
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # Other values are refused.
    derived: Callable[[Config], Config] = lambda _config: {}  # Defaults that depend on other keys.

    def but(self, **changes: Any) -> "Family":
        return replace(self, **changes)


@dataclass(frozen=True)
class Tower:
    """A model inside another: its config's key, its default model_type, and its module's name."""

    config: str
    model_type: str | None
    prefix: str
