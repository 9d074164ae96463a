"""Results as JSON that any reader accepts."""

import json
import math
from pathlib import Path
from typing import Any

from ffncc.support.files import atomic_write


def json_text(data: Any) -> str:
    """Formats `data`, with null for NaN and infinity, which JSON lacks."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=2)


def write_json(path: Path, data: Any) -> None:
    with atomic_write(path) as file:
        file.write(json_text(data).encode() + b"\n")
