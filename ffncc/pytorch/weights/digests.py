"""Digests of the weights that stay PyTorch's, cached until something writes to them.

A version counter misses writes through `.data`. But PyTorch takes a storage out of copy-on-write mode before
it lets anything write there, by whatever route. So a storage that nothing else refers to is put in that mode,
and keeps its digest. No copy is ever made, since no second owner is kept.
"""

import threading
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ffncc.pytorch.weights.aliases import is_copy_on_write, is_from_checkpoint, is_shared
from ffncc.pytorch.weights.pages import unmap_file_pages
from ffncc.pytorch.weights.parameters import hash_of

Digest = tuple[int, object]  # of the values, with their layout

_DIGEST, _EARLIER = "_ffncc_digest", "_ffncc_earlier"
_LOCK = threading.Lock()


def digest_of(tensor: Tensor) -> Digest:
    """Gives a tensor's digest. While something else can write to its memory, this reads it all each time."""
    return cached_digest(tensor) or _read(tensor)


def cached_digest(tensor: Tensor) -> Digest | None:
    layout, digest = vars(tensor.untyped_storage()).get(_DIGEST, (None, None))
    return digest if layout == _layout(tensor) and is_copy_on_write(tensor) else None


def _layout(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _read(tensor: Tensor) -> Digest:
    with _LOCK, _disable_current_modes(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        vars(tensor.untyped_storage()).pop(_DIGEST, None)
        digest = hash_of(tensor), (tensor.shape, tensor.dtype)
        if not (is_shared(tensor) or tensor.is_shared()):  # type: ignore[no-untyped-call]
            if is_from_checkpoint(tensor):
                _move_to_the_heap(tensor)
            with suppress(RuntimeError):  # The memory is not PyTorch's, so its owner may write to it.
                torch._lazy_clone(tensor)
                vars(tensor.untyped_storage())[_DIGEST] = _layout(tensor), digest
        return digest


def _move_to_the_heap(tensor: Tensor) -> None:
    """Copies a tensor out of a mapping, which cannot be copy-on-write. The mapping stays for any reader."""
    earlier = tensor.detach()
    tensor.data = earlier.clone()
    unmap_file_pages([earlier])
    vars(tensor.untyped_storage())[_EARLIER] = earlier
