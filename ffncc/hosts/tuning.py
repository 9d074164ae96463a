"""Shares one tuning budget between the shapes of a model's blocks."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

from ffncc.backend import NarrowKernel, Tunable
from ffncc.compiler.build import check, tune_checked, tune_narrow
from ffncc.compiler.narrow import narrow_probes
from ffncc.hosts.subgraph import Subgraph
from ffncc.runtime.compiled import Compiled
from ffncc.support.errors import AccuracyError


def tune_shapes(
    blocks: Mapping[Subgraph, Compiled], seconds: float, dtypes: Mapping[Subgraph, str | None] = {}
) -> None:
    """Search on the first block of each shape. The others take its schedules, and are checked again.

    `dtypes` name the 16-bit programs that serve the model's own tensors, on a GPU.
    """
    shapes = defaultdict(list)
    for subgraph, compiled in blocks.items():
        if isinstance(compiled.kernel, Tunable):
            shapes[_program(compiled, dtypes.get(subgraph)).tuning_key].append(subgraph)
        else:
            _amend(compiled, notes=[*compiled.report.notes, "tune has no effect on this kernel"])
    for subgraphs in shapes.values():
        tuning = None
        for subgraph in subgraphs:
            compiled, reference = blocks[subgraph], subgraph.reference()
            dtype, ports, name = dtypes.get(subgraph), subgraph.graph.ports, subgraph.graph.name
            kernel = _program(compiled, dtype)
            options = dataclasses.replace(compiled.options, tune=seconds / len(shapes))
            narrow = narrow_probes(reference, dtype) if dtype else None
            tuning = tuning or (
                tune_narrow(narrow, kernel, ports, options, name)
                if narrow
                else tune_checked(reference, kernel, options, name)
            )
            for result in tuning.ranges:
                kernel.set_schedule(result.tokens, result.after)
            if narrow:
                error, is_right = narrow.check(kernel, ports, options.tolerance)
            else:
                measured = check(reference, kernel, options.tolerance)
                error, is_right = measured.error, measured.ok
            if not is_right:
                raise AccuracyError(f"{name}: with the tuned schedules its error is {error:.2e}")
            ranges = [dataclasses.asdict(result) for result in tuning.ranges]
            _amend(compiled, schedule=compiled.kernel.describe(), tuning=ranges, tuning_table=str(tuning))


def _program(compiled: Compiled, dtype: str | None) -> Tunable:
    kernel = compiled.kernel
    return kernel.narrow[dtype] if isinstance(kernel, NarrowKernel) and dtype else cast(Tunable, kernel)


def _amend(compiled: Compiled, **changes: Any) -> None:
    compiled.report = dataclasses.replace(compiled.report, **changes)
