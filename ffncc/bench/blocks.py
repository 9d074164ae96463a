"""Racing blocks on the CPU: each contender holds a stack of one block's layers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ffncc.bench.contenders import OUR_FLOAT32
from ffncc.bench.race import Contender, WarmContender, race_cell
from ffncc.bench.results import Cell, Findings, RaceResults, Verdict
from ffncc.bench.suite import BlockSource
from ffncc.bench.worker import ContenderWorker
from ffncc.compiler.check import Reference
from ffncc.compiler.roofline import Roofline
from ffncc.ir import Array, Graph, Route
from ffncc.support.options import DEFAULT_TOLERANCE
from ffncc.support.progress import progress_bar

_SAMPLE_TOKENS = 512
_CHECKED_TOKENS = 64
# A smaller block would need thousands of layers, and a model made of it would fit in cache anyway.
_LEAST_STACKED_PARAMETERS = 1 << 18
_VISITS_PER_EXPERT = 4  # With few tokens, a mixture needs several batches to reach most of its weights.


@dataclass(frozen=True)
class Method:
    """The settings of a race: threads, the size of a stack, and the number and length of turns."""

    threads: int
    stack_bytes: int
    rounds: int
    turn_seconds: float = 0.1


def race(
    blocks: Sequence[BlockSource],
    token_counts: Sequence[int],
    contenders: Sequence[Contender],
    method: Method,
) -> Findings:
    """Races each block at each token count, loading one at a time. The first contender is the subject."""
    cells: list[Cell] = []
    with progress_bar("Racing", len(blocks) * len(token_counts)) as show:
        for block in blocks:
            show(len(cells), f"{block.name}: building")
            for cell in _cells(block, token_counts, contenders, method):
                cells.append(cell)
                show(len(cells), f"{block.name}: {cell.tokens} tokens")
    results = RaceResults(cells, {"threads": method.threads, "rounds": method.rounds}, about=_about)
    return Findings(results.to_dict(), results.tables(), cells)


def _about(cell: Cell) -> dict[str, str]:
    count, predicted = cell.ours.facts["layers"], cell.ours.facts["predicted"]
    figures = {"layers": str(count) if count > 1 else "1, so in cache if it fits"}
    if OUR_FLOAT32 in cell.roles:
        ratio = cell.ratio(OUR_FLOAT32)
        both = f"{1 / predicted:.2f}, {ratio:.2f}" if predicted and ratio else "-"
        figures["speed-up: predicted, measured"] = both
    return figures


def gaussian_inputs(graph: Graph, tokens: int, seed: int) -> list[Array]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((tokens, width), np.float32) for width in graph.ports.inputs.values()]


def with_sample(settings: dict[str, Any], graph: Graph) -> dict[str, Any]:
    """Adds a sample for a loose tolerance. Its tokens differ from those that are timed and checked."""
    if "sample" in settings or settings.get("tolerance", DEFAULT_TOLERANCE) <= DEFAULT_TOLERANCE:
        return settings
    sample = gaussian_inputs(graph, _SAMPLE_TOKENS, seed=0)
    return settings | {"sample": tuple(sample) if graph.has_residual_input else sample[0]}


def routes(graph: Graph) -> list[Route]:
    return [node for node in graph.nodes if isinstance(node, Route)]


def _cells(
    block: BlockSource, token_counts: Sequence[int], contenders: Sequence[Contender], method: Method
) -> Iterator[Cell]:
    raced, subject = block.graph(), contenders[0]
    graphs = {c.name: graph for c in contenders if (graph := c.block(raced))}
    tolerance = subject.options.get("tolerance", DEFAULT_TOLERANCE)

    def load(name: str) -> ContenderWorker:
        worker, graph = workers[name], graphs[name]
        stack_bytes = method.stack_bytes if graph.parameters >= _LEAST_STACKED_PARAMETERS else 0
        if routes(graph):
            stack_bytes *= 2  # Experts are read in no fixed order, so more of them are still in cache.
        options = with_sample(worker.contender.options, graph)
        worker.load(graph, stack_bytes=stack_bytes, options=options, block=block)
        return worker

    def cell(tokens: int) -> Cell:
        visits = max((_VISITS_PER_EXPERT * r.experts / r.width for r in routes(raced)), default=1)
        batches = [gaussian_inputs(raced, tokens, seed + 1) for seed in range(math.ceil(visits / tokens))]
        rows = slice(0, None, math.ceil(tokens / _CHECKED_TOKENS))
        x, *residual = (array[rows] for array in batches[0])
        reference = cache(lambda graph: Reference(graph, x, *residual))
        roofs: list[Roofline] = []

        def judge(graph: Graph, outputs: Sequence[Array]) -> Verdict:
            found = [reference(graph).measure(y, tolerance) for y in outputs]
            return Verdict(max(each.error for each in found), all(each.ok for each in found))

        def enter(contender: Contender) -> WarmContender | None:
            if not (graph := graphs.get(contender.name)):
                return None
            worker = loads[contender.name].result()
            return worker.enter(method.turn_seconds, partial(judge, graph), batches, rows)

        def measure_limits() -> None:
            roofs.append(workers[subject.name].call("roof", tokens, method.turn_seconds))

        found = race_cell(raced.name, tokens, contenders, enter, method.rounds, measure_limits)
        return dataclasses.replace(found, roof=Roofline.highest(roofs))

    with ExitStack() as cleanup:
        # The tuner takes timings, so it needs the machine to itself.
        pool = ThreadPoolExecutor(1 if subject.options.get("tune") else method.threads)
        cleanup.callback(pool.shutdown, cancel_futures=True)  # It runs after the workers are closed.
        present = (c for c in contenders if c.name in graphs)
        workers = {c.name: cleanup.enter_context(ContenderWorker(c, method.threads)) for c in present}
        loads = {name: pool.submit(load, name) for name in workers}
        loads[subject.name].result()
        wait(loads.values())
        yield from map(cell, token_counts)
