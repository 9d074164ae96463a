"""Turns a model's config into a recipe for each FFN block, without reading a tensor."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ffncc.frontends.checkpoint.families import FAMILIES, WRAPPERS
from ffncc.frontends.checkpoint.family import Config, ConfigKey, ExpertColumns, Family, StackColumns, require
from ffncc.frontends.spec import layout
from ffncc.frontends.spec.schema import Spec, find_activation
from ffncc.frontends.wording import suggest
from ffncc.ir import Array
from ffncc.support.errors import InputError, UnsupportedError

MAX_LAYERS = 1 << 12  # LLaMA 3.1 405B has 126.


@dataclass(frozen=True)
class StoredWeight:
    """A weight's name within its layer, and its stored layout. `{expert}` stands for an expert's number."""

    name: str
    transposed: bool = False
    half: int | None = None  # of a fused tensor: 0 is the gate and 1 the up
    interleaved: bool = False
    is_bias: bool = False

    def label(self, name: str) -> str:
        """Describes the view for error messages, since its shape is not the stored one."""
        half = "" if self.half is None else f"the {('gate', 'up')[self.half]} half of "
        return f"{half}{name}{', transposed,' if self.transposed else ''}"

    def view(self, values: Array) -> Array:
        """Views the stored tensor as the weight, (out, in)."""
        values = values.swapaxes(-1, -2) if self.transposed and values.ndim > 1 else values
        axis = values.ndim - (1 if self.is_bias else 2)
        if self.half is None or axis < 0:
            return values
        middle = values.shape[axis] // 2
        halves = (
            (slice(0, None, 2), slice(1, None, 2))
            if self.interleaved
            else (slice(middle), slice(middle, None))
        )
        return values[(slice(None),) * axis + (halves[self.half],)]


@dataclass(frozen=True)
class Recipe:
    """One FFN block's spec, its layer's path (less the model's prefix), and its weights by spec name."""

    spec: Spec
    path: str
    weights: Mapping[str, StoredWeight]


@dataclass(frozen=True)
class ModelStack:
    """One stack of layers of a model. In a wrapper, `prefix` is a part of all its tensors' paths."""

    model_type: str
    config: Config
    side: str
    prefix: str | None = None
    in_memory: bool = False

    @property
    def namings(self) -> tuple["ModelStack", ...]:
        """The stack under both namings: the original checkpoints', and transformers 5's."""
        return self, replace(self, in_memory=True)

    @property
    def family(self) -> Family:
        """The family's row, as the config varies it."""
        family, settings = _row(self.model_type), self.settings
        require(settings, family.requires, "config.json", self.model_type)
        for variant in family.variants:
            family = family.but(**variant.changes) if variant.holds(settings) else family
        if self.in_memory:
            return family.but(**family.in_memory, experts=family.experts and family.experts.stacked())
        return family

    @property
    def settings(self) -> Config:
        derived = _row(self.model_type).derived(self.config)
        return {**self.config, **{key: derived[key] for key in derived if self.config.get(key) is None}}

    @property
    def layers(self) -> StackColumns:
        """This stack's columns. A wrapper has its own name for a family's only stack."""
        stacks = self.family.stacks
        return stacks.get(self.side) or next(iter(stacks.values()))

    @property
    def depth(self) -> int | None:
        """The number of layers, if the config gives it."""
        key = self.layers.count
        depth = self.settings.get(key)
        if depth is not None and (type(depth) is not int or not 0 <= depth <= MAX_LAYERS):
            raise InputError(
                f"config.json has {key} = {reprlib.repr(depth)}; expected up to {MAX_LAYERS} layers"
            )
        return depth

    def recipe(self, layer: int) -> Recipe:
        family, config, layers = self.family, self.settings, self.layers
        try:
            if layers.groups:
                layer = int(layer / (self.depth / layers.groups.read(config)))
            experts = family.experts if family.experts and family.experts.sparse(config, layer) else None
            d_ff = experts.d_ff if experts else layers.d_ff
            spec = _describe(family, experts, config) | {"d_ff": config.get(d_ff) if d_ff else None}
            return Recipe(Spec.parse(spec), layers.path.format(layer=layer), _weights(family, experts))
        except InputError as error:
            raise InputError(f"config.json describes a block in which {error}") from error
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"config.json has a count that is not a positive number ({error})") from error


