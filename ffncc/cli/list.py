"""The command `ffncc list`, which shows a model's feed-forward blocks."""

import warnings
from dataclasses import asdict, replace
from itertools import groupby
from typing import TYPE_CHECKING

from ffncc.cli.arguments import Json, Revision, Source, Stack, print_json

if TYPE_CHECKING:
    from ffncc.frontends.listing import ListedBlock

_HEADINGS = ("stack", "layers", "size", "activation", "form", "weights each")


def command(source: Source, stack: Stack = None, revision: Revision = None, json: Json = False) -> None:
    """Show a model's feed-forward blocks, with their form and size."""
    from ffncc.frontends.listing import list_blocks

    entries, refusals = list_blocks(source, stack, revision)
    for refusal in refusals:
        warnings.warn(str(refusal), stacklevel=1)
    if json:
        print_json({"source": source, "blocks": [asdict(entry) for entry in entries]})
        return
    # A layer's distance from its place in the list changes at a gap, so no run spans one.
    runs = groupby(enumerate(entries), lambda at: replace(at[1], layer=(at[1].layer or 0) - at[0]))
    rows = [_HEADINGS, *(_row([entry for _, entry in run]) for _, run in runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(alike: "list[ListedBlock]") -> tuple[str, ...]:
    first, last = alike[0], alike[-1]
    layers = "-" if first.layer is None else str(first.layer)
    experts = f", {first.top_k} of {first.experts} experts" if first.experts else ""
    return (
        first.stack or "-",
        layers if first is last else f"{layers}-{last.layer}",
        f"{first.d_model} -> {first.d_ff}{experts}",
        f"gated {first.activation}" if first.gated else first.activation,
        first.form,
        f"{first.parameters:,}",
    )
