"""A compiled block as one versioned, checksummed file."""

from ffncc.artifact.load import load_compiled

__all__ = ["load_compiled"]
