"""Opens the files that hold weights. That reads only a table of contents, and never runs code."""

import json
import math
import os
import pickle
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import safetensors

from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array
from ffncc.support.errors import Error, InputError, UnsupportedError, needing_memory, reason
from ffncc.support.inputs import protect

# Weights compress about twofold, and heavily pruned ones some tens of times.
MAX_NPZ_RATIO = 100
# An archive that unpacks to less than this is harmless at any ratio.
SMALL_NPZ_BYTES = 64 << 20
SAFE_TORCH = "2.10"  # Before it, a file can get round `weights_only=True`.

_DTYPES: dict[str, npt.DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def safetensors_dtype(code: str) -> np.dtype[Any]:
    """NumPy's type for a safetensors code. One that NumPy lacks is raw bytes, which a block refuses."""
    return np.dtype(_DTYPES.get(code, "V1"))


def is_inside(folder: Path, path: Path) -> bool:
    """Whether `path`, with its links followed, belongs to `folder`."""
    root, target = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    # A snapshot in the hub's cache, CACHE/models--NAME/snapshots/COMMIT, links to blobs elsewhere in CACHE.
    caches = [up.parents[1] for up in root.parents if up.match("models--*/snapshots")]
    return target.is_relative_to(root) or any(
        target.is_relative_to(cache) and "blobs" in target.relative_to(cache).parts for cache in caches
    )


@contextmanager
def reading(path: Path, kind: str, *faults: type[Exception]) -> Iterator[None]:
    """Turns the failures of reading `path` into an error that names it, and protects it from writers."""
    protect(path)
    damage: tuple[type[Exception], ...] = (ValueError, OverflowError, *faults)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file; expected {kind}")
        with needing_memory(f"reading {path}"):
            yield
    except Error:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from error
    except damage as error:
        raise InputError(f"{path} is damaged, cut short or not {kind} ({error})") from error


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    def mapped(dtype: np.dtype[Any], offset: int, shape: tuple[int, ...]) -> Array:
        with reading(path, "a safetensors file"):
            return np.asarray(np.memmap(path, dtype, "r", offset, shape))

    with reading(path, "a safetensors file", safetensors.SafetensorError), path.open("rb") as file:
        size = int.from_bytes(prefix := file.read(8), "little")
        if prefix == b"version ":
            raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        # The library checks the header against the file, but gives neither views nor float8 arrays.
        with safetensors.safe_open(path, "numpy") as checked:
            names = checked.keys()
        header = json.loads(file.read(size))
    tensors = {}
    for name in names:
        dtype, shape = safetensors_dtype(header[name]["dtype"]), tuple(header[name]["shape"])
        offset = 8 + size + header[name]["data_offsets"][0]
        tensors[name] = LazyTensor(name, shape, dtype, partial(mapped, dtype, offset, shape))
    return tensors


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    # NumPy parses an array's header as a Python literal, and lets that parser's errors through.
    faults = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError, tokenize.TokenError)
    with reading(path, "an .npz archive", TypeError, *faults), zipfile.ZipFile(path) as archive:
        yield archive


def open_npz(path: Path) -> dict[str, LazyTensor]:
    def unpacked(member: zipfile.ZipInfo) -> Array:
        with _archive(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    tensors = {}
    with _archive(path) as archive:
        total = sum(member.file_size for member in archive.infolist())
        if total > max(SMALL_NPZ_BYTES, MAX_NPZ_RATIO * path.stat().st_size):
            raise InputError(
                f"{path} unpacks to {total:,} bytes, past the limit of {MAX_NPZ_RATIO} times its size; "
                "save it without compression"
            )
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in tensors:
                raise InputError(f"{path} holds {name!r} twice; keep one")
            tensors[name] = LazyTensor(name, *_npy_header(archive, member), partial(unpacked, member))
    return tensors


def _npy_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], np.dtype[Any]]:
    where = f"{archive.filename}: {member.filename!r}"
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{where} is not compressed as NumPy does it; save it with numpy.savez")
    with archive.open(member) as file:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(f"{where} is a pickled array, which could run code; save plain numbers")
        if dtype.kind == "V":
            raise InputError(f"{where} holds raw bytes, as .npz makes of bfloat16; use .safetensors")
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise InputError(f"{where} is damaged: its size does not fit the shape {shape}")
    return shape, dtype


def open_pickled(path: Path) -> dict[str, LazyTensor]:
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError(
            f"{path} is a pickle, which only torch can read safely; "
            "install torch, or save the model as safetensors"
        ) from error
    if torch.torch_version.TorchVersion(torch.__version__) < SAFE_TORCH:
        raise UnsupportedError(
            f"{path} is a pickle, which could run code in torch {torch.__version__}; "
            f"install torch {SAFE_TORCH} or later, or save the model as safetensors"
        )
    with reading(path, "a PyTorch state dict", Exception):  # Unpickling garbage can raise anything.
        try:
            # Files from before PyTorch 1.6 are not zip archives, and cannot be mapped.
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is a pickle of something other than tensors, and loading it could run code; "
                "save the model as safetensors"
            ) from error
        return {
            str(name): LazyTensor.of(name, value) for name, value in state.items() if torch.is_tensor(value)
        }
