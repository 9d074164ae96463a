"""One self-contained HTML page on what the compiler did to a block or a whole model, and why."""

from ffncc.explain.model_page import explain_model
from ffncc.explain.page import explain

__all__ = ["explain", "explain_model"]
