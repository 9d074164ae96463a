"""The hidden folders in which files are written until they are whole, and the clearing of abandoned ones."""

import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Without a lock to tell by. No live writer goes this long without touching its files.
ABANDONED_AFTER_SECONDS = 3600

# Version 0.1.0 gave the first kind of name to lone files, and the second to the folder of an ONNX export.
_NAME = re.compile(r"\.[0-9a-f]{16}\.partial")
_EXPORT_NAME = re.compile(r"\.[0-9a-z_]{8}\.partial")


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A private folder beside `target`. Its lock, a file of its own name, ends when the process does."""
    sweep(target.parent, target.name)
    folder = target.with_name(f".{secrets.token_hex(8)}.partial")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(0o700)
        lock = stack.enter_context((folder / folder.name).open("xb", buffering=0))
        if _take(lock):
            lock.write(b"locked")
        yield folder


def temporary_folder() -> AbstractContextManager[Path]:
    """A private folder in the system's temporary one. If the process is killed, the next call removes it."""
    return staging_folder(Path(tempfile.gettempdir(), "ffncc").absolute())


def sweep(parent: Path, name: str | None = None) -> None:
    """Remove what killed writers left in `parent`. `name` is the file that is about to be written."""
    for path in parent.glob(".*.partial"):
        with suppress(OSError):  # It may be another user's, or be gone by now.
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode) and _is_staging(path, name) and _is_abandoned(path):
                shutil.rmtree(path)
            elif stat.S_ISREG(mode) and _NAME.fullmatch(path.name) and _is_old(path):
                path.unlink()


def _is_staging(folder: Path, name: str | None) -> bool:
    if name and _EXPORT_NAME.fullmatch(folder.name):  # A word can be such a name too.
        export = re.compile(rf"{re.escape(name)}(\.([0-9a-f]{{16}}\.)?data)?")
        return all(export.fullmatch(file.name) for file in folder.iterdir())
    return bool(_NAME.fullmatch(folder.name))


def _is_abandoned(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / folder.name).open("rb+") as lock:
        if lock.read(1):
            return _take(lock)
    return all(map(_is_old, [folder, *folder.iterdir()]))


def _is_old(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > ABANDONED_AFTER_SECONDS


def _take(lock: BinaryIO) -> bool:
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):  # It is held, or this system or file system has no such locks.
        return False
    return True
