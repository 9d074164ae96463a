"""Turns a compiled block into the sections and the header of a file."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from ffncc.backend import GpuCode
from ffncc.compiler.bundle import Bundle, probes_for
from ffncc.compiler.check import Reference
from ffncc.compiler.narrow import narrow_probes
from ffncc.compiler.variants import Variant, Variants
from ffncc.ir import Weight
from ffncc.ir.record import Record, from_record
from ffncc.runtime.container import Header, Writer
from ffncc.runtime.probes import Probes
from ffncc.runtime.report import Report
from ffncc.support.arrays import Ports
from ffncc.support.version import __version__


def add_variants(writer: Writer, variants: Variants, errors: Sequence[float | None]) -> list[Header]:
    """Adds the weights once and each variant's code, and gives the entries that `read_build` takes."""
    stored = variants.stored
    weights = {"weights": writer.add(stored.weights), "cold_weights": writer.add(stored.cold_weights)}
    return [
        _add_code(writer, variant) | weights | {"error": error}
        for variant, error in zip(variants.each, errors, strict=True)
    ]


def _add_code(writer: Writer, variant: Variant) -> Header:
    build, repack = variant.build, None
    if variant.copies is not None:
        sizes = {"weight_bytes": len(build.weights), "cold_weight_bytes": len(build.cold_weights)}
        repack = {"copies": writer.add(variant.copies), **sizes}
    return {
        "device": "cpu",
        "target": build.target.name,
        "description": build.description,
        "code": writer.add(build.image.to_bytes()),
        "repack": repack,
        "places": [[index, dataclasses.asdict(place)] for index, place in variant.places],
        "shared_scratch": build.shared_scratch,
        "thread_scratch": build.thread_scratch,
        "settings": build.settings,
    }


def add_block(writer: Writer, contents: Bundle) -> Header:
    """Adds a CPU block's sections, and gives its header."""
    builds = add_variants(writer, contents.variants, contents.errors)
    compiled = contents.compiled
    return _header(
        writer, compiled.ports, contents.record, contents.names, compiled.report, contents.probes, builds
    )


def add_gpu_block(
    writer: Writer, record: Record, weights: list[Weight], report: Report, code: GpuCode
) -> Header:
    """Adds a GPU block's sections, and gives its header.

    Weights lie as plain arrays. For 16-bit tensors, the probes' `allowed` holds PyTorch's errors.
    """
    planned = from_record(record, weights, report.name)
    dtypes = dict.fromkeys(
        str(each.w.values.dtype) for each in planned.matmuls if each.w.values.itemsize == 2
    )
    narrow = {dtype: narrow_probes(Reference(planned), dtype) for dtype in dtypes}
    build = {
        "device": "cuda",
        "target": code.arch,
        "weights": [writer.add(np.ascontiguousarray(weight.values).view(np.uint8)) for weight in weights],
        "sources": writer.add(json.dumps(code.sources).encode()),
        "cubins": {name: writer.add(cubin) for name, cubin in code.cubins.items()},
        "schedules": code.schedules,
        "narrow_probes": {
            dtype: _add_probes(writer, Probes(each.inputs, each.exact, each.torch_errors))
            for dtype, each in narrow.items()
        },
    }
    names, probes = [weight.name for weight in weights], probes_for(planned, report.tolerance)
    return _header(writer, planned.ports, record, names, report, probes, [build])


def _header(
    writer: Writer,
    ports: Ports,
    record: Record,
    names: list[str],
    report: Report,
    probes: Probes,
    builds: Sequence[object],
) -> Header:
    return {
        "written_by": __version__,
        "ports": dataclasses.asdict(ports),
        "graph": record,
        "weight_names": names,
        "report": report.to_dict(),
        "probes": _add_probes(writer, probes),
        "builds": builds,
    }


def _add_probes(writer: Writer, probes: Probes) -> Header:
    return {
        "inputs": [writer.add(rows) for rows in probes.inputs],
        "exact": writer.add(probes.exact),
        "allowed": writer.add(probes.allowed),
    }
