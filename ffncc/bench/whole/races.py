"""Gives each model the race that suits it, and gathers the results."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ffncc
from ffncc.bench.results import Cell, Findings, RaceResults
from ffncc.bench.whole import corpus, generation
from ffncc.bench.whole.job import Job, RacedModel
from ffncc.bench.whole.text_race import TextRace, lineup
from ffncc.bench.whole.text_results import TextResults
from ffncc.runtime.targets import find_target
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.machine import cpu_name

DEFAULT_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)


def race(sources: Sequence[str], revision: str | None, prepared: Path | None, job: Job) -> Findings:
    """Language models race at generation, and all others from texts to answers."""
    _check(job)
    answered: list[Cell] = []
    generated: dict[str, list[Cell]] = {}
    notes = []
    with tempfile.TemporaryDirectory() as temporary:
        for raced in [RacedModel.find(source, revision, prepared or Path(temporary)) for source in sources]:
            try:
                model = ffncc.load_model(raced.source, revision=raced.revision)
            except UnsupportedError as error:
                model = None
                notes.append(f"Only accelerate's routes ran: {error}")
            generates = model is not None and model.interface.task == "language model"
            known = list(generation.WORKLOADS if generates else corpus.WORKLOADS)
            if not job.chosen_workloads(known):
                raise InputError(f"{raced.name}: give --workloads some of: {', '.join(known)}")
            if model and generates:
                with generation.GenerationRace(raced, model, job) as generating:
                    generated[raced.name] = generating.cells()
            else:
                with TextRace(raced, job, lineup(job, model is not None)) as answering:
                    answered += answering.cells()
    if generated and job.names is None and not generation.llama_builds(job):
        notes.append("llama.cpp did not run: give a build's folder with --llama-cpp.")
    return _findings(answered, generated, job, notes)


def _check(job: Job) -> None:
    """Finds a mistyped name before any download."""
    lineup(job)
    if job.llama_cpp:
        generation.llama_builds(job)
    known = [*corpus.WORKLOADS, *generation.WORKLOADS]
    for name in job.workloads:
        if name not in known:
            raise InputError(f"workload is {name!r}; set it to some of: {', '.join(known)}")


def _findings(answered: list[Cell], generated: dict[str, list[Cell]], job: Job, notes: list[str]) -> Findings:
    cells = [*answered, *(cell for own in generated.values() for cell in own)]
    settings = {"cpu": cpu_name(), "threads": job.threads, "rounds": job.rounds}
    versions = RaceResults(cells, {}).versions
    data: dict[str, Any] = (
        RaceResults(answered or cells, settings).to_dict() | TextResults(answered).to_dict()
    )
    data |= {"versions": versions, "options": job.settings, "races": [cell.to_dict() for cell in cells]}
    data["generation"] = {model: generation.standings(own) for model, own in generated.items()}
    *tables, last = TextResults(answered).tables() + (generation.tables(generated) if generated else [])
    notes += [f"{machine(job)}.", f"Versions: {', '.join(map(' '.join, versions.items()))}."]
    return Findings(data, [*tables, dataclasses.replace(last, notes=[*last.notes, *notes])], cells)


def machine(job: Job) -> str:
    return f"{job.threads} thread{'s' * (job.threads > 1)} of {cpu_name()} ({find_target('native').name})"


def chart(cells: Sequence[Cell], job: Job) -> str:
    answered = [cell for cell in cells if cell.workload not in generation.WORKLOADS]
    if not answered:
        raise InputError("--chart draws the race from texts to answers, and only generation was raced")
    return TextResults(answered).chart(machine(job))
