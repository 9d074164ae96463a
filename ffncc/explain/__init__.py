"""One self-contained HTML page on what the compiler did to a block, and why."""

from ffncc.explain.page import explain

__all__ = ["explain"]
