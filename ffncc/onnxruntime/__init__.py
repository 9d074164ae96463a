"""ONNX models that run faster inside ONNX Runtime: as a session, or as files that need no ffncc."""

import gc
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ffncc.frontends import as_path
from ffncc.frontends.wording import blaming
from ffncc.hosts.report import LOG, HostReport
from ffncc.onnxruntime.library import LIBRARY, SIGNATURE, PartitionCode
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.planning import Planner
from ffncc.onnxruntime.rewrite import DATA, DATA_SIGNATURE
from ffncc.onnxruntime.sample import Sample
from ffncc.onnxruntime.session import MODEL, Session, session_options
from ffncc.runtime.targets import find_target
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.files import Output, make_folder, writing
from ffncc.support.inputs import AnyPath
from ffncc.support.machine import trim_heap
from ffncc.support.options import Options
from ffncc.support.staging import temporary_folder

Source = AnyPath | onnx.ModelProto


@needing_memory("accelerating the model")
def accelerate(model: Source, plan: AnyPath | None = None, **settings: Any) -> Session:
    """A session with the model's inputs and outputs. Its `ffncc_report` says what was replaced and left."""
    session = _opened(model, plan, settings)
    gc.collect()  # The original's graph has cycles, which hold its weights.
    trim_heap()
    LOG.info("accelerated an ONNX model:\n%r", session.ffncc_report)
    return session


def _opened(model: Source, saved: AnyPath | None, settings: Mapping[str, Any]) -> Session:
    """Makes the session. The original model is freed when this returns."""
    options = _options(settings)
    with _reading(model) as (original, work):
        sample = Sample(original, options) if saved is None else None
        planner = Planner(original, sample, options, work)
        plan = planner.plan() if saved is None else planner.read_plan(saved, settings)
        session = planner.session(planner.blocks(plan))
        plan = planner.checked(plan, session) if saved is None else plan
        session.ffncc_plan, session.ffncc_report = plan, planner.report(plan)
        return session


@needing_memory("accelerating the model")
def write_accelerated(
    model: Source, folder: AnyPath, also: Sequence[str] = (), **settings: Any
) -> tuple[HostReport, list[Path]]:
    """Writes the model and its library, after running and checking them. `also` adds targets."""
    options = _options(settings)
    if len({find_target(name.lower()).machine for name in (options.target, *also)}) > 1:
        raise InputError("also: a library is for x86-64 or for Arm; accelerate the model on each kind of CPU")
    if Path(folder).is_file():
        raise InputError(f"{folder}: is a file; name a folder for the model and its library")
    signatures = {DATA: rb"\A" + DATA_SIGNATURE, LIBRARY: SIGNATURE, MODEL: SIGNATURE}
    outputs = {
        name: Output(Path(folder, name), signature, named=False) for name, signature in signatures.items()
    }
    with _reading(model) as (original, work):
        for output in outputs.values():
            output.check()
        planner = Planner(original, Sample(original, options), options, work)
        plan = planner.plan()
        blocks = planner.blocks(plan)
        planner.rewriter.write(
            {s: PartitionCode.for_shipping(s.graph, blocks[part], also) for s, part in planner.parts.items()}
        )
        plan = planner.checked(plan, Session(work, session_options(options.threads, quiet=True)))
        make_folder(folder)
        with writing() as written:
            for name, output in outputs.items():
                with (work / name).open("rb") as checked, written.open(output) as target:
                    shutil.copyfileobj(checked, target)
        return planner.report(plan), [Path(output.path) for output in outputs.values()][::-1]


def _options(settings: Mapping[str, Any]) -> Options:
    options = Options.parse(settings)
    if options.backend != "tvm" or options.target == "cuda" or options.remote:
        raise UnsupportedError(
            "an ONNX model is accelerated by the tvm backend, on this machine's CPU; "
            "leave out backend, remote and a target of cuda"
        )
    if not find_target(options.target).runs_here:
        raise UnsupportedError(
            f"target is {options.target!r}, which this CPU cannot run, so the model could not be checked; "
            "leave it out: what `ffncc accelerate` then writes has code for every usual CPU"
        )
    return options


@contextmanager
def _reading(model: Source) -> Iterator[tuple[SourceModel, Path]]:
    """Reads the model, and makes a private folder for the files that come of it."""
    source = model if isinstance(model, onnx.ModelProto) else as_path(model)
    name = str(source) if isinstance(source, Path) else "the ModelProto"
    # Constants may overflow. What matters of that is checked afterwards.
    with blaming(name), np.errstate(all="ignore"), temporary_folder() as folder:
        yield SourceModel(source), folder
