"""Racing whole models: ffncc in PyTorch and in ONNX Runtime, against the same model in other runtimes."""

import dataclasses
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ffncc.bench.contenders import INT8_TOLERANCE
from ffncc.bench.race import Contender, WarmContender, pick, race_cell
from ffncc.bench.results import Cell, Findings, RaceResults, Timings, Verdict
from ffncc.bench.table import Table
from ffncc.bench.worker import ContenderWorker
from ffncc.compiler.check import token_errors
from ffncc.hosts import quality
from ffncc.hosts.budget import HOST_ROUNDING
from ffncc.ir import Array
from ffncc.support.errors import UnsupportedError
from ffncc.support.options import Options
from ffncc.support.units import format_bytes, format_seconds

DEFAULT_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
_TOKENS, _GENERATED_TOKENS, _JUDGED_TOKENS = (16, 128, 1024), 32, 128
_PROMPT_TOKENS = 16
_TURN_SECONDS = 0.5

# A runner's work is a `Workload`; or, for those in `whole_onnx`, an `Export`. Its `warm_up` takes the inputs.
_TORCH, _ONNX = "ffncc.bench.whole_models", "ffncc.bench.whole_onnx"
_IN_PYTORCH = Contender("ffncc", f"{_TORCH}:AcceleratedModule", "subject")
_IN_ONNX_RUNTIME = Contender("ffncc-onnx", f"{_ONNX}:AcceleratedSession", "shown", fresh_cache=True)
# It starts from the plan that the subject saved, and then goes through torch.compile.
_UNDER_DYNAMO = Contender("ffncc-compiled", f"{_TORCH}:AcceleratedAndCompiled", "shown")
_LLAMA_CPP = Contender("llama.cpp", "ffncc.bench.peers.llama_cpp:LlamaCpp", "shown")
_EAGER = Contender("torch", f"{_TORCH}:Eager")
_FLOAT32 = (
    _EAGER,
    Contender("torch-compile", f"{_TORCH}:TorchCompiled"),
    Contender("ort", f"{_ONNX}:OnnxRuntime"),
    Contender("ort-optimized", f"{_ONNX}:OnnxRuntime", form="optimized"),
    Contender("openvino", f"{_ONNX}:OpenVino"),
)
_INT8 = (
    Contender("ort-int8", f"{_ONNX}:OnnxRuntime", form="int8"),
    Contender("ort-optimized-int8", f"{_ONNX}:OnnxRuntime", form="optimized int8"),
)
PEERS = (*_FLOAT32, *_INT8, _LLAMA_CPP)
_FOR_ONE_SHAPE = {_IN_ONNX_RUNTIME.name, *(peer.name for peer in (*_FLOAT32, *_INT8) if peer is not _EAGER)}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its task: forward passes or, if it `generates`, greedy decoding of `tokens`."""

    source: str
    tokens: int = 0
    generates: bool = False


def race(
    sources: Sequence[str],
    token_counts: Sequence[int],
    settings: dict[str, Any],
    names: Sequence[str] | None,
    baseline: Path | None,
    threads: int,
    rounds: int,
) -> Findings:
    """A forward pass for each model and token count, and for a language model its generation too."""
    tolerance, peers = Options.parse(settings).tolerance, _peers(settings, names)
    forward, generated, races, start_ups = [], [], [], []
    for source in sources:
        with tempfile.TemporaryDirectory() as cache:
            ours = dataclasses.replace(_IN_PYTORCH, options=settings, environment={"FFNCC_CACHE_DIR": cache})
            under_dynamo = dataclasses.replace(_UNDER_DYNAMO, options=settings, environment=ours.environment)
            contenders = [ours, under_dynamo, dataclasses.replace(_IN_ONNX_RUNTIME, options=settings)]
            contenders += [*ours.in_checkout(baseline), *peers]
            with ContenderWorker(ours, threads) as first:
                first.load(Workload(source))
                cold = first.call("describe")
            encoders = [each for each in contenders if each.name != _LLAMA_CPP.name]
            with _ModelRace(Workload(source), encoders, threads, tolerance) as model:
                cells = [model.cell(tokens, rounds) for tokens in token_counts or _TOKENS]
            forward += cells
            races += [
                _cell_json(cell, False) | {"cold": None if place else cold}
                for place, cell in enumerate(cells)
            ]
            start_ups += _start_ups(cells[0], cold)
            if cold["can_generate"]:
                with _ModelRace(
                    Workload(source, _GENERATED_TOKENS, True), contenders, threads, tolerance
                ) as model:
                    generated.append(model.cell(_GENERATED_TOKENS, rounds))
                races.append(_cell_json(generated[-1], True) | {"cold": None})
    results = RaceResults(forward, {"threads": threads, "rounds": rounds}, "a forward pass", "torch", _input)
    in_onnx_runtime = RaceResults(
        [_in_onnx_runtime(cell) for cell in forward if _IN_ONNX_RUNTIME.name in cell.entries], {}
    )
    tables = [Table.of("ffncc.accelerate: its time, and resident memory", start_ups), *results.tables()]
    tables += [_generation(RaceResults(generated, {}))] if generated else []
    tables.append(_against_rivals(results, in_onnx_runtime, tolerance))
    data: dict[str, Any] = {"model": ", ".join(sources), "options": settings, "races": races}
    data["onnx_ratio"] = in_onnx_runtime.summary()
    return Findings(results.to_dict() | data, tables, [*forward, *generated, *in_onnx_runtime.cells])


def _peers(settings: dict[str, Any], names: Sequence[str] | None) -> list[Contender]:
    """Lists the peers to race. Eager PyTorch always runs, since errors are measured against it."""
    rivals = _INT8 if Options.parse(settings).tolerance >= INT8_TOLERANCE else _FLOAT32
    usual = [peer.name for peer in (*rivals, _LLAMA_CPP)]
    chosen = pick(PEERS, [_EAGER.name, *(usual if names is None else names)])
    return [peer if peer in rivals else dataclasses.replace(peer, role="shown") for peer in chosen]


class _ModelRace(ExitStack):
    """One model's contenders, each loaded once for all of its cells."""

    def __init__(
        self, workload: Workload, contenders: list[Contender], threads: int, tolerance: float
    ) -> None:
        super().__init__()
        self.workload, self.contenders, self.threads = workload, contenders, threads
        self.limit = max(tolerance, HOST_ROUNDING)
        self._workers: dict[str, ContenderWorker] = {}

    def _worker(self, contender: Contender) -> ContenderWorker:
        if self.workload.generates and contender.name in _FOR_ONE_SHAPE:
            raise UnsupportedError("it is prepared for whole sequences, and not for decoding")
        if contender.name not in self._workers:
            worker = self.enter_context(ContenderWorker(contender, self.threads))
            worker.load(self._export if contender.runner.startswith(_ONNX) else self.workload)
            self._workers[contender.name] = worker
        return self._workers[contender.name]

    @cached_property
    def _export(self) -> object:
        return self._worker(_EAGER).call("export", Path(self.enter_context(tempfile.TemporaryDirectory())))

    def cell(self, tokens: int, rounds: int) -> Cell:
        feeds = self._worker(_EAGER).call("feeds", _PROMPT_TOKENS if self.workload.generates else tokens)
        expected, _ = self._worker(_EAGER).call("warm_up", feeds)

        def enter(contender: Contender) -> WarmContender:
            limit = self.limit if contender.name.startswith("ffncc") else None
            judge = (
                partial(_generation_error, expected)
                if self.workload.generates
                else partial(_error, expected, limit)
            )
            warm = self._worker(contender).enter(_TURN_SECONDS, judge, feeds)
            if not self.workload.generates:
                return warm
            return warm._replace(facts={**warm.facts, **self._divergence(self._worker(contender))})

        return race_cell(self.workload.source, tokens, self.contenders, enter, rounds)

    @cached_property
    def _judged(self) -> tuple[Array, Array]:
        """A text from outside the sample, and eager PyTorch's predictions along it."""
        ids = self._worker(_EAGER).call("feeds", _JUDGED_TOKENS)["input_ids"]
        return ids, self._worker(_EAGER).call("logits_for", ids)

    def _divergence(self, worker: ContenderWorker) -> dict[str, float | None]:
        """Measures how far a contender's predictions are from eager PyTorch's."""
        ids, expected = self._judged
        found = worker.call("logits_for", ids)
        measured = quality.judge(*(quality.Results("logits", [rows], [rows]) for rows in (found, expected)))
        return {"kl": measured.kl, "top1": measured.top1}


