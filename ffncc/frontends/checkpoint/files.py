"""Access to a checkpoint's files, and the errors for missing ones."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Protocol

from ffncc.frontends.formats import is_inside, open_safetensors
from ffncc.frontends.tensors import LazyTensor
from ffncc.frontends.text import read_json
from ffncc.frontends.wording import GGUF
from ffncc.support.errors import Error, InputError, UnsupportedError
from ffncc.support.inputs import protect

MAX_JSON_BYTES = 128 << 20  # The index of DeepSeek-V3's 92,000 tensors takes 9 MB.

CONFIG, ADAPTER = "config.json", "adapter_config.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# In transformers' order of preference.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", *PICKLES)
GENERATION, MODULES, LIBRARY_CONFIG = (
    "generation_config.json",
    "modules.json",
    "config_sentence_transformers.json",
)
TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
WORD_PIECES, VOCABULARY, MERGES = "vocab.txt", "vocab.json", "merges.txt"
_STANDARD_NAMES = (
    *(CONFIG, *WEIGHT_FILES, GENERATION, MODULES, LIBRARY_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE),
    *(SPECIAL_TOKENS, ADDED_TOKENS, WORD_PIECES, VOCABULARY, MERGES),
)

# What save_pretrained writes for a model, its tokenizer and its processor.
_SAVED_FILES = (
    *("*config.json", "*.safetensors", "*.bin", "*.index.json", "*.model", "*.spm", "*.jinja"),
    *("tokenizer.json", "*tokens*.json", "vocab.*", "merges.txt", "modules.json"),
)
_NAMES_SHOWN = 5


class Files(Protocol):
    """A folder, or a repository on the hub. `root` holds those of its files that are on this machine."""

    root: Path
    revision: str | None  # the hub's commit

    def has(self, name: str) -> bool: ...

    def knows(self, name: str) -> bool:
        """Whether `has` is sure of its answer."""

    def path(self, name: str) -> Path:
        """The file on this machine, downloaded if need be."""

    def safetensors(self, name: str) -> Mapping[str, LazyTensor]:
        """A file's tensors. The file is fetched only when one is read."""

    def lacking(self, names: tuple[str, ...]) -> Error:
        """The error for having none of these files."""


class Folder:
    """A checkpoint in a local folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.revision: str | None = None

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def knows(self, name: str) -> bool:
        return True

    def lacking(self, names: tuple[str, ...]) -> Error:
        # Two levels reach a snapshot from a model's folder in the hub's cache.
        found = (
            path for pattern in ("*", f"*/{CONFIG}", f"*/*/{CONFIG}") for path in self.root.glob(pattern)
        )
        return explain_lack(names, (path.relative_to(self.root).as_posix() for path in found)) or InputError(
            f"has no {' or '.join(names)}; give a folder that save_pretrained wrote"
        )

    def path(self, name: str) -> Path:
        path = self.root / name
        # The user chose the folder, and with it the standard names. A file in it chose the others.
        if name not in _STANDARD_NAMES and not is_inside(self.root, path):
            raise InputError(f"{name!r} is a link that points outside the folder; copy it in")
        return path

    def safetensors(self, name: str) -> Mapping[str, LazyTensor]:
        return open_safetensors(self.path(name))


class Subfolder:
    """One folder of a checkpoint, such as that of a sentence-transformers module."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self.folder, self.root = files, PurePosixPath(folder), files.root / folder
        self.revision = files.revision

    def has(self, name: str) -> bool:
        return self.files.has(str(self.folder / name))

    def knows(self, name: str) -> bool:
        return self.files.knows(str(self.folder / name))

    def lacking(self, names: tuple[str, ...]) -> Error:
        return InputError(f"has no {' or '.join(str(self.folder / name) for name in names)}")

    def path(self, name: str) -> Path:
        return self.files.path(str(self.folder / name))

    def safetensors(self, name: str) -> Mapping[str, LazyTensor]:
        return self.files.safetensors(str(self.folder / name))


def stays_inside(name: str) -> bool:
    """Whether a path that one of the files gives lies within the checkpoint."""
    path = PureWindowsPath(name)  # It knows both kinds of separator.
    return not path.anchor and ".." not in path.parts and name.isprintable()


def first_of(files: Files, names: tuple[str, ...]) -> str:
    for name in filter(files.has, names):
        return name
    raise files.lacking(names)


def read_mapping(files: Files, name: str) -> dict[str, Any]:
    data = read_json(files.path(name), MAX_JSON_BYTES)
    if not isinstance(data, dict):
        raise InputError(f"{name} holds {reprlib.repr(data)}; expected a JSON object")
    return data


def optional_mapping(files: Files, name: str) -> dict[str, Any]:
    return read_mapping(files, name) if files.has(name) else {}


def protect_checkpoint(folder: Path) -> None:
    """Keeps outputs from overwriting any of the model's files, even those that were not read."""
    protect(*(file for pattern in _SAVED_FILES for file in folder.glob(pattern)))


def explain_lack(wanted: tuple[str, ...], present: Iterable[str]) -> Error | None:
    """Returns an error that says what is there in place of a model, if that is recognised."""
    paths, lack = sorted(map(PurePosixPath, present)), f"has no {' or '.join(wanted)}"

    def listed(chosen: Iterable[PurePosixPath]) -> str:
        names = list(map(str, chosen))
        return ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)

    if PurePosixPath(ADAPTER) in paths:
        return UnsupportedError(
            "holds only an adapter, not a model; merge it into its base model (PEFT's merge_and_unload), "
            "and save that"
        )
    if found := listed(path for path in paths if path.suffix.lower() == ".gguf"):
        return UnsupportedError(f"{lack}, but {found}: {GGUF}")
    if found := listed(path.parent for path in paths if path.name == CONFIG and path.parent.name):
        return InputError(f"{lack} of its own, but a model nested in a subfolder: {found}; give that folder")
    if found := listed(path for path in paths if path.suffix.lower() == ".onnx"):
        return InputError(f"{lack}, but the ONNX model {found}; give that file")
    if CONFIG not in wanted and (found := listed(path for path in paths if path.suffix == ".safetensors")):
        return InputError(
            f"{lack}, but {found}; if that is the model, name it as transformers_weights in {CONFIG}"
        )
    return None
