"""The list of passes. Each takes a graph, and gives one with the same meaning within the tolerance."""

from collections.abc import Sequence

from ffncc.passes.collapse import collapse, drop_identity
from ffncc.passes.driver import Pass
from ffncc.passes.fuse import fuse
from ffncc.passes.gelu import choose_gelu
from ffncc.passes.migrations import spell_out_bytes, ungroup
from ffncc.passes.narrow import narrow_weights
from ffncc.passes.quantize import Rounding, quantize
from ffncc.passes.split import split_matmuls

_NARROW = Pass("narrow weights", narrow_weights)

# These settle which matmuls there are and what they cost, so they run once, before the planner looks at any.
SIMPLIFY = (
    Pass.of_rule("drop identities", drop_identity),
    Pass.of_rule("spell out groups", ungroup),
    Pass("split matmuls", split_matmuls),
    Pass.of_rule("collapse linear maps", collapse),
    _NARROW,
)
SPELL_OUT_BYTES = Pass.of_rule("spell out bytes", spell_out_bytes)  # for a backend that lacks `BYTES`
FINISH = (Pass("fuse", fuse),)


def approximate(gelu: str, gelu_budget: float, roundings: Sequence[Rounding]) -> tuple[Pass, ...]:
    """The passes that carry out one plan. Its guard, if it has one, comes between them and `FINISH`."""
    return Pass.of_rule("choose GELU", choose_gelu(gelu, gelu_budget)), Pass("quantize", quantize(roundings))


def pipeline(
    gelu: str = "auto", gelu_budget: float = 0, roundings: Sequence[Rounding] = ()
) -> tuple[Pass, ...]:
    """A whole plan that has no guard. By default it is the plan that loses nothing."""
    return (*approximate(gelu, gelu_budget, roundings), _NARROW, *FINISH)
