"""Keeps track of the files that ffncc has read, and their companions, so that no writer replaces them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

AnyPath = str | os.PathLike[str]
_Identity = tuple[int, int, int, int]


@dataclass(frozen=True)
class _Inputs:
    """The name of each file that a program, or one command, has read."""

    is_command: bool
    names: dict[_Identity, str] = field(default_factory=dict)


# This is the process's own state: a file that one call read must be safe from any later call that writes,
# in any thread, and the two share no object. A command adds a scope of its own.
_scopes = [_Inputs(is_command=False)]


def _identity(path: AnyPath) -> _Identity:
    """Identifies a file under every name and link. Size and time count, as inode numbers are reused."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def protect(*paths: AnyPath) -> None:
    """Marks files as inputs. Every reader calls this, most through `frontends.formats.reading`."""
    for path in paths:
        with suppress(OSError, ValueError):  # What cannot be found cannot be lost.
            _scopes[-1].names.setdefault(_identity(path), os.fspath(path))


def release(path: AnyPath) -> None:
    """Unmarks an input, for a command whose purpose is to rewrite it."""
    with suppress(OSError, ValueError):
        _scopes[-1].names.pop(_identity(path), None)


def input_at(path: AnyPath, is_earlier_output: bool) -> str | None:
    """The name under which the file at `path` was read, if that forbids replacing it.

    A program may write a file, read it and write it again. A command has no reason to.
    """
    inputs = _scopes[-1]
    return inputs.names.get(_identity(path)) if inputs.is_command or not is_earlier_output else None


@contextmanager
def one_command() -> Iterator[None]:
    """Opens a scope in which the files that are read, and no others, are protected from its writes."""
    _scopes.append(_Inputs(is_command=True))
    try:
        yield
    finally:
        _scopes.pop()
