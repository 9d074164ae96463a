"""Finds out whether something else can write to a tensor's memory."""

import ctypes
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

_MAPS = Path("/proc/self/maps")
ALIAS_WARNING = (
    "something else, such as a state dict or a NumPy array, shares the memory of %s. Each call reads such "
    "weights to see if they changed, which is slow. Delete the alias, or make the parameter from a clone"
)
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts the tensors that use a tensor's storage, and the references to the storage itself."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_ALONE = _holders(torch.empty(1, device="cpu"))


def is_shared(tensor: torch.Tensor) -> bool:
    return _holders(tensor) != _ALONE


def _deleter(storage: torch.UntypedStorage) -> int | None:
    """Finds the function that frees a storage, which tells who made it. Python has no other way to ask.

    c10::StorageImpl holds it right after the data pointer. Under another layout this gives a word that
    differs for each storage, so that all of them count as foreign.
    """
    words: list[int | None] = list((ctypes.c_void_p * 8).from_address(storage._cdata))
    return words[words.index(storage.data_ptr()) + 1] if storage.data_ptr() in words[:-1] else storage._cdata


_OWN = _deleter(torch.empty(8, device="cpu").untyped_storage())
_SLICE = _deleter(torch.empty(8, device="cpu").untyped_storage()[:4])


def is_foreign(tensor: torch.Tensor) -> bool:
    """Says whether a tensor's memory has an owner that PyTorch cannot count: an array, buffer or process."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return True
    is_own = storage.resizable() or is_copy_on_write(tensor) or _deleter(storage) == _OWN
    return not (is_own or is_from_checkpoint(tensor))


def have_aliases(tensors: Sequence[torch.Tensor], older: Sequence[object]) -> list[bool]:
    """Says of each tensor whether Python can write to its memory through anything but `tensors`.

    A storage's use count includes the views that an autograd graph saved, which nobody writes to. Only a scan
    of Python's objects tells them from aliases, so that is done, once, if a count is raised. An array or a
    DLPack capsule keeps a tensor alive, and so is found. If `gc.freeze` hides one of `older`, which are
    older than any alias, it may hide aliases too.
    """
    if not any(is_used := list(map(is_shared, tensors))):
        return is_used
    is_held = [_holders(tensor)[1] > _ALONE[1] for tensor in tensors]
    everything = gc.get_objects()
    if set(map(id, older)).difference(map(id, everything)):
        return is_used
    known = set(map(id, tensors))
    users: dict[int, list[torch.Tensor]] = {}
    for each in everything:
        if issubclass(type(each), torch.Tensor) and id(each) not in known and torch._C._has_storage(each):
            users.setdefault(_storage_id(each), []).append(each)

    def has_alias(tensor: torch.Tensor) -> bool:
        ours = _span(tensor)
        others = map(_span, users.get(_storage_id(tensor), ()))
        return any(span.start < ours.stop and ours.start < span.stop for span in others)

    return [held or has_alias(tensor) for tensor, held in zip(tensors, is_held, strict=True)]


def _span(tensor: torch.Tensor) -> range:
    """Gives the bytes of a tensor's storage from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return range(first * tensor.itemsize, (first + last + 1) * tensor.itemsize)


def is_from_checkpoint(tensor: torch.Tensor) -> bool:
    """Says whether a tensor lies in a privately mapped file, as after safetensors or `torch.load`."""
    storage = tensor.untyped_storage()
    if storage.resizable() or is_copy_on_write(tensor) or _deleter(storage) != _SLICE or not _MAPS.exists():
        return False
    for line in _MAPS.read_bytes().splitlines():
        span, rights, _, _, inode = line.split()[:5]
        if int(span.split(b"-")[0], 16) <= tensor.data_ptr() < int(span.split(b"-")[1], 16):
            return rights.endswith(b"p") and int(inode) > 0
    return False
