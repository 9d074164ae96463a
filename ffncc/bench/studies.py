"""The studies of `ffncc bench --study`. Each measures one thing, on a default block."""

import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ffncc
from ffncc.bench.blocks import Method, gaussian_inputs, race, routes, with_sample
from ffncc.bench.contenders import OURS, PEERS, TRANSFORMERS, lineup
from ffncc.bench.race import Contender
from ffncc.bench.results import Findings
from ffncc.bench.stopwatch import timed_compile
from ffncc.bench.suite import SUITE, BlockSource, shape_block
from ffncc.bench.table import Table
from ffncc.bench.variants import variant
from ffncc.bench.worker import Worker
from ffncc.ir import Graph
from ffncc.support.errors import InputError
from ffncc.support.units import format_bytes, format_seconds

_GPT3 = {
    "d_model": 12288,
    "d_ff": 49152,
    "activation": "gelu_tanh",
    "residual": True,
    "norm": {"kind": "layer", "position": "pre", "eps": 1e-5},
    "weights": "random",
}
_MIXTURE = {
    "d_model": 1024,
    "d_ff": 512,
    "activation": "swiglu",
    "bias": False,
    "experts": {"count": 64, "top_k": 8, "score": "softmax", "normalize": True},
    "weights": "random",
}


@dataclass(frozen=True)
class StudyRequest:
    """The command's options for a study. If `blocks` or `tokens` is empty, the study uses its own."""

    blocks: Sequence[BlockSource]
    tokens: Sequence[int]
    settings: dict[str, Any]
    method: Method
    baseline: Path | None = None

    def race(
        self, blocks: Sequence[BlockSource], tokens: Sequence[int], others: Sequence[Contender]
    ) -> Findings:
        contenders = [*lineup(self.settings, (), self.baseline), *others]
        return race(self.blocks or blocks, self.tokens or tokens, contenders, self.method)

    def ours(self, name: str, **changes: Any) -> Contender:
        return Contender(name, OURS, options=self.settings | {"tune": 0}, **changes)


def threads(request: StudyRequest) -> Findings:
    """The gain of all the threads over one."""
    return request.race(list(map(shape_block, SUITE)), [1024], [request.ours("ffncc-1-thread", threads=1)])


def overhead(request: StudyRequest) -> Findings:
    """The cost of a call, on a block too small for its arithmetic to matter."""
    return request.race([shape_block("relu:8x16")], [1], [PEERS["ort"]])


def experts(request: StudyRequest) -> Findings:
    """A mixture against transformers, and against a dense block as wide as one token's experts together."""
    dense = request.ours("ffncc-dense", role="shown", block=_dense_equal)
    return request.race([BlockSource("64-experts", _MIXTURE)], [1, 128, 1024], [*TRANSFORMERS, dense])


def _dense_equal(graph: Graph) -> Graph:
    if not routes(graph):
        raise InputError(f"{graph.name}: has no experts; give this study a mixture, or no block")
    down = [matmul for matmul in graph.matmuls if matmul.route][-1]
    assert down.route
    sizes = {"d_model": graph.d_model, "d_ff": down.x.width * down.route.width, "dtype": down.w.storage}
    return BlockSource("dense", _MIXTURE | sizes | {"experts": None}).graph()


def memory(request: StudyRequest) -> Findings:
    """A process's peak memory as it loads, compiles, runs and exports a block."""
    rows = []
    for block in request.blocks or [BlockSource("gpt-3", _GPT3)]:
        with tempfile.TemporaryDirectory() as folder, Worker(request.method.threads) as worker:
            rows += worker.evaluate(_peaks, block, request.settings, Path(folder, "block.onnx"))
    figures = [
        {"block": row["block"], "step": row["step"], "time": format_seconds(row["seconds"])}
        | {"peak": format_bytes(row["peak_bytes"]), "over weights": f"{row['times_weights']:.2f}"}
        for row in rows
    ]
    return Findings({"steps": rows}, [Table.of("Peak memory so far", figures)])


def _peaks(block: BlockSource, settings: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []

    def step(name: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = work()
        status = Path("/proc/self/status").read_text()  # ru_maxrss would count the parent's peak too.
        peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
        rows.append({"step": name, "seconds": time.perf_counter() - start, "peak_bytes": peak})
        return result

    graph = step("load", block.graph)
    compiled = step("compile", lambda: ffncc.compile(graph, **settings))
    step("run", lambda: compiled(*gaussian_inputs(graph, 128, seed=1)))
    step("export", lambda: ffncc.export_onnx(graph, path))
    weights = sum(weight.nbytes for weight in graph.weights)
    return [{"block": graph.name, **row, "times_weights": row["peak_bytes"] / weights} for row in rows]


def compile_times(request: StudyRequest) -> Findings:
    """Times compiles in new processes, with an empty cache and then a warm one. Imports count."""
    runs, figures = [], []
    for block in request.blocks or [shape_block("bert")]:
        graph = block.graph()
        layers = [pickle.dumps((variant(graph, n), with_sample(request.settings, graph))) for n in (0, 1)]
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("empty", "warm"):
                with Worker(request.method.threads, {"FFNCC_CACHE_DIR": folder}) as worker:
                    first, then = (worker.evaluate(timed_compile, layer) for layer in layers)
                row = {"block": graph.name, "cache": cache}
                runs.append(row | {"first_seconds": first, "next_seconds": then})
                times = {"first layer": format_seconds(first), "next layer": format_seconds(then)}
                figures.append(row | times)
    return Findings({"runs": runs}, [Table.of("Time to compile", figures)])


STUDIES = {
    "threads": threads,
    "overhead": overhead,
    "experts": experts,
    "memory": memory,
    "compile": compile_times,
}
