"""The race of generation: a language model compiled by ffncc, against builds of llama.cpp at Q8_0."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from ffncc.backend import MeteredBackend, find_backend
from ffncc.bench.peers.llama_cpp import Flags, LlamaBuild, judged_positions, write_base
from ffncc.bench.race import Contender, WarmContender, race_cell
from ffncc.bench.results import Cell, Timings, Verdict
from ffncc.bench.table import Table
from ffncc.bench.whole.corpus import Corpus
from ffncc.bench.whole.job import Job, RacedModel
from ffncc.bench.worker import ContenderWorker, Worker
from ffncc.compiler.budget import quality
from ffncc.ir import Array
from ffncc.ir.model import Call, Model
from ffncc.support.errors import Error
from ffncc.support.options import Options
from ffncc.support.units import format_seconds

# Each workload's prompts, the tokens in each, and the tokens generated for each.
WORKLOADS = {
    "generate": (1, 16, 64),
    "prompt": (1, 256, 0),
    "context": (1, 2000, 64),
    "eight": (8, 16, 64),
    "start": (1, 4, 1),
}
_RACED_BY_PEERS = ("generate", "prompt", "context")
_PASSES, _LONG_PROMPT = 3, 512  # in a turn; but llama.cpp reads a long prompt again for each, so there is one
_JUDGED = (4, 256)  # the sequences that the KL is taken on, and their length
_METER_SECONDS = 0.2
_PROGRAM = "ffncc.bench.whole.ours:GeneratingProgram"


def llama_builds(job: Job) -> dict[str, LlamaBuild]:
    """Those that `job` gives, or else any on the PATH, by their contenders' names."""
    if not job.llama_cpp and job.names is not None and "llama.cpp" not in job.names:
        return {}
    on_path = [Path(program)] if (program := shutil.which("llama-bench")) else []
    builds = [LlamaBuild(path, job.threads) for path in job.llama_cpp or on_path]
    return {f"llama.cpp-{at}" if len(builds) > 1 else "llama.cpp": b for at, b in enumerate(builds, 1)}


def _in_pytorch(function: str, *arguments: object) -> Any:
    """For a worker, so that only it imports PyTorch."""
    return resolve_name(f"ffncc.bench.whole.pytorch:{function}")(*arguments)


