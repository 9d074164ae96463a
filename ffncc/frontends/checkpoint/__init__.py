"""The reader of Hugging Face checkpoints. It needs no PyTorch, and reads one layer at a time."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ffncc.frontends.checkpoint.families import WRAPPERS
from ffncc.frontends.checkpoint.files import (
    ADAPTER,
    CONFIG,
    WEIGHT_FILES,
    Files,
    Folder,
    first_of,
    protect_checkpoint,
    read_mapping,
)
from ffncc.frontends.checkpoint.quantized import Dequantizer, quantization
from ffncc.frontends.checkpoint.recipe import ModelStack, Recipe, StoredWeight, find_stacks
from ffncc.frontends.checkpoint.tensor_index import TensorIndex
from ffncc.frontends.spec import layout
from ffncc.frontends.spec.blueprint import Blueprint
from ffncc.frontends.tensors import ExpertStack, LazyTensor
from ffncc.frontends.wording import blaming, suggest
from ffncc.ir import Graph
from ffncc.support.errors import InputError, UnsupportedError

_IGNORED_SUFFIXES = (
    # Calibrated ranges for rounding activations, which ffncc leaves exact.
    *(".input_scale", "activation_scale", ".qscale_act", ".k_scale", ".v_scale", ".kv_scale"),
    # Masks and frequencies, which old releases saved and transformers works out again.
    *(".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq"),
)


class Checkpoint:
    """A Hugging Face model's config and tensors."""

    def __init__(self, name: str, files: Files) -> None:
        self.name = name
        with blaming(self.name):
            protect_checkpoint(files.root)
            self.config = read_mapping(files, first_of(files, (CONFIG,)))
            if self.config.get("configuration_files"):
                raise UnsupportedError(
                    f"{CONFIG} has configuration_files, so its settings depend on transformers' version; "
                    f"copy the one that you want over {CONFIG}"
                )
            self._declared = find_stacks(self.config)
            quantization(self.config)
            if files.has(ADAPTER):
                first_of(files, WEIGHT_FILES)  # An adapter with nothing to adapt has a message of its own.
                raise UnsupportedError(
                    "has an adapter, which changes its weights; merge it and save the model"
                )
        self.index = TensorIndex(files, self.config)
        self._dequantizers: dict[str, Dequantizer] = {}

    def dequantizer(self, stack: ModelStack) -> Dequantizer:
        """The stack's one reader of weights, which remembers every tensor that was looked up."""
        if stack.side not in self._dequantizers:
            self._dequantizers[stack.side] = Dequantizer(self.index, {**stack.config, **self.config})
        return self._dequantizers[stack.side]

    @cached_property
    def stacks(self) -> dict[str, ModelStack]:
        """The stacks whose tensors were saved. A T5 encoder has a whole T5's config."""
        stacks = self._declared
        with blaming(self.name):
            if len(stacks) == 1 or self.config["model_type"] in WRAPPERS or not self.index.lists_names:
                return stacks
            return {name: stack for name, stack in stacks.items() if self._layers_on_disk(stack)} or stacks

    def depth(self, stack: ModelStack) -> int:
        return len(self._layers_on_disk(stack)) if stack.depth is None else stack.depth

    def blueprint(self, stack: str | None, layer: int | None) -> Blueprint:
        with blaming(self.name):
            chosen = self._choose_stack(stack)
            depth = self.depth(chosen)
            if depth == 0:
                raise InputError(f"has no {chosen.side} layers")
            if layer is None and depth > 1:
                raise InputError(f"has {depth} layers; choose a layer from 0 to {depth - 1}")
            if not 0 <= (layer := int(layer or 0)) < depth:
                raise InputError(f"has no layer {layer}; choose a layer from 0 to {depth - 1}")
            spec, tensors = chosen.recipe(layer).spec, self._tensors(chosen, layer)
        return Blueprint(self._title(chosen, layer), spec, tensors)

    def outlines(self, stack: str) -> list[Graph]:
        """Builds each layer's graph with zeros for weights, from the config alone if it has every size."""
        with blaming(self.name):
            chosen, outlines = self._choose_stack(stack), []
            for layer in range(self.depth(chosen)):
                recipe = chosen.recipe(layer)
                tensors = _placeholders(recipe) or self._tensors(chosen, layer)
                outlines.append(Blueprint(self._title(chosen, layer), recipe.spec, tensors).outline)
        return outlines

    def _title(self, stack: ModelStack, layer: int) -> str:
        side = f" {stack.side}" if len(self._declared) > 1 else ""
        return f"{self.name}{side} layer {layer}"

    def _choose_stack(self, name: str | None) -> ModelStack:
        stacks = self.stacks
        if name is None and len(stacks) > 1:
            raise InputError(f"has more than one stack; set stack to one of: {', '.join(stacks)}")
        by_path = {stack.prefix: stack for stack in stacks.values()}
        stack = next(iter(stacks.values())) if name is None else stacks.get(name, by_path.get(name))
        if stack is None:
            raise InputError(f"has no stack {name!r}; {suggest(name, stacks)}")
        return stack

    def _find(self, stack: ModelStack, path: str) -> set[tuple[str, ...]]:
        """Searches tensor names for the pattern `path`, and returns each match's prefix and groups."""
        tower = rf"(?:model\.)*{stack.prefix}\." if stack.prefix else ""
        pattern = re.compile(rf"({tower}(?:[^.]+\.)*?){path}(?:\.|$)")
        return {match.groups() for name in self.index.places if (match := pattern.match(name))}

    def _layers_on_disk(self, stack: ModelStack) -> set[str]:
        paths = (r"(\d+)".join(map(re.escape, each.layers.path.split("{layer}"))) for each in stack.namings)
        return {layer for path in paths for _, layer in self._find(stack, path)}

    def locate(self, stack: ModelStack, layer: int) -> tuple[ModelStack, str]:
        """Finds which naming the layer was saved in, and the base model's prefix in its tensors' names."""
        found, modules = {}, []
        for naming in stack.namings:
            recipe = naming.recipe(layer)
            # Any one matrix tells the namings apart, so that a missing one can be named later.
            names = [
                stored.name.removesuffix(".weight").format(expert=0)
                for key, stored in recipe.weights.items()
                if key in (*layout.PLAIN, *layout.GATED)
            ]
            modules.append(f"{recipe.path}.{names[0]}")
            matrix = rf"{re.escape(recipe.path)}\.(?:{'|'.join(map(re.escape, names))})(?:_blocks)?"
            for (prefix,) in self._find(stack, matrix):
                found[prefix, modules[-1]] = naming, prefix
        match sorted(found):
            case []:
                raise InputError(
                    f"has no tensors under {modules[0]}, where {stack.model_type} keeps this block"
                )
            case [(one, module), (other, again), *_]:
                raise UnsupportedError(
                    f"has {module} under both {one!r} and {other!r}; save one model"
                    if module == again
                    else f"has both {one}{module} and {other}{again}; save one model"
                )
        return found.popitem()[1]

    def _tensors(self, stack: ModelStack, layer: int) -> dict[str, LazyTensor]:
        naming, base = self.locate(stack, layer)
        recipe = naming.recipe(layer)
        prefix = f"{base}{recipe.path}."
        dequantizer = self.dequantizer(stack)

        def find(stored: StoredWeight) -> LazyTensor:
            name = prefix + stored.name
            if "{expert}" not in stored.name:
                tensor = dequantizer.weight(name)
                return replace(tensor.viewed(stored.view), name=stored.label(tensor.name))
            router = find(recipe.weights["w_router"])
            count = router.shape[0] if router.shape else 1
            parts = [
                dequantizer.weight(prefix + stored.name.format(expert=expert)) for expert in range(count)
            ]
            return ExpertStack.join(name.replace("{expert}", "*"), parts)

        tensors = {key: find(stored) for key, stored in recipe.weights.items()}
        # A tensor beside those of the block is a scale, an adapter or a bias that the config turns off.
        modules = tuple({prefix + _parent_module(stored.name) for stored in recipe.weights.values()})
        self.refuse_unused(stack, modules)
        return tensors

    def refuse_unused(self, stack: ModelStack, modules: tuple[str, ...]) -> None:
        """Refuses a tensor under these prefixes that has not been looked up."""
        used = self.dequantizer(stack).used
        for name in self.index.places:
            if name.startswith(modules) and name not in used and not name.endswith(_IGNORED_SUFFIXES):
                raise UnsupportedError(
                    f"has the tensor {name!r}, which a {stack.model_type} block with this config does not use"
                )


def _placeholders(recipe: Recipe) -> dict[str, LazyTensor] | None:
    sizes, axes = layout.stated_sizes(recipe.spec), layout.weight_axes(recipe.spec)
    if any(axis not in sizes for key in recipe.weights for axis in axes[key]):
        return None
    return {key: LazyTensor.zeros(key, tuple(sizes[axis] for axis in axes[key])) for key in recipe.weights}


def _parent_module(name: str) -> str:
    """The module that a tensor belongs to, with its dot: mlp.fc1.weight gives `mlp.`."""
    return name.partition(".")[0] + "."


def open_files(source: Path | str, revision: str | None) -> Files:
    """Opens a folder, given as a Path, or a hub id."""
    if isinstance(source, Path):
        return Folder(source)
    from ffncc.frontends.checkpoint.hub import Repository  # Slow to import.

    return Repository(source, revision)