def _row(model_type: str) -> Family:
    if model_type not in FAMILIES:
        choices = suggest(model_type, sorted([*FAMILIES, *WRAPPERS]))
        raise UnsupportedError(f"model_type {reprlib.repr(model_type)} is not supported; {choices}")
    return FAMILIES[model_type]


def find_stacks(config: Config) -> dict[str, ModelStack]:
    """A model's stacks, by the names that `stack=` takes. `config` is config.json's contents."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise InputError("config.json has no model_type, so the model's family is unknown")
    if model_type not in WRAPPERS:
        return {side: ModelStack(model_type, config, side) for side in _row(model_type).stacks}
    stacks = {}
    for side, tower in WRAPPERS[model_type].items():
        # Old CLIP configs have a second copy, which wins.
        inner = config.get(f"{tower.config}_dict")
        inner = config.get(tower.config) if inner is None else inner
        if not isinstance(inner, Mapping):
            raise InputError(f"config.json has no {tower.config}, which a {model_type} model needs")
        stacks[side] = ModelStack(str(inner.get("model_type") or tower.model_type), inner, side, tower.prefix)
    return stacks


def read_activation(key: ConfigKey, config: Config, gelu_is_tanh: bool = False) -> str:
    word = key.read(config)
    activation = "gelu_tanh" if word == "gelu" and gelu_is_tanh else find_activation(word)
    if activation is None:
        raise UnsupportedError(
            f"config.json has {key.key} = {reprlib.repr(word)}, an activation that ffncc lacks"
        )
    return activation


def _describe(family: Family, experts: ExpertColumns | None, config: Config) -> dict[str, Any]:
    spec = {
        "d_model": config.get(family.d_model),
        "activation": read_activation(family.activation, config, family.gelu_is_tanh),
        "gated": len(family.matrices) == len(layout.GATED),
        "slope": family.slope.read(config),
        "limit": family.limit.read(config),
        "residual": "parallel" if family.form == "parallel" else True,
        "norm": {
            "kind": "layer" if family.norm == "layer" else "rms",
            "position": "pre" if family.form == "parallel" else family.form,
            "eps": family.eps.read(config),
            "unit_offset": family.norm == "rms1",
        },
    }
    if experts:
        rule = {key: setting.read(config) for key, setting in experts.rule.items()}
        factors = [config.get(key) for key in experts.shared_d_ff]
        if factors and all(isinstance(factor, int) for factor in factors):
            rule["shared_d_ff"] = math.prod(factors)
        spec["experts"] = rule
    return spec


def _weights(family: Family, experts: ExpertColumns | None) -> dict[str, StoredWeight]:
    def network(
        modules: tuple[str, ...], bias: bool, prefix: str = "", bare: bool = False
    ) -> dict[str, StoredWeight]:
        stored = {}
        keys = layout.GATED if len(modules) == len(layout.GATED) else layout.PLAIN
        weight_suffix, bias_suffix = ("", "_bias") if bare else (".weight", ".bias")
        interleaved = family.interleaved
        for position, (key, module) in enumerate(zip(keys, modules, strict=True)):
            half = position if modules[0] == modules[1] and key != "w_down" else None
            stored[prefix + key] = StoredWeight(module + weight_suffix, family.transposed, half, interleaved)
            if bias:
                stored[prefix + layout.bias_of(key)] = StoredWeight(
                    module + bias_suffix, False, half, interleaved, True
                )
        return stored

    weights = (
        network(experts.matrices, experts.bias, bare=experts.bare_names)
        if experts
        else network(family.matrices, family.bias)
    )
    names = {"layer_scale": family.layer_scale}
    for key, module in zip(("norm", "sandwich"), family.norms, strict=False):
        names[f"{key}_scale"] = f"{module}.weight"
        names[f"{key}_bias"] = f"{module}.bias" if family.norm == "layer" and family.norm_bias else None
    if experts:
        weights |= network(experts.shared, family.bias, layout.SHARED) if experts.shared else {}
        names |= {
            "w_router": f"{experts.router}.weight",
            "b_router": f"{experts.router}.bias" if experts.bias else None,
            "choice_bias": experts.choice_bias,
            "shared_switch": experts.shared_switch and f"{experts.shared_switch}.weight",
        }
    return weights | {key: StoredWeight(name) for key, name in names.items() if name}