def _error(expected: Array, limit: float | None, output: Array) -> Verdict:
    rows = (array.reshape(-1, array.shape[-1]).astype(np.float64) for array in (output, expected))
    error = float(token_errors(*rows).max())
    return Verdict(error, None if limit is None else error <= limit)


def _generation_error(expected: Array, output: Array) -> Verdict:
    """The error of generation is the share of its tokens from the first wrong one on."""
    return Verdict(1 - float(np.cumprod(output == expected).mean()))


def _same_tokens(cell: Cell, entry: Timings) -> int:
    return round(cell.tokens * (1 - entry.verdict.error))


def _cell_json(cell: Cell, generates: bool) -> dict[str, Any]:
    found = {name: entry.to_dict() for name, entry in cell.entries.items()}
    for name in found if generates else ():
        found[name]["same_tokens"] = _same_tokens(cell, cell.entries[name])
    failures = {name: {"failure": why} for name, why in cell.failures.items()}
    return dataclasses.asdict(Workload(cell.block, cell.tokens, generates)) | {"contenders": found | failures}


def _input(cell: Cell) -> dict[str, str]:
    return {"input": " × ".join(map(str, cell.ours.facts["shape"])) + cell.ours.facts["made_up"] * ", random"}


def _in_onnx_runtime(cell: Cell) -> Cell:
    """Gives the same cell with ffncc in ONNX Runtime as its subject."""
    return dataclasses.replace(
        cell, roles={**cell.roles, _IN_PYTORCH.name: "shown", _IN_ONNX_RUNTIME.name: "subject"}
    )


