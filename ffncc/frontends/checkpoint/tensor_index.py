"""A checkpoint's tensors by name, whichever files they lie in."""

import reprlib
from collections.abc import Mapping
from functools import cached_property

from ffncc.frontends.checkpoint.family import Config
from ffncc.frontends.checkpoint.files import (
    CONFIG,
    PICKLES,
    WEIGHT_FILES,
    Files,
    Folder,
    first_of,
    read_mapping,
    stays_inside,
)
from ffncc.frontends.formats import open_pickled
from ffncc.frontends.tensors import LazyTensor
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.inputs import protect

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put in a module's path.
_WRAPPING = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_DISTRIBUTED_SHARDS = "shard-*-model-*-of-*.safetensors"


class TensorIndex:
    """A map from names, less any wrapper modules, to tensors. It opens each shard on first use."""

    def __init__(self, files: Files, config: Config) -> None:
        self.files, self._chosen = files, config.get("transformers_weights")
        self._open: dict[str, Mapping[str, LazyTensor]] = {}

    @cached_property
    def entry(self) -> str:
        """The file, or the index, that transformers would read."""
        if any(self.files.root.glob(_DISTRIBUTED_SHARDS)):
            raise UnsupportedError(
                "is a distributed checkpoint, with its tensors in pieces; save it again from one process"
            )
        if self._chosen is None:
            return first_of(self.files, WEIGHT_FILES)
        where = f"{CONFIG} has transformers_weights = {reprlib.repr(self._chosen)}"
        if not (isinstance(self._chosen, str) and stays_inside(self._chosen)):
            raise InputError(f"{where}; expected the name of a file inside the folder")
        if not self._chosen.endswith((".safetensors", ".safetensors.index.json")):
            raise InputError(f"{where}; expected a .safetensors file, or its .index.json")
        if not self.files.has(self._chosen):
            raise InputError(f"{where}, and that file is missing")
        return self._chosen

    @property
    def lists_names(self) -> bool:
        """Whether the tensors' names can be listed without downloading the weights."""
        return self.entry != PICKLES[0] or isinstance(self.files, Folder)

    @cached_property
    def places(self) -> Mapping[str, tuple[str, str]]:
        """Each tensor's file, and its name there."""
        places: dict[str, tuple[str, str]] = {}
        for stored, shard in self._shards().items():
            name = ".".join(part for part in stored.split(".") if part not in _WRAPPING)
            if name in places:
                raise UnsupportedError(f"has both {places[name][1]!r} and {stored!r}; save one model")
            places[name] = shard, stored
        return places

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self:
            raise InputError(f"the tensor {name} is missing")
        shard, stored = self.places[name]
        if stored not in (tensors := self._tensors(shard)):
            raise InputError(f"{self.entry} puts {stored} in {shard}, which does not hold it")
        return tensors[stored]

    def _shards(self) -> Mapping[str, str]:
        if not self.entry.endswith(".json"):
            return dict.fromkeys(self._tensors(self.entry), self.entry)
        shards = read_mapping(self.files, self.entry).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise InputError(f"{self.entry} has no weight_map from tensor names to file names")
        for shard in set(shards.values()):
            if not stays_inside(shard):
                raise InputError(f"{self.entry} names {shard!r}, which points outside the folder")
            protect(self.files.root / shard)
        return shards

    def _tensors(self, shard: str) -> Mapping[str, LazyTensor]:
        if shard not in self._open:
            self._open[shard] = (
                open_pickled(self.files.path(shard))
                if self.entry in PICKLES
                else self.files.safetensors(shard)
            )
        return self._open[shard]