class GenerationRace(ExitStack):
    """One language model's contenders. Times are seconds for each token."""

    def __init__(self, raced: RacedModel, model: Model, job: Job) -> None:
        super().__init__()
        self.raced, self.job, self.interface, self.builds = raced, job, model.interface, llama_builds(job)
        self.weights = sum(step.graph.flops_per_token for step in model.steps if isinstance(step, Call)) // 2
        offered = {"ffncc-high": "high", "ffncc-fast": "fast", "ffncc": None}
        first, *others = [name for name in offered if name in (job.names or ())] or ["ffncc-high"]
        ours = [
            Contender(
                name, _PROGRAM, "subject" if name == first else "shown", options=job.options(offered[name])
            )
            for name in (first, *others)
        ]
        self.contenders = job.with_baselines([*ours, *(Contender(name, "") for name in self.builds)])
        self.bytes_per_second = 0.0
        self._workers: dict[str, ContenderWorker] = {}
        self._verdicts: dict[str, Verdict] = {}

    def cells(self) -> list[Cell]:
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        backend = find_backend("tvm")
        assert isinstance(backend, MeteredBackend)
        meter = backend.meter(Options(threads=self.job.threads))

        def measure_bandwidth() -> None:
            self.bytes_per_second = max(self.bytes_per_second, meter(_METER_SECONDS).bytes_per_second)

        sizes = [(name, *WORKLOADS[name]) for name in self.job.chosen_workloads(list(WORKLOADS))]
        if self.job.tokens:
            sizes = [size for size in sizes if size[0] != "prompt"]
            sizes += [("prompt", 1, tokens, 0) for tokens in self.job.tokens]
        cells = []
        for name, prompts, length, count in sizes:
            count = min(count, self.interface.max_length // 2)
            length = min(length, self.interface.max_length - count - 1)
            enter = partial(self._enter, name, self._ids(prompts, length).tolist(), count)
            cell = race_cell(
                self.raced.name, length, self.contenders, enter, self.job.rounds, measure_bandwidth
            )
            floor = {"floor_seconds": self.weights / self.bytes_per_second} if name == "generate" else {}
            entries = {n: dataclasses.replace(e, facts={**e.facts, **floor}) for n, e in cell.entries.items()}
            cells.append(dataclasses.replace(cell, entries=entries, workload=name))
        return cells

    def _ids(self, sequences: int, length: int) -> Array:
        if text := self.interface.text:
            return Corpus(text.tokenizer).ids(sequences, length)
        return np.random.default_rng(0).integers(self.interface.vocabulary, size=(sequences, length))

    def _enter(
        self, name: str, prompts: list[list[int]], count: int, contender: Contender
    ) -> WarmContender | None:
        passes = _PASSES if len(prompts[0]) < _LONG_PROMPT else 1
        if build := self.builds.get(contender.name):
            if name not in _RACED_BY_PEERS:
                return None
            model = self._q8_0(build)
            time = partial(build.time, model, prompt=len(prompts[0]), count=count, passes=passes)
            flags = _best_flags(build, time)
            if contender.name not in self._verdicts:
                self._verdicts[contender.name] = _verdict(*build.divergence(model, flags, *self._base))
            setting = " ".join(f"{flag} {value}" for flag, value in flags.items())
            facts = {"version": build.version, "setting": setting}
            return WarmContender(partial(time, flags), lambda: self._verdicts[contender.name], facts)
        if name == "start" and not self.interface.text:
            return None
        worker = self._worker(contender)
        if name == "start":
            one_pass = partial(worker.call, "time_start", self._folder / f"{contender.name}.ffn")
        elif count:
            one_pass = partial(worker.call, "time_generation", prompts, count)
        else:
            one_pass = partial(worker.call, "time_prompt", prompts[0])
        one_pass()
        verdict = self._verdicts[contender.name]
        return WarmContender(
            lambda: [one_pass() for _ in range(passes)], lambda: verdict, worker.call("describe")
        )

    def _worker(self, contender: Contender) -> ContenderWorker:
        if contender.name not in self._workers:
            worker = self.enter_context(ContenderWorker(contender, self.job.threads))
            worker.load(self.raced)
            ids, expected = self._judged
            at = judged_positions(ids.shape[1])
            found = worker.call("next_word_logits", ids[:, : at.stop], at.start)
            measured = quality.judge(
                *(quality.Results("logits", [rows], [rows]) for rows in (found, expected))
            )
            assert measured.kl is not None and measured.top1 is not None
            self._workers[contender.name] = worker
            self._verdicts[contender.name] = _verdict(measured.kl, measured.top1)
        return self._workers[contender.name]

    def _evaluate(self, function: str, *arguments: object) -> None:
        with Worker(self.job.threads) as worker:
            worker.evaluate(_in_pytorch, function, self.raced, *arguments)

    @cached_property
    def _judged(self) -> tuple[Array, Array]:
        """Some text, and transformers' predictions along the second half of each sequence."""
        ids = self._ids(_JUDGED[0], min(_JUDGED[1], self.interface.max_length))
        write = partial(self._evaluate, "write_logits", ids, judged_positions(ids.shape[1]))
        return ids, np.load(self.raced.prepared("logits.npy", [version("transformers"), ids.tolist()], write))

    @cached_property
    def _base(self) -> tuple[Path, tuple[int, ...]]:
        """The same, as llama.cpp reads it, and the shape of the ids."""
        write_base(*self._judged, path := self._folder / "base.kld")
        return path, self._judged[0].shape

    def _q8_0(self, build: LlamaBuild) -> Path:
        exact = self.raced.prepared("float32.gguf", version("gguf"), partial(self._evaluate, "write_as_gguf"))
        key = [exact.parent.name, str(build.folder)]
        return self.raced.prepared("q8_0.gguf", key, partial(build.quantize, exact))


def _verdict(kl: float, top1: float) -> Verdict:
    return Verdict(kl, None, {"kl": kl, "top1": top1})


def _best_flags(build: LlamaBuild, time: Callable[[Flags], list[float]]) -> Flags:
    """Flips each switch in turn, and keeps the flips that gain."""
    best = {name: likelier for name, (likelier, _) in build.switches.items()}
    least = median(time(best))
    for name, (_, other) in build.switches.items():
        with suppress(Error):  # A build may not take this value with this model, or beside its other flags.
            if (seconds := median(time(flags := best | {name: other}))) < least:
                best, least = flags, seconds
    return best


def _label(cell: Cell) -> str:
    labels = {"prompt": f"prompt of {cell.tokens:,}", "context": f"after {cell.tokens:,}"}
    return (labels | {"eight": "8 prompts", "start": "first token"}).get(str(cell.workload), "generating")


def standings(cells: Sequence[Cell]) -> dict[str, float]:
    """The subject's figures for one model: its ratios, its share of the floor, its start and its KL."""
    ratios: dict[str, list[float]] = {}
    for cell in cells:  # There may be prompts of several lengths.
        if ratio := cell.ratio():
            ratios.setdefault(f"{cell.workload}_ratio", []).append(ratio)
    found = {name: geometric_mean(each) for name, each in ratios.items()}
    ours = {cell.workload: cell.ours for cell in cells}
    if one := ours.get("generate"):
        found["share_of_floor"] = one.facts["floor_seconds"] / one.seconds()
        if eight := ours.get("eight"):
            found["eight_over_one"] = one.seconds() / eight.seconds()
    if start := ours.get("start"):
        found["first_token_seconds"] = start.seconds()
    return found | {"kl": cells[0].ours.verdict.error}


_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "share_of_floor": ("Generating, as a share of the floor", "{:.0%}".format),
    "generate_ratio": ("Generating, against the fastest llama.cpp", "{:.2f}".format),
    "prompt_ratio": ("Reading a prompt, against the same", "{:.2f}".format),
    "context_ratio": ("Generating after a long prompt, against the same", "{:.2f}".format),
    "eight_over_one": ("Eight prompts together, against one", "{:.2f}".format),
    "first_token_seconds": ("The first token from a saved file, in a new process", format_seconds),
    "kl": ("KL against float32", "{:.4f}".format),
}


