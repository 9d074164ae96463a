"""Writing a lowered block or model to disk, in a folder from which the caller moves it into place."""

import hashlib
import os
import re
from pathlib import Path

from ffncc.ir.weights import SLAB_SIZE
from ffncc.support.files import contains
from ffncc_backends.onnx.lower import Lowered

# Protobuf cannot read a message of 2 GiB, and the nodes need room beside the weights.
MAX_INLINE_BYTES = 2_000_000_000

# Runtimes map a tensor in place of copying it only if it starts on a page.
_PAGE = 4096
# A runtime needs no data file to look at a tensor that is smaller than this.
_SMALL_BYTES = 1024
_DIGEST_DIGITS = 16


def write_model(lowered: Lowered, path: Path) -> None:
    """Write the model, and a data file beside it if the weights do not fit inside."""
    if sum(piece.array.nbytes for piece in lowered.pieces.values()) > MAX_INLINE_BYTES:
        _write_data(lowered, path)
    path.write_bytes(lowered.to_bytes())


def _write_data(lowered: Lowered, path: Path) -> None:
    """Writes the data file, named for its contents so that it never changes what an earlier model reads."""
    unnamed, digest, offsets = path.with_name(f"{path.name}.data"), hashlib.sha256(), {}
    with unnamed.open("wb") as file:
        for name, piece in lowered.pieces.items():
            if (array := piece.array).nbytes < _SMALL_BYTES:
                continue
            offsets[name] = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
            rows = max(1, SLAB_SIZE // array[0].size)
            for row in range(0, len(array), rows):
                file.write(slab := array[row : row + rows].tobytes())
                digest.update(slab)
            digest.update(str(file.tell()).encode())
    data = unnamed.replace(path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGEST_DIGITS]}.data"))
    for name, offset in offsets.items():
        lowered.keep_apart(name, data.name, offset)


def data_files(path: Path) -> list[Path]:
    """The data files of the export at `path`. Others of such a name belong to exports that were renamed."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGEST_DIGITS}}}\.data")
    named = (file for file in path.parent.iterdir() if pattern.fullmatch(file.name))
    return [file for file in named if contains(path, re.escape(os.fsencode(file.name)))]
