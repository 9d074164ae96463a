"""Reads a spec: a YAML or JSON file, or a mapping with the same keys."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ffncc.frontends.formats import open_npz, open_safetensors
from ffncc.frontends.spec.blueprint import Blueprint
from ffncc.frontends.spec.random_weights import random_tensors
from ffncc.frontends.spec.schema import Spec
from ffncc.frontends.tensors import LazyTensor
from ffncc.frontends.text import MAX_SPEC_BYTES, read_json, read_yaml
from ffncc.frontends.wording import blaming
from ffncc.support.errors import InputError

_WEIGHT_FILES = {".safetensors": open_safetensors, ".npz": open_npz}
_WEIGHT_CHOICES = "a .safetensors or .npz file, a mapping of arrays, or `random`"


def read_spec(source: Path | Mapping[str, Any]) -> Blueprint:
    name = str(source) if isinstance(source, Path) else "spec"
    with blaming(name):
        data, folder = source, Path()
        if isinstance(source, Path):
            read = read_json if source.suffix.lower() == ".json" else read_yaml
            data, folder = read(source, MAX_SPEC_BYTES), source.parent
        if data is None:
            raise InputError("is empty; a spec needs at least the keys activation and weights")
        if isinstance(data, Mapping) and "model_type" in data:
            raise InputError("is a checkpoint's config, not a spec; give its folder and a layer")
        spec = Spec.parse(data)
        return Blueprint(name, spec, _tensors(spec, folder))


def _tensors(spec: Spec, folder: Path) -> dict[str, LazyTensor]:
    weights = spec.weights
    if weights is None:
        raise InputError(f"the key weights is missing; set it to {_WEIGHT_CHOICES}")
    if isinstance(weights, str) and weights.strip().lower() == "random":
        return random_tensors(spec)
    for key in ("seed", "dtype"):
        if getattr(spec, key) is not None:
            raise InputError(f"{key} applies only to `weights: random`; drop it")
    if isinstance(weights, Mapping):
        return {name: LazyTensor.of(str(name), values) for name, values in weights.items()}
    if isinstance(weights, str | os.PathLike):
        path = folder / os.path.expanduser(weights)  # noqa: PTH111 (Path's raises for an unknown user)
        if path.suffix.lower() in _WEIGHT_FILES:
            return _WEIGHT_FILES[path.suffix.lower()](path)
    raise InputError(f"weights is {reprlib.repr(weights)}; set it to {_WEIGHT_CHOICES}")
