"""The columns of the table of families."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Config = Mapping[str, Any]

STACKED_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@dataclass(frozen=True)
class ConfigKey:
    """A key of config.json, and its default. With no key, the family fixes the value."""

    key: str | None
    default: Any = None

    def read(self, config: Config) -> Any:
        value = config.get(self.key, self.default) if self.key else self.default
        if isinstance(self.default, bool):
            return bool(value)
        return self.default if value is None else value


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
    """One row of the table: a model family's FFN sublayer, by its modules' names on disk.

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
    d_model: str = "hidden_size"
    transposed: bool = False  # Matrices are stored as (in, out).
    interleaved: bool = False  # A tensor that is both gate and up has them in turns, and not in halves.
    gelu_is_tanh: bool = False
    layer_scale: str | None = None
    slope: ConfigKey = ConfigKey(None)
    limit: ConfigKey = ConfigKey(None)
    experts: ExpertColumns | None = None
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
