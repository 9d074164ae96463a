"""Passes: a graph goes in, and a graph with the same meaning within the tolerance comes out."""

from ffncc.passes.driver import Pass
from ffncc.passes.fuse import anchor, fuse_epilogue, fuse_prologue
from ffncc.passes.narrow import narrow_weights


def pipeline() -> tuple[Pass, ...]:
    return (
        Pass("narrow weights", narrow_weights),  # Before fusion, which pairs only matrices stored alike.
        Pass("fuse epilogues", fuse_epilogue),
        Pass("fuse prologues", fuse_prologue),  # After the gate, so that a norm has one reader left.
        Pass("anchor matmuls", anchor),
    )
