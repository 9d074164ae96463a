"""Makes the hidden folders in which files are written until they are whole, and clears abandoned ones."""

import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Without a lock to tell by. No live writer goes this long without touching its files.
ABANDONED_AFTER_SECONDS = 3600

_NAME = re.compile(r"\.[0-9a-f]{16}\.partial")


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A private folder beside `target`. Its lock, a file of its own name, ends when the process does."""
    sweep(target.parent)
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


def sweep(parent: Path) -> None:
    """Removes the staging folders that killed writers left in `parent`."""
    for path in parent.glob(".*.partial"):
        with suppress(OSError):  # It may be another user's, or a file, or be gone by now.
            if _NAME.fullmatch(path.name) and not path.is_symlink() and _is_abandoned(path):
                shutil.rmtree(path)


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
