"""Reads and writes .ffn and .ffnplan files: a prefix, a JSON header, and the sections that it names."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from typing import Any

import numpy as np
import numpy.typing as npt

from ffncc.runtime.memory import Bytes, allocate, spilled_chunks
from ffncc.support.errors import InputError, reason
from ffncc.support.files import Output, atomic_write

FORMAT_VERSION = 3

# The line ends and the ^Z show a file that went through a text-mode copy.
_MAGIC = b"FFN\r\n\x1a\n\0"
SIGNATURE = rb"\A" + _MAGIC
_PREFIX = struct.Struct("<8sII32s")  # magic, version, header bytes, checksum of all that follows
_MAX_HEADER_BYTES = 64 << 20
_ALIGNMENT = 64  # of sections in the file
_CHUNK = 1 << 18  # bytes that are read and summed at once, which stay in L2
_ROW = 4096  # bytes in a row of a chunk's checksum

Header = dict[str, Any]


def checksum(chunks: Iterable[Bytes]) -> bytes:
    """SHA-256 of the sums of each chunk's rows and columns of 64-bit words, and of any bytes left over.

    This is many times as fast as SHA-256 of the bytes, and still finds changed, lost and moved data.
    """
    hashed = hashlib.sha256()
    for chunk in chunks:
        whole = len(chunk) - len(chunk) % _ROW
        words = chunk[:whole].view("<u8").reshape(-1, _ROW // 8)
        for part in (words.sum(axis=1), words.sum(axis=0), chunk[whole:]):
            hashed.update(part.data)
    return hashed.digest()


class Writer:
    """Collects a file's sections, and then writes them after its header."""

    def __init__(self) -> None:
        self._sections: list[Bytes] = []
        self._size = 0

    def add(self, data: bytes | npt.NDArray[Any]) -> list[int]:
        """Adds a section, and gives the [offset, size] by which the header names it."""
        section, offset = np.frombuffer(data, np.uint8), self._size
        self._sections += [section, np.zeros(-len(section) % _ALIGNMENT, np.uint8)]
        self._size += len(section) + len(self._sections[-1])
        return [offset, len(section)]

    def write(self, path: str | os.PathLike[str], header: Header) -> None:
        with atomic_write(Output(path, SIGNATURE)) as file:
            file.writelines(self.parts(header))

    def parts(self, header: Header) -> list[memoryview]:
        """The file's bytes, in pieces."""
        text = json.dumps(header).encode()
        # The padding comes first, so that a wrong length shows.
        text = b" " * (-(_PREFIX.size + len(text)) % _ALIGNMENT) + text
        parts = [np.frombuffer(text, np.uint8), *self._sections]
        prefix = _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(text), checksum(_rechunked(parts)))
        return [memoryview(prefix), *(part.data for part in parts)]


def _rechunked(parts: Iterable[Bytes]) -> Iterator[Bytes]:
    chunk, filled = np.empty(_CHUNK, np.uint8), 0
    for part in parts:
        while len(part):
            taken, part = part[: _CHUNK - filled], part[_CHUNK - filled :]
            chunk[filled : filled + len(taken)] = taken
            if not (filled := (filled + len(taken)) % _CHUNK):
                yield chunk
    if filled:
        yield chunk[:filled]


class Reader:
    """Reads the header and sections of a file whose checksum is right. `reading` makes one.

    Sections are copied and never mapped, so overwriting the file cannot change what was loaded from it.
    """

    def __init__(self, path: str | os.PathLike[str], file: FileIO) -> None:
        self.path, self._file = path, file
        prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise InputError(f"{path}: is not a saved block; make one with `ffncc compile -o`")
        _, self.version, header_bytes, expected = _PREFIX.unpack(prefix)
        if not 1 <= self.version <= FORMAT_VERSION:
            raise InputError(
                f"{path}: has format version {self.version}, and this ffncc reads up to "
                f"version {FORMAT_VERSION}; upgrade ffncc, or if the file is damaged copy it again"
            )
        self._start, self._size = _PREFIX.size, size - _PREFIX.size
        if self.version < 3:
            found = hashlib.file_digest(file, "sha256").digest()
        else:
            found = checksum(self._chunks([0, self._size]))
        if header_bytes > _MAX_HEADER_BYTES or found != expected:
            raise InputError(
                f"{path}: is damaged or cut short (its checksum is wrong); copy or save it again"
            )
        self.header: Header = json.loads(self.section([0, header_bytes]).tobytes())
        self._start, self._size = self._start + header_bytes, self._size - header_bytes

    def section(self, where: list[int]) -> Bytes:
        """A copy of a section."""
        return self._read(np.empty(self._seek(where), np.uint8))

    def weights(self, where: list[int]) -> Bytes:
        """A copy of a section in aligned huge pages, where a kernel can read it."""
        return self._read(allocate(self._seek(where)))

    def cold_weights(self, where: list[int]) -> Bytes:
        """A copy of a section that takes memory only while a kernel reads it."""
        return spilled_chunks(self._seek(where), lambda: self._chunks(where))

    def _seek(self, where: list[int]) -> int:
        offset, size = where
        if not 0 <= offset <= offset + size <= self._size:
            raise ValueError("a section lies outside the file")
        self._file.seek(self._start + offset)
        return size

    def _chunks(self, where: list[int]) -> Iterator[Bytes]:
        chunk = np.empty(_CHUNK, np.uint8)
        for left in range(self._seek(where), 0, -_CHUNK):
            yield self._read(chunk[:left])

    def _read(self, memory: Bytes) -> Bytes:
        rest = memory.data
        while len(rest):
            if not (count := self._file.readinto(rest)):
                raise _changed(self.path)
            rest = rest[count:]
        return memory


def _changed(path: str | os.PathLike[str]) -> InputError:
    return InputError(f"{path}: was overwritten while it was being read; load it again")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Opens a file. A header that makes no sense, wherever the caller finds that out, is one clear error."""
    try:
        with FileIO(path) as file:
            before = os.fstat(file.fileno()).st_mtime_ns
            yield Reader(path, file)
            if os.fstat(file.fileno()).st_mtime_ns != before:
                raise _changed(path)
    except InputError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise InputError(f"{path}: is damaged ({error}); copy or save it again") from error
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {reason(error)}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged ({error!r} in its header); copy or save it again") from error
