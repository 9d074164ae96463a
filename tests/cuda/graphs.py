"""Graphs as the CUDA backend gets them."""

from ffncc.ir import Format, Precision
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.quantize import Rounding

BFLOAT16 = Precision(Format("bfloat16"), Format("bfloat16"))


def lowered(graph, precision=None):
    """With a `precision`, every matrix but a router's is rounded to it."""
    names = tuple(matmul.w.name for matmul in graph.matmuls if matmul.w.name != "router")
    roundings = (Rounding(names, precision),) if precision else ()
    return run_passes(graph, pipeline("auto", 0, roundings))[-1].graph
