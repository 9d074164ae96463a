"""The values of one block's parameters, once its kernel has the only copy in memory.

Memory that someone else can write to is a loan: a state dict, an array, or an alias from before the block was
compiled. PyTorch tells nobody of a write through `.data` or NumPy, so each call compares the loans with
their digests, until nothing else refers to them.
"""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ffncc.ir import Array, Weight
from ffncc.pytorch.memory import is_foreign, is_shared
from ffncc.pytorch.weights import Part, View, bytes_of, hash_of, to_array
from ffncc.support.errors import UnsupportedError


class Spill:
    """A nameless temporary file, for the originals that no kernel can give back."""

    @cached_property
    def _file(self) -> Any:
        return tempfile.TemporaryFile()

    @cached_property
    def _map(self) -> Array:
        return np.memmap(self._file, np.uint8, "r")

    def write(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Gives the function that reads it back. All writes come before the first read."""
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

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()


@dataclass(frozen=True)
class _Entry:
    """A parameter comes from the kernel's weights by `views`, unless it has a `source`."""

    like: Tensor  # on the meta device
    digest: int
    views: dict[str, View]
    source: Callable[[], Tensor] | None = None
    is_kept: bool = False  # in memory, so that reading it costs nothing


class Vault:
    """While it `is_open`, the block runs its own code, so what is unpacked stays."""

    def __init__(self, unpack: Callable[[], list[Weight]], device: torch.device) -> None:
        self.unpack, self.device = unpack, device
        # Held from finding an aliased tensor to making another alias, so that no check drops it between.
        self._lock = threading.RLock()
        self.entries: dict[str, _Entry] = {}
        self.loans: dict[str, Tensor] = {}
        self.is_open = False
        self._unpacked: dict[str, Tensor] = {}

    def fill(self, parameters: dict[str, tuple[Tensor, list[Part], bool]], spill: Spill) -> None:
        """Each name has a tensor, its parts, and whether PyTorch goes on computing with it."""
        weights = self.unpack()
        for name, (tensor, parts, keep) in parameters.items():
            like, views = torch.empty_like(tensor, device="meta"), {part.name: part.view for part in parts}
            entry = partial(_Entry, like, digest := hash_of(tensor), views)
            if keep or tensor.ndim == 1:
                self.entries[name] = entry(tensor.clone().detach, True)
            elif hash_of(_assembled(like, views, weights)) == digest:
                self.entries[name] = entry()
            else:
                self.entries[name] = entry(spill.write(tensor))

    def is_costly(self, name: str) -> bool:
        return not (self.is_open or self.entries[name].is_kept or name in self.loans)

    def values(self, name: str) -> Tensor:
        """For reading at once: the result may be the vault's own memory."""
        if (found := self.loans.get(name, self._unpacked.get(name))) is not None:
            return found.detach()
        entry = self.entries[name]
        if entry.is_kept and entry.source:
            return entry.source()
        with torch.inference_mode(False), torch._C._DisableFuncTorch(), _disable_current_modes():
            flat = entry.source() if entry.source else _assembled(entry.like, entry.views, self.unpack())
            is_laid_out = flat.stride() == entry.like.stride() and flat.device == self.device
            found = flat if is_laid_out else torch.empty_like(entry.like, device=self.device).copy_(flat)
        if self.is_open:
            self._unpacked[name] = found
        return found

    def lend(self, name: str) -> Tensor:
        """Memory that is the parameter: what is written to it, the model computes with."""
        with self._lock, torch.inference_mode(False):
            if name not in self.loans:
                is_own = self.entries[name].is_kept or self.is_open
                self.loans[name] = self.values(name).clone() if is_own else self.values(name)
            return self.loans[name].detach()

    def audit(self) -> str | None:
        """Ends the loans that came back unchanged, and says which one was written to."""
        with self._lock, _disable_current_modes():
            for name, tensor in list(self.loans.items()):
                # Asked first, as a holder may write and then let go.
                is_out = is_shared(tensor) or is_foreign(tensor)
                if hash_of(tensor) != self.entries[name].digest:
                    return f"{name} was written to"
                if not is_out:
                    del self.loans[name]
        return None

    def close(self) -> None:
        self.is_open, self._unpacked = False, {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Vault":
        other = Vault(self.unpack, self.device)
        other.entries, other.is_open = self.entries, self.is_open
        other.loans = {name: tensor.detach().clone() for name, tensor in self.loans.items()}
        return other


def _assembled(like: Tensor, views: dict[str, View], weights: list[Weight]) -> Tensor:
    tensor = torch.zeros_like(like, device="cpu")
    for weight in weights:
        if weight.name in views and (part := to_array(views[weight.name](tensor))).shape == weight.shape:
            part[...] = weight.dense()
    return tensor
