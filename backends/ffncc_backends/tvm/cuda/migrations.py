"""Reads the tuning records that ffncc 0.1.0 wrote for a GPU."""

from contextlib import suppress

from ffncc.backend import Schedule
from ffncc.cache import digest
from ffncc_backends.tvm.cuda import tiles
from ffncc_backends.tvm.cuda.driver import Gpu
from ffncc_backends.tvm.cuda.plan import LaunchPlan
from ffncc_backends.tvm.migrations import released_record


def released_schedules(plan: LaunchPlan, gpu: Gpu) -> dict[int, Schedule]:
    """Returns a record's schedules by range, under this plan's knob names. Their values are unchecked."""
    offered = repr((tiles.EXACT_TILES, tiles.ROUNDED_TILES)).replace("TileShape", "Tile")  # as 0.1.0 named it
    device = gpu.name, gpu.arch, gpu.processors, offered
    groups, stored = released_record(plan.graph, lambda record: digest("cuda", record, *device))
    places = {weight: place for place, step in plan.matmuls.items() for weight in step.panel.weights}
    names = [f"{knob}_{places[group.matmuls[0].w]}" for group in groups for knob in ("splits", "tile")]
    schedules: dict[int, Schedule] = {}
    with suppress(ValueError):
        for tokens, old in stored.items():
            knobs = sorted(old, key=lambda knob: (int(knob.rpartition("_")[2]), knob))
            schedules[tokens] = {name: old[knob] for name, knob in zip(names, knobs, strict=True)}
    return schedules
