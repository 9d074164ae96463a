"""Writing a lowered block to disk, in a folder from which the caller moves it into place."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
from ffncc_backends.onnx.builder import Piece
from ffncc_backends.onnx.lower import Lowered, refer_to

# Protobuf cannot read a message of 2 GiB, and the nodes need room beside the weights.
MAX_INLINE_BYTES = 2_000_000_000

# Runtimes map a tensor in place of copying it only if it starts on a page.
_PAGE = 4096
# A runtime needs no data file to look at a tensor that is smaller than this.
_SMALL_BYTES = 1024
_DIGEST_DIGITS = 16


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _inline(tensor: onnx.TensorProto, piece: Piece) -> None:
    tensor.raw_data = piece.array.tobytes()


def write_model(lowered: Lowered, path: Path) -> None:
    """Write the model, and a data file beside it if the weights do not fit inside."""
    fits = sum(piece.array.nbytes for piece in lowered.pieces.values()) <= MAX_INLINE_BYTES
    model = lowered.model(_inline) if fits else _write_data(lowered, path)
    with _durable(path) as file:
        file.write(model.SerializeToString())


def _write_data(lowered: Lowered, path: Path) -> onnx.ModelProto:
    """The file is named for its contents, so a new one never changes what an earlier model reads."""
    unnamed, digest = path.with_name(f"{path.name}.data"), hashlib.sha256()
    extents: list[tuple[onnx.TensorProto, int, int]] = []
    with _durable(unnamed) as file:

        def stream(tensor: onnx.TensorProto, piece: Piece) -> None:
            if piece.array.nbytes < _SMALL_BYTES:
                _inline(tensor, piece)
                return
            extents.append((tensor, file.seek(-file.tell() % _PAGE, os.SEEK_CUR), piece.array.nbytes))
            for chunk in piece.chunks():
                file.write(chunk)
                digest.update(chunk)
            digest.update(str(file.tell()).encode())

        model = lowered.model(stream)
    data = unnamed.replace(path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGEST_DIGITS]}.data"))
    for tensor, offset, length in extents:
        refer_to(tensor, data.name, offset, length)
    return model


def data_files(path: Path) -> list[Path]:
    """The data files that exports to `path` have left beside it."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGEST_DIGITS}}}\.data")
    return [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
