"""Running a saved block on a GPU. Its kernels are launched by the backend, which needs the graph for that."""

import dataclasses
import json

import numpy as np

from ffncc.backend import GpuCode, NarrowKernel, source_backend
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
    report, [entry] = Report.from_dict(header["report"]), header["builds"]
    graph = from_record(header["graph"], stored_weights(file, header), report.name)
    kernel, ports = source_backend().from_code(graph, stored_code(file, entry)), graph.ports
    probes = stored_probes(file, header["probes"], ports)
    error = 0.0
    for count in (len(probes.exact), *batch_sizes(kernel)) if len(probes.exact) else ():
        tokens = np.arange(count) % len(probes.exact)
        batch = Probes(
            tuple(rows[tokens] for rows in probes.inputs), probes.exact[tokens], probes.allowed[tokens]
        )
        found, passed = batch.measure(kernel, ports)
        if not passed:
            raise AccuracyError(f"{file.path}: is off by {found:.2e} on this GPU; do not use it")
        error = max(error, found)

    assert isinstance(kernel, NarrowKernel)
    narrow = {dtype: stored_probes(file, entry["narrow_probes"][dtype], ports) for dtype in kernel.narrow}
    bars = {dtype: NarrowProbes(each.inputs, each.exact, each.allowed) for dtype, each in narrow.items()}
    _, notes = adopt_checked(kernel, bars, ports, report.tolerance)
    report = dataclasses.replace(report, schedule=kernel.describe(), notes=with_notes(report.notes, notes))
    if report.error is None:
        measured_on = f"{len(probes.exact)} stored probe tokens at load, against the planned graph"
        report = dataclasses.replace(report, error=error, measured_on=measured_on)
    return Compiled(
        kernel, ports, report, dataclasses.replace(options, target="cuda", tolerance=report.tolerance)
    )


def with_notes(stored: list[str], found: list[str]) -> list[str]:
    """A saved report's notes, with this GPU's in place of those on the machine that saved it."""
    outdated = ("this machine cannot run", *(f"{dtype} tensors take" for dtype in _DTYPES))
    return [*(note for note in stored if not note.startswith(outdated)), *found]


def stored_weights(file: Reader, header: Header) -> list[Weight]:
    """Copies of a GPU block's weights."""
    parts = header["weight_names"], header["builds"][0]["weights"], described_weights(header["graph"])
    return [
        Weight(str(label), file.section(where).view(_DTYPES[dtype]).reshape(shape), format)
        for label, where, (shape, dtype, format) in zip(*parts, strict=True)
    ]


def stored_code(file: Reader, entry: Header) -> GpuCode:
    return GpuCode(
        json.loads(file.section(entry["sources"]).tobytes()),
        entry["target"],
        {name: file.section(where).tobytes() for name, where in entry["cubins"].items()},
        {
            key: {int(n): schedule for n, schedule in ranges.items()}
            for key, ranges in entry["schedules"].items()
        },
    )
