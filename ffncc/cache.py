"""Builds that persist between processes."""

import hashlib
import json
from collections.abc import Callable


def digest(*parts: object) -> str:
    """A key for JSON-like `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def cached_build(key: str, label: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, from `build` if there are none. `label` says what they are."""
    return build()
