"""Passes: a graph goes in, and a graph with the same meaning within the tolerance comes out."""

from collections.abc import Sequence

from ffncc.passes.collapse import collapse, drop_identity
from ffncc.passes.driver import Pass
from ffncc.passes.fuse import anchor, fuse_epilogue, fuse_prologue
from ffncc.passes.gelu import choose_gelu
from ffncc.passes.narrow import narrow_weights
from ffncc.passes.quantize import Rounding, quantize

# These settle which matmuls there are, so they run once, before the planner looks at any.
SIMPLIFY = (Pass("drop identities", drop_identity), Pass("collapse linear maps", collapse))


def pipeline(
    gelu: str = "auto", gelu_budget: float = 0, roundings: Sequence[Rounding] = ()
) -> tuple[Pass, ...]:
    """The passes that carry out one plan. By default it is the plan that loses nothing."""
    return (
        Pass("choose GELU", choose_gelu(gelu, gelu_budget)),  # While each is still a node of its own.
        Pass("quantize", quantize(roundings)),
        Pass("narrow weights", narrow_weights),  # Before fusion, which pairs only matrices stored alike.
        Pass("fuse epilogues", fuse_epilogue),
        Pass("fuse prologues", fuse_prologue),  # After the gate, so that a norm has one reader left.
        Pass("anchor matmuls", anchor),
    )
