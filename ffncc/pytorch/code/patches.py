"""Sets attributes on modules to hide their classes' methods, and takes them off again."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

Patch = tuple[nn.Module, str, object]  # a module, an attribute's name and its value
# Each patch, with the attributes that it hid: one or none.
Undo = list[tuple[Patch, dict[str, object]]]


def apply_patches(model: nn.Module, patches: list[Patch]) -> Undo:
    undo: Undo = []
    for module, key, value in _without_fast_paths(model, patches):
        state = vars(module)
        undo.append(((module, key, value), {key: state[key]} if key in state else {}))
        state[key] = value
    return undo


def revert_patches(undo: Undo) -> None:
    for (module, key, value), hidden in reversed(undo):
        if vars(module).get(key) is value:  # What the user has put over a patch is theirs.
            del vars(module)[key]
            vars(module).update(hidden)


@contextmanager
def patched(model: nn.Module, patches: list[Patch]) -> Iterator[None]:
    undo = apply_patches(model, patches)
    try:
        yield
    finally:
        revert_patches(undo)


def _without_fast_paths(model: nn.Module, patches: list[Patch]) -> list[Patch]:
    """Adds a patch to each encoder layer that would hand its weights to one native operation."""
    changed = {module for module, _, _ in patches}
    layers = (
        m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer) and changed & set(m.modules())
    )
    return [*patches, *((layer, "activation_relu_or_gelu", 0) for layer in layers)]
