"""Writing files. Everything that ffncc writes for a user goes through `writing`, which holds these rules:

- A file takes its place only once it, and all that are written with it, are whole.
- An input (see `inputs`) is never replaced.
- A file whose name the user did not choose replaces only an earlier output of its kind.
- A replaced file keeps its mode and its owner, and a link stays a link.
"""

import filecmp
import mmap
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ffncc.support.errors import InputError, reason
from ffncc.support.inputs import AnyPath, input_at
from ffncc.support.staging import staging_folder


@dataclass(frozen=True)
class Output:
    """A file to write. `named` says that the user chose its name, and not only its folder.

    `signature` is a regular expression found in the bytes of every file of this kind, whichever release
    wrote it. `mode` overrides that of the file that is replaced.
    """

    path: AnyPath
    signature: bytes | None = None
    named: bool = True
    mode: int | None = None

    def check(self) -> Path:
        """Gives the file's real path, or raises if it may not be written. Call it before long work."""
        with _blaming(self.path):
            target = Path(os.path.realpath(self.path))
            if not os.path.lexists(target):
                return target
            if not target.is_file():
                raise InputError(f"{self.path}: cannot write it: it is not a regular file; name one")
            is_earlier = self.signature is not None and contains(target, self.signature)
            if source := input_at(target, is_earlier):
                raise InputError(f"{self.path}: would replace the input {source}; write somewhere else")
            if not (self.named or is_earlier or target.stat().st_size == 0):
                raise InputError(
                    f"{self.path}: would replace a file that ffncc did not write; "
                    "move it, or write somewhere else"
                )
        return target


class Writing:
    """Files that are being written together. They take their places in the order in which they were added."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folders: dict[Path, Path] = {}
        self._files: dict[Output, Path] = {}

    def folder(self, output: Output) -> Path:
        """The private folder in which `output`, and any file that will lie beside it, is written."""
        target = output.check()
        if target.parent not in self._folders:
            with _blaming(output.path):
                self._folders[target.parent] = self._stack.enter_context(staging_folder(target))
        return self._folders[target.parent]

    def add(self, output: Output, staged: Path) -> None:
        """Take a file that was written in `folder`."""
        self._files[output] = staged

    @contextmanager
    def open(self, output: Output) -> Iterator[BinaryIO]:
        staged = self.folder(output) / str(len(self._files))
        self.add(output, staged)
        with _blaming(output.path), staged.open("xb") as file:
            yield file

    def finish(self) -> None:
        moves = {output: _prepare(output, staged) for output, staged in self._files.items()}
        for output, target in moves.items():
            with _blaming(output.path):
                if target:
                    self._files[output].replace(target)


@contextmanager
def writing() -> Iterator[Writing]:
    """Gives a `Writing`, whose files take their places only if the `with` block ends without an error."""
    with ExitStack() as stack:
        yield (files := Writing(stack))
        files.finish()


@contextmanager
def atomic_write(output: Output | AnyPath) -> Iterator[BinaryIO]:
    """Write one file. A plain path is one that the user named."""
    with writing() as files, files.open(output if isinstance(output, Output) else Output(output)) as file:
        yield file


def make_folder(folder: AnyPath) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: cannot make this folder: {reason(error)}") from error
    return Path(folder)


def contains(path: Path, pattern: bytes) -> bool:
    """Whether `path` is a file that can be read, and has the regular expression `pattern` in its bytes."""
    with suppress(OSError, ValueError):  # An empty file cannot be mapped.
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return bool(re.search(pattern, content, re.DOTALL))
    return False


def _prepare(output: Output, staged: Path) -> Path | None:
    """Make `staged` ready to move. Gives where to, or None if the file that is there will do."""
    with _blaming(output.path):
        there = Path(output.path)
        if not output.named and there.is_file() and filecmp.cmp(staged, there, shallow=False):
            return None
        target, mode = output.check(), output.mode
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
        if mode is None and target.exists():
            earlier = target.stat()
            mode = stat.S_IMODE(earlier.st_mode)
            # Windows has no chown, and only root may give files away.
            with suppress(OSError, AttributeError):
                os.chown(staged, -1, earlier.st_gid)
                os.chown(staged, earlier.st_uid, -1)
        if mode is not None:
            staged.chmod(mode)
    return target


@contextmanager
def _blaming(path: AnyPath) -> Iterator[None]:
    if "\0" in os.fspath(path):
        raise InputError(f"path is {path!r}; set it to the name of the file to write")
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {reason(error)}") from error
