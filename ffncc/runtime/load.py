"""Loads a saved block or model. This imports NumPy and nothing else from outside."""

import dataclasses
import os
from typing import Any

import numpy as np

from ffncc.runtime.abi import COPY_WORDS
from ffncc.runtime.block import Build, NativeBlock, repacked
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.container import Header, Reader, reading
from ffncc.runtime.image import Image
from ffncc.runtime.memory import allocate, spilled
from ffncc.runtime.migrations import Version1Block, migrated
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.model_probes import ModelProbes
from ffncc.runtime.model_report import ModelReport
from ffncc.runtime.native_model import NativeModel, model_ports
from ffncc.runtime.probes import stored_probes
from ffncc.runtime.report import Report
from ffncc.runtime.targets import TARGETS, find_target
from ffncc.support.arrays import Ports
from ffncc.support.batch import Batch
from ffncc.support.errors import AccuracyError, InputError, UnsupportedError, needing_memory
from ffncc.support.integers import ceil_div
from ffncc.support.interface import Interface
from ffncc.support.machine import default_threads
from ffncc.support.options import Options


@needing_memory("loading the saved block")
def load_compiled(path: str | os.PathLike[str], threads: int | None = None) -> Any:
    """The saved block or model, on its GPU or this CPU's best target, checked on its stored probes.

    The file holds native code. Trust it as you would a library.
    """
    options = Options(threads=threads)
    with reading(path) as file:
        if "interface" in file.header:
            return open_model(file, options)
        return open_saved(file, block_header(file), options)


def block_header(file: Reader) -> Header:
    """The header of a file that holds one block, in today's format."""
    if "interface" in file.header:
        raise InputError(
            f"{file.path}: holds a whole model, and no single block; ffncc.load_compiled runs it"
        )
    if "builds" not in file.header:
        raise InputError(f"{file.path}: holds no single block; is it a whole model's plan?")
    return migrated(file.header, file.version)


def is_for_gpu(header: Header) -> bool:
    return bool(header["builds"][0].get("device") == "cuda")


def open_saved(file: Reader, header: Header, options: Options) -> Compiled:
    """Loads and checks the block that `header` describes. The result does not depend on the file."""
    if is_for_gpu(header):
        from ffncc.runtime.gpu import open_on_gpu  # It needs more than NumPy.

        return open_on_gpu(file, header, options)
    report = Report.from_dict(header["report"])
    ports = Ports(dict(header["ports"]["inputs"]), tuple(header["ports"]["outputs"]))
    entry = best_build(file, header["builds"])
    kind = Version1Block if entry.get("convention") == 1 else NativeBlock
    kernel = kind(read_build(file, entry, ports), options.threads or default_threads())
    report = dataclasses.replace(
        report, target=entry["target"], schedule=kernel.describe(), error=entry["error"]
    )
    probes = stored_probes(file, header["probes"], ports)
    error, passed = probes.measure(kernel, ports)
    if not passed:
        raise AccuracyError(
            f"{file.path}: its {report.target} code is off by {error:.2e} on this CPU; do not use it"
        )
    if report.error is None:
        measured_on = f"{len(probes.exact)} stored probe tokens at load, against the planned graph"
        report = dataclasses.replace(report, error=error, measured_on=measured_on)
    options = dataclasses.replace(options, target=report.target, tolerance=report.tolerance)
    return Compiled(kernel, ports, report, options)


def open_model(file: Reader, options: Options) -> CompiledModel:
    """Loads and checks a whole model. The result does not depend on the file."""
    header = file.header
    fields, stored = header["interface"], header["probes"]
    if text := fields["text"]:
        fields = fields | {"text": text | {"tokenizer": file.section(text["tokenizer"]).tobytes().decode()}}
    interface, entry = Interface.from_dict(fields), best_build(file, header["builds"])
    kernel = NativeModel(
        read_build(file, entry, model_ports(interface)), options.threads or default_threads()
    )
    ids, types = (np.array(stored[name], np.int32) for name in ("ids", "types"))
    batch = Batch(ids, types, np.array(stored["offsets"], np.int64))
    exact = (
        file.section(stored["exact"])
        .view(np.float64)
        .reshape(-1, ceil_div(interface.width, stored["stride"]))
    )
    error = ModelProbes(batch, exact, stored["stride"], stored["decodes"]).measure(kernel).error
    if not error <= stored["allowed"]:
        raise AccuracyError(
            f"{file.path}: its {entry['target']} code is off by {error:.2e} on this CPU; do not use it"
        )
    report = ModelReport.from_dict(header["report"])
    report = dataclasses.replace(report, target=entry["target"], schedule=kernel.describe(), error=error)
    return CompiledModel(kernel, interface, report, dataclasses.replace(options, target=report.target))


def best_build(file: Reader, builds: list[Header]) -> Header:
    """The header's entry for the best build that this CPU runs."""
    entries = {entry["target"]: entry for entry in builds}
    for name, target in TARGETS.items():
        if name in entries and target.runs_here:
            return entries[name]
    source = "SOURCE --whole" if "interface" in file.header else file.path
    raise UnsupportedError(
        f"{file.path}: holds code for {', '.join(entries)}, which this CPU does not run; rebuild it with "
        f"`ffncc compile {source} --target {find_target('native').name} -o NEW.ffn`"
    )


def read_build(file: Reader, entry: Header, ports: Ports) -> Build:
    """The build that `entry` describes, with its own copy of the weights in the layout of its target."""
    if repack := entry.get("repack"):
        hot, cold = allocate(repack["weight_bytes"]), allocate(repack["cold_weight_bytes"])
    else:
        hot, cold = file.weights(entry["weights"]), file.cold_weights(entry["cold_weights"])
    build = Build(
        TARGETS[entry["target"]],
        Image.from_bytes(file.section(entry["code"]).tobytes()),
        ports,
        hot,
        cold,
        int(entry["shared_scratch"]),
        int(entry["thread_scratch"]),
        tuple(map(int, entry["settings"])),
        dict(entry["description"]),
    )
    if not repack:
        return build
    copies = file.section(repack["copies"]).view(np.int64).reshape(-1, COPY_WORDS)
    build = repacked(build, copies, file.weights(entry["weights"]), file.weights(entry["cold_weights"]))
    return dataclasses.replace(build, cold_weights=spilled(build.cold_weights))