def _against_rivals(in_pytorch: RaceResults, in_onnx_runtime: RaceResults, tolerance: float) -> Table:
    routes = {
        "ONNX Runtime": _IN_ONNX_RUNTIME.name,
        "PyTorch": _IN_PYTORCH.name,
        "torch.compile": _UNDER_DYNAMO.name,
    }
    rows = []
    for cell in in_pytorch.cells:
        rival = cell.entries.get(name := cell.fastest_rival or "")
        row = {"model": cell.block, **_input(cell), "fastest rival": name or "-"}
        row["its time and error"] = _time_and_error(rival) if rival else "-"
        for host, entry in ((host, cell.entries.get(name)) for host, name in routes.items()):
            ratio = f"{rival.seconds() / entry.seconds():.2f}×, " if rival and entry else ""
            row[f"ffncc in {host}"] = ratio + _time_and_error(entry) if entry else "not run"
        rows.append(row)
    notes = [
        f"In {host}: geometric mean {of['geometric_mean']:.2f}, minimum {of['minimum']:.2f}."
        for host, results in zip(routes, (in_onnx_runtime, in_pytorch), strict=False)
        if (of := results.summary())
    ]
    return Table.of(f"Against the fastest rival, at a tolerance of {tolerance:g}", rows, notes)


def _time_and_error(entry: Timings) -> str:
    return f"{format_seconds(entry.seconds())}, {entry.verdict.error:.1e}"


def _generation(results: RaceResults) -> Table:
    rows = [
        {"model": cell.block, "contender": name, "tokens/s": f"{cell.tokens / entry.seconds():.1f}"}
        | {"speed": f"{cell.entries[_EAGER.name].seconds() / entry.seconds():.2f}×"}
        | {"KL": f"{entry.facts['kl']:.4f}", "top-1": f"{entry.facts['top1']:.1%}"}
        | {"tokens as torch's": f"{_same_tokens(cell, entry)} same"}
        for cell in results.cells
        for name, entry in cell.entries.items()
    ]
    return Table.of("Generation, against eager PyTorch", rows, results.failures())


def _start_ups(cell: Cell, cold: dict[str, Any]) -> list[dict[str, str]]:
    starts = [("cold", "PyTorch", cold), ("warm", "PyTorch", cell.ours.facts)]
    if entry := cell.entries.get(_UNDER_DYNAMO.name):
        starts.append(("a saved plan", "PyTorch", entry.facts))
    if entry := cell.entries.get(_IN_ONNX_RUNTIME.name):
        starts.append(("cold", "ONNX Runtime", entry.facts))
    return [
        {"cache": cache, "model": cell.block, "in": host, "time": format_seconds(facts["accelerate_seconds"])}
        | {when: format_bytes(facts[f"resident_bytes_{when}"]) for when in ("before", "after")}
        for cache, host, facts in starts
    ]