def tables(by_model: dict[str, list[Cell]]) -> list[Table]:
    figures = {model: standings(cells) for model, cells in by_model.items()}
    rows = [
        {"measure": label} | {model: show(own[key]) if key in own else "-" for model, own in figures.items()}
        for key, (label, show) in _MEASURES.items()
        if any(key in own for own in figures.values())
    ]
    subject = next(iter(by_model.values()))[0].named("subject")[0]
    return [*(_speeds(*each) for each in by_model.items()), Table.of(f"Generation by {subject}", rows)]


def _speeds(model: str, cells: Sequence[Cell]) -> Table:
    def figure(cell: Cell, entry: Timings | None) -> str:
        if not entry:
            return "-"
        return format_seconds(entry.seconds()) if cell.workload == "start" else f"{1 / entry.seconds():,.1f}"

    verdicts = {name: entry.verdict.figures for cell in cells for name, entry in cell.entries.items()}
    rows = [
        {"contender": name}
        | {_label(cell): figure(cell, cell.entries.get(name)) for cell in cells}
        | {"KL": f"{figures['kl']:.4f}", "top-1": f"{figures['top1']:.1%}"}
        for name, figures in verdicts.items()
    ]
    notes = [
        f"The floor is {1 / cell.ours.facts['floor_seconds']:,.0f}: "
        "one byte for each weight, at the measured bandwidth."
        for cell in cells
        if cell.workload == "generate"
    ]
    for name in verdicts:
        own = [(cell, cell.entries[name].facts) for cell in cells if name in cell.entries]
        if flags := [f"{_label(cell)}: {facts['setting']}" for cell, facts in own if "setting" in facts]:
            notes.append(f"{name}'s best flags: {'; '.join(flags)}.")
    failures = dict.fromkeys(failure for cell in cells for failure in cell.failures.items())
    return Table.of(
        f"{model}: tokens a second", rows, [*notes, *(f"{n} did not run: {why}" for n, why in failures)]
    )
