"""Chooses the GELU form and each matmul's number format."""

from collections.abc import Iterator
from dataclasses import dataclass

from ffncc.check import Reference
from ffncc.ir import Graph
from ffncc.options import Options
from ffncc.passes import pipeline
from ffncc.passes.driver import Step, run_passes
from ffncc.report import Trial


@dataclass(frozen=True)
class Plan:
    """A graph that is ready for a backend, how it came about, and the inputs to check it on."""

    steps: list[Step]
    reference: Reference
    trials: list[Trial]
    notes: list[str]

    @property
    def graph(self) -> Graph:
        return self.steps[-1].graph


def plans(graph: Graph, options: Options, portable: bool = False) -> Iterator[Plan]:
    yield Plan(run_passes(graph, pipeline()), Reference(graph), [], [])
