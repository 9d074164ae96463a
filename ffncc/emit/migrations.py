"""Reads the folders that ffncc 0.1.0 emitted."""

import json
from pathlib import Path

import numpy as np

from ffncc.emit.files import reading_part
from ffncc.ir import Graph, Weight
from ffncc.ir.record import Record, described_weights, from_record
from ffncc.runtime.report import Report

MANIFEST, _WEIGHTS = "block.json", "weights.npz"


def read_first_release(folder: Path) -> tuple[Graph, Report]:
    with reading_part(folder / MANIFEST) as path:
        manifest = json.loads(path.read_bytes())
        record, report = manifest["graph"], Report.from_dict(manifest["report"])
        if manifest["random_weights"]:
            return from_record(record, drawn_weights(record), report.name), report
        described = list(zip(manifest["weight_names"], described_weights(record), strict=True))
        with reading_part(folder / _WEIGHTS) as path, np.load(path) as archive:
            weights = [
                Weight(name, bits.view(dtype).reshape(shape), format)
                for bits, (name, (shape, dtype, format)) in zip(archive.values(), described, strict=True)
            ]
        return from_record(record, weights, report.name), report


def drawn_weights(record: Record) -> list[Weight]:
    """Draws seeded weights for a graph that travels without its own. Stored folders rely on these values."""
    rng, weights = np.random.default_rng(0), []
    for place, (shape, dtype, format) in enumerate(described_weights(record)):
        values = rng.standard_normal(shape, np.float32)
        values *= shape[-1] ** -0.5 if values.ndim > 1 else 0.5
        weights.append(Weight(f"w{place}", values.astype(dtype, copy=False), format))
    return weights
