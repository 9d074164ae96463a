"""Keeps the values of one block's parameters, once its kernel has the only copy in memory.

A parameter is aliased while something else can write to its memory: a state dict, an array, or a view from
before `accelerate`. PyTorch tells nobody of a write through `.data` or NumPy, so each call hashes the aliased
parameters, until nothing else refers to them.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ffncc.ir import Array, Weight
from ffncc.pytorch.weights.aliases import is_foreign, is_shared
from ffncc.pytorch.weights.parameters import Slot, Views, bytes_of, hash_of, to_array
from ffncc.support.errors import UnsupportedError


class SpillFile:
    """A nameless temporary file, for the originals that no kernel can give back."""

    @cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @cached_property
    def _map(self) -> Array:
        return np.memmap(self._file, np.uint8, "r")

    def write(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Writes a tensor, and gives the function that reads it back. All writes come before any read."""
        try:
            start = self._file.tell()
            self._file.write(bytes_of(tensor).data)
            self._file.flush()
        except OSError as error:
            raise UnsupportedError(
                f"accelerate: cannot keep the originals of rounded weights in a temporary file ({error}); "
                "set TMPDIR to a folder with room for them"
            ) from error
        span, dtype, shape = slice(start, start + tensor.nbytes), tensor.dtype, tensor.shape
        return lambda: torch.tensor(self._map[span], device="cpu").view(dtype).view(shape)


@dataclass
class _Entry:
    """One parameter. Unless it is kept in memory or spilled, it is put together from the kernel's weights."""

    like: Tensor  # on the meta device
    digest: int
    views: Views
    kept: Tensor | None = None
    read_spilled: Callable[[], Tensor] | None = None

    def assembled(self, weights: list[Weight]) -> Tensor:
        tensor = torch.zeros_like(self.like, device="cpu")
        for weight in (each for each in weights if each.name in self.views):
            if (part := to_array(self.views[weight.name](tensor))).shape == weight.shape:
                part[...] = weight.dense()
        return tensor


class WeightStore:
    """The store of a block's original parameters. While the block runs its own code, it caches them."""

    def __init__(self, unpack: Callable[[], list[Weight]], device: torch.device) -> None:
        self.unpack, self.device = unpack, device
        # Held from finding an aliased tensor to making another alias, so that no check drops it between.
        self._lock = threading.RLock()
        self.entries: dict[str, _Entry] = {}
        self.aliased: dict[str, Tensor] = {}
        self.is_caching = False
        self._unpacked: dict[str, Tensor] = {}

    def fill(self, slots: dict[Slot, Views], is_used: Callable[[nn.Module], bool], spill: SpillFile) -> None:
        """Takes a block's parameters. PyTorch goes on computing with those of a module that `is_used`."""
        weights = self.unpack()
        for slot, views in slots.items():
            tensor = slot.tensor.detach()
            entry = _Entry(torch.empty_like(tensor, device="meta"), hash_of(tensor), views)
            if is_used(slot.module) or tensor.ndim == 1:
                entry.kept = tensor.clone()
            elif hash_of(entry.assembled(weights)) != entry.digest:
                entry.read_spilled = spill.write(tensor)
            self.entries[slot.name] = entry

    def is_costly(self, name: str) -> bool:
        return not (self.is_caching or self.entries[name].kept is not None or name in self.aliased)

    def values(self, name: str) -> Tensor:
        """Gives a parameter to be read at once: the result may be the store's own memory."""
        if (found := self.aliased.get(name, self._unpacked.get(name))) is not None:
            return found.detach()
        entry = self.entries[name]
        if entry.kept is not None:
            return entry.kept.detach()
        with torch.inference_mode(False), torch._C._DisableFuncTorch(), _disable_current_modes():
            flat = entry.read_spilled() if entry.read_spilled else entry.assembled(self.unpack())
            is_laid_out = flat.stride() == entry.like.stride() and flat.device == self.device
            found = flat if is_laid_out else torch.empty_like(entry.like, device=self.device).copy_(flat)
        if self.is_caching:
            self._unpacked[name] = found
        return found

    def alias(self, name: str) -> Tensor:
        """Gives memory that is the parameter: what is written to it, the model computes with."""
        with self._lock, torch.inference_mode(False):
            if name not in self.aliased:
                is_own = self.entries[name].kept is not None or self.is_caching
                self.aliased[name] = self.values(name).clone() if is_own else self.values(name)
            return self.aliased[name].detach()

    def check_aliases(self) -> str | None:
        """Says which parameter was written to, and forgets the unchanged ones that nothing holds."""
        with self._lock, _disable_current_modes():
            for name, tensor in list(self.aliased.items()):
                # Asked first, as a holder may write and then let go.
                is_held = is_shared(tensor) or is_foreign(tensor)
                if hash_of(tensor) != self.entries[name].digest:
                    return f"{name} was written to"
                if not is_held:
                    del self.aliased[name]
        return None

    def stop_caching(self) -> None:
        self.is_caching, self._unpacked = False, {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeightStore":
        other = WeightStore(self.unpack, self.device)
        other.entries, other.is_caching = self.entries, self.is_caching
        other.aliased = {name: tensor.detach().clone() for name, tensor in self.aliased.items()}
        return other
