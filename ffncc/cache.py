"""Builds and tuning records that persist between processes.

A build is a line with a checksum, a line with a label, and the built bytes. Files are replaced whole,
so a reader needs no lock. Whatever is wrong with the cache, the worst outcome is a rebuild.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ffncc.support.errors import InputError, reason
from ffncc.support.files import Output, atomic_write
from ffncc.support.staging import sweep
from ffncc.support.version import __version__

Kind = Literal["builds", "tuning"]

BUILDS_LIMIT_BYTES = 512 << 20  # Thousands of kernels.
_SUFFIXES: dict[Kind, str] = {"builds": ".ffncc-build", "tuning": ".ffncc.json"}


class CacheWarning(UserWarning):
    """The cache cannot be used. Results are still right, but work will be repeated."""


def digest(*parts: object) -> str:
    """A key for JSON-like `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def directory() -> Path:
    if chosen := os.environ.get("FFNCC_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs  # A saved block runs without it.

    return platformdirs.user_cache_path("ffncc", appauthor=False)


def entry_path(kind: Kind, key: str) -> Path:
    """Gives an entry's file. A build serves one release, and a tuning record outlives releases."""
    return directory() / kind / (digest(__version__ if kind == "builds" else None, key) + _SUFFIXES[kind])


def entries(kind: Kind) -> dict[Path, os.stat_result]:
    """Our own files of one kind, most recently used first. The folder may hold other people's."""
    found = {}
    for path in (directory() / kind).glob("*"):
        with suppress(OSError):  # Another process may be evicting it.
            if re.fullmatch("[0-9a-f]{32}" + re.escape(_SUFFIXES[kind]), path.name):
                found[path] = path.lstat()
    return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime_ns))


def read_entry(path: Path) -> bytes:
    """Reads an entry. It is empty if another user could have written it, since builds are code."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if not hasattr(os, "geteuid") or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022):
            return file.read()
    return b""


def write_entry(path: Path, content: bytes) -> None:
    with atomic_write(Output(path, mode=0o600)) as file:
        file.write(content)


def update(kind: Kind, change: Callable[[], None]) -> None:
    """Make the folder for `kind`, and `change` it. A failure to write there becomes a warning."""
    folder = directory() / kind
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        change()
    except (OSError, InputError) as error:
        warnings.warn(
            f"cannot write to the cache in {folder} ({reason(error.__cause__ or error)}), so later "
            "runs will repeat this work; set FFNCC_CACHE_DIR to a folder that can be written",
            CacheWarning,
            stacklevel=1,
        )


def cached_build(key: str, label: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, from `build` if there are none. `label` says what they are."""
    path = entry_path("builds", key)
    if stored := read_build(path):
        with suppress(OSError):
            os.utime(path)  # Eviction goes by last use.
        return stored[1]
    built = build()
    body = json.dumps(label).encode() + b"\n" + built

    def store() -> None:
        write_entry(path, _checksum(path, body) + b"\n" + body)
        _evict()

    update("builds", store)
    return built


def read_build(path: Path) -> tuple[str, bytes] | None:
    """The label and the built bytes, if the entry is whole."""
    checksum, _, body = read_entry(path).partition(b"\n")
    if checksum != _checksum(path, body):
        return None
    label, _, built = body.partition(b"\n")
    return json.loads(label), built


def clear(kind: Kind) -> int:
    """Remove every entry of one kind, and say how many there were."""
    found = entries(kind)
    try:
        for path in found:
            path.unlink(missing_ok=True)
        sweep(directory() / kind)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot remove it: {reason(error)}") from error
    return len(found)


def _checksum(path: Path, body: bytes) -> bytes:
    # The name is part of it, so that one kernel's file cannot stand in for another's.
    return hashlib.sha256(path.name.encode() + body).hexdigest().encode()


def _evict() -> None:
    total = 0
    for place, (path, status) in enumerate(entries("builds").items()):
        total += status.st_size
        if place and total > BUILDS_LIMIT_BYTES:
            path.unlink(missing_ok=True)
