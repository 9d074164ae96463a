"""The frontends make a graph of a spec, a checkpoint, an ONNX file or a saved block.

Each is imported when a source needs it, since their libraries are slow to import.
"""

import os
import re
import reprlib
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ffncc.frontends.wording import GGUF, blaming
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.support.errors import InputError, needing_memory
from ffncc.support.inputs import protect

if TYPE_CHECKING:
    from ffncc.frontends.checkpoint import Checkpoint
    from ffncc.frontends.spec.blueprint import Blueprint

Source = str | os.PathLike[str] | Mapping[str, Any]
Kind = Literal["spec", "onnx", "artifact", "folder", "hub"]

_SUFFIXES: dict[str, Kind] = {
    ".yaml": "spec",
    ".yml": "spec",
    ".json": "spec",
    ".onnx": "onnx",
    ".ffn": "artifact",
}
_SOURCES = (
    "a spec (.yaml, .yml, .json or a mapping), an .onnx or .ffn file, a checkpoint's folder or a hub id"
)
_OPTIONS = {
    "spec": ("a spec", ()),
    "onnx": ("an ONNX file", ("layer",)),
    "artifact": ("a saved block", ()),
    "folder": ("a local folder", ("layer", "stack")),
    "hub": ("a hub model", ("layer", "stack", "revision")),
}


@needing_memory("loading the block")
def load(
    source: Source, layer: int | None = None, stack: str | None = None, revision: str | None = None
) -> Graph:
    """Loads the block that a spec describes, or the feed-forward sublayer of one layer of a model.

    `layer` counts from 0. `stack` picks the encoder, the decoder or a tower. `revision` is a branch,
    tag or commit on the hub. The graph holds its own copy of the weights.
    """
    kind = source_kind(source, layer, stack, revision)
    if kind == "artifact":
        from ffncc.frontends.saved import load_graph

        protect(as_path(source))
        return load_graph(as_path(source))
    if kind == "onnx":
        from ffncc.frontends.onnx import load_onnx

        return load_onnx(as_path(source), layer)
    return open_block(source, layer, stack, revision).graph()


@needing_memory("loading the model")
def load_model(
    source: str | os.PathLike[str], *, revision: str | None = None, pooling: str | None = None
) -> Model:
    """A whole model, from a hub id or a checkpoint's folder: token ids in, answers out.

    `pooling` makes it an embedder, in place of its own head: "mean", "first", "last", or "none" for a row
    for each token. `revision` is a branch, tag or commit on the hub. The model holds its own copy of the
    weights.
    """
    from ffncc.frontends.checkpoint.model import read_model

    if (kind := source_kind(source, revision=revision)) not in ("folder", "hub"):
        name = "spec" if isinstance(source, Mapping) else source
        raise InputError(
            f"{name}: is {_OPTIONS[kind][0]}; load_model takes a checkpoint's folder or a hub id"
        )
    return read_model(_checkpoint_place(source), revision, pooling)


def open_block(
    source: Source, layer: int | None = None, stack: str | None = None, revision: str | None = None
) -> "Blueprint":
    """Opens what `load` would build and checks it, but reads no weight, so that a caller can read a part."""
    kind = source_kind(source, layer, stack, revision)
    if kind in ("onnx", "artifact"):
        raise InputError(f"{source}: {_OPTIONS[kind][0]} cannot be read in parts; use ffncc.load")
    if kind == "spec":
        from ffncc.frontends.spec.reader import read_spec

        return read_spec(source if isinstance(source, Mapping) else as_path(source))
    return open_checkpoint(source, revision).blueprint(stack, layer)


def open_checkpoint(source: Source, revision: str | None) -> "Checkpoint":
    from ffncc.frontends.checkpoint import Checkpoint, open_files

    place = _checkpoint_place(source)
    with blaming(str(place)):
        return Checkpoint(str(place), open_files(place, revision))


def _checkpoint_place(source: Source) -> Path | str:
    return str(source) if source_kind(source) == "hub" else as_path(source)


def as_path(source: Source) -> Path:
    if (
        not isinstance(source, str | os.PathLike)
        or not isinstance(text := os.fspath(source), str)
        or not text
    ):
        raise InputError(f"the source is {reprlib.repr(source)}; give {_SOURCES}")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)


def source_kind(source: Source, layer: object = None, stack: object = None, revision: object = None) -> Kind:
    """Tells what kind of source this is, and refuses the options that make no sense for it."""
    kind = "spec" if isinstance(source, Mapping) else _kind_of_name(source)
    noun, allowed = _OPTIONS[kind]
    for option, value, wanted in (
        ("layer", layer, Integral),
        ("stack", stack, str),
        ("revision", revision, str),
    ):
        if value is not None and option not in allowed:
            name = "spec" if isinstance(source, Mapping) else source
            raise InputError(f"{name}: {noun} has no {option} to choose; leave {option} out")
        if value is not None and (isinstance(value, bool) or not isinstance(value, wanted)):
            raise InputError(f"{option} is {value!r}; give {'a name' if wanted is str else 'a whole number'}")
    return kind


def _kind_of_name(source: Source) -> Kind:
    path = as_path(source)
    suffix = path.suffix.lower()
    # Unlike Path's, these tests do not raise for a name that is too long or holds a NUL.
    if os.path.isdir(path):  # noqa: PTH112
        return "folder"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix == ".gguf":
        raise InputError(f"{source}: {GGUF}")
    if suffix in (".safetensors", ".npz", ".bin"):
        raise InputError(
            f"{source}: weights alone are not a block; give their checkpoint's folder, or a spec"
        )
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{source}: is not a kind of file that ffncc reads; give {_SOURCES}")
    if isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        return "hub"
    raise InputError(f"{source}: no such file or folder; give {_SOURCES}")
