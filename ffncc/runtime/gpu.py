"""Opens a saved block on a GPU. Its kernels are launched by the backend, which needs the graph for that."""

import dataclasses
import json

import numpy as np

from ffncc.backend import GpuCode, Kernel, NarrowKernel, source_backend
from ffncc.ir import Weight
from ffncc.ir.record import described_weights, from_record
from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.container import Header, Reader
from ffncc.runtime.narrow import NarrowProbes, adopt_checked, batch_sizes
from ffncc.runtime.probes import Probes, stored_probes
from ffncc.runtime.report import Report
from ffncc.support.errors import AccuracyError
from ffncc.support.options import Options

_DTYPES = {str(dtype): dtype for dtype in FLOAT_DTYPES}


def open_on_gpu(file: Reader, header: Header, options: Options) -> Compiled:
    """Loads the block onto the current GPU, and checks it on its stored probes in every range of counts."""
    report, [entry] = Report.from_dict(header["report"]), header["builds"]
    graph = from_record(header["graph"], stored_weights(file, header), report.name)
    kernel, ports = source_backend().from_code(graph, stored_code(file, entry)), graph.ports
    probes = stored_probes(file, header["probes"], ports)
    error = 0.0
    for count in (len(probes.exact), *batch_sizes(kernel)) if len(probes.exact) else ():
        tokens = np.arange(count) % len(probes.exact)
        inputs = tuple(rows[tokens] for rows in probes.inputs)
        found, passed = Probes(inputs, probes.exact[tokens], probes.allowed[tokens]).measure(kernel, ports)
        if not passed:
            raise AccuracyError(f"{file.path}: is off by {found:.2e} on this GPU; do not use it")
        error = max(error, found)

    assert isinstance(kernel, NarrowKernel)
    narrow = {dtype: stored_probes(file, entry["narrow_probes"][dtype], ports) for dtype in kernel.narrow}
    bars = {dtype: NarrowProbes(each.inputs, each.exact, each.allowed) for dtype, each in narrow.items()}
    report = on_this_gpu(report, kernel, adopt_checked(kernel, bars, ports, report.tolerance)[1])
    if report.error is None:
        measured_on = f"{len(probes.exact)} stored probe tokens at load, against the planned graph"
        report = dataclasses.replace(report, error=error, measured_on=measured_on)
    options = dataclasses.replace(options, target="cuda", tolerance=report.tolerance)
    return Compiled(kernel, ports, report, options)


def on_this_gpu(report: Report, kernel: Kernel, notes: list[str]) -> Report:
    """Updates a stored report: what was found here replaces what was said of the machine that saved it."""
    outdated = ("this machine cannot run", *(f"{dtype} tensors take" for dtype in _DTYPES))
    kept = [note for note in report.notes if not note.startswith(outdated)]
    return dataclasses.replace(report, schedule=kernel.describe(), notes=kept + notes)


def stored_weights(file: Reader, header: Header) -> list[Weight]:
    """Copies of a GPU block's weights."""
    parts = header["weight_names"], header["builds"][0]["weights"], described_weights(header["graph"])
    return [
        Weight(str(label), file.section(where).view(_DTYPES[dtype]).reshape(shape), format)
        for label, where, (shape, dtype, format) in zip(*parts, strict=True)
    ]


def stored_code(file: Reader, entry: Header) -> GpuCode:
    cubins = {name: file.section(where).tobytes() for name, where in entry["cubins"].items()}
    schedules = {key: {int(n): ranges[n] for n in ranges} for key, ranges in entry["schedules"].items()}
    return GpuCode(json.loads(file.section(entry["sources"]).tobytes()), entry["target"], cubins, schedules)
