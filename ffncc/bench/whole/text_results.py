"""The results of the race from texts to answers: its standings, tables and chart."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from markupsafe import Markup

from ffncc.bench.results import Cell, Timings
from ffncc.bench.table import Table
from ffncc.bench.whole.text_race import PEERS
from ffncc.explain import svg
from ffncc.support.limits import QUALITIES
from ffncc.support.units import format_seconds

# A peer within these on all of a model's workloads is as accurate as quality="high" promises.
_LEAST_COSINE, _MOST_LOGIT_ERROR = QUALITIES["high"]["min_cosine"], QUALITIES["high"]["max_logit_error"]
_EXACT = 1e-6  # On the chart, 1 − cosine is at least this.
_LABEL_HEIGHT, _LABEL_WIDTH = 14, 130

_FORMS = {peer.name: peer.form for peer in PEERS}


@dataclass(frozen=True)
class Standing:
    """The fastest of some peers' time over one of ffncc's, across the cells that have both."""

    contender: str
    against: str
    geometric_mean: float
    minimum: float
    worst_cell: str
    cells: int


class TextResults:
    """Cells of one or more models."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.names = list(dict.fromkeys(name for cell in cells for name in cell.entries))

    def worst(self, name: str, model: str | None = None) -> dict[str, float]:
        """A contender's least cosine and worst logit error: on one model, or on all."""
        cells = (cell for cell in self.cells if name in cell.entries and model in (None, cell.block))
        figures = [cell.entries[name].verdict.figures for cell in cells]
        return {
            key: worst(values)
            for key, worst in (("least_cosine", min), ("logit_error", max))
            if (values := [each[key] for each in figures if key in each])
        }

    def _is_accurate(self, name: str, model: str) -> bool:
        worst = self.worst(name, model)
        return (
            worst.get("least_cosine", 1) >= _LEAST_COSINE and worst.get("logit_error", 0) <= _MOST_LOGIT_ERROR
        )

    def standings(self) -> list[Standing]:
        int8, float32 = "the fastest int8 peer", "the fastest float32 peer"
        accurate = "the fastest peer that is accurate too"
        rivals: dict[str, Callable[[str, str], bool]] = {
            int8: lambda peer, _: _FORMS[peer] == "int8",
            accurate: self._is_accurate,
            float32: lambda peer, _: _FORMS[peer] == "float32",
        }
        races = [("ffncc-high", int8), ("ffncc-high", accurate), ("ffncc", float32), ("ffncc-fast", int8)]
        races += [("ffncc-onnx-high", int8), ("ffncc-onnx", float32)]
        races += [("ffncc-torch", float32), ("ffncc-compiled", float32)]
        standings = []
        for name, against in races:
            if ratios := _ratios(self.cells, name, rivals[against]):
                worst = min(ratios, key=ratios.__getitem__)
                mean = geometric_mean(ratios.values())
                standings.append(Standing(name, against, mean, ratios[worst], worst, len(ratios)))
        return standings

    def to_dict(self) -> dict[str, Any]:
        standings = {(each.contender, each.against): asdict(each) for each in self.standings()}
        in_onnx_runtime = (data for (name, _), data in standings.items() if name == "ffncc-onnx")
        return {
            "standings": list(standings.values()),
            "accuracy": {name: self.worst(name) for name in self.names},
            "onnx_ratio": next(in_onnx_runtime, None),
        }

    def tables(self) -> list[Table]:
        tables: list[Table] = []
        for model in dict.fromkeys(cell.block for cell in self.cells):
            tables += self._model_tables(model, [cell for cell in self.cells if cell.block == model])
        rows = [
            {"race": f"{each.contender} against {each.against}", "mean": f"{each.geometric_mean:.2f}"}
            | {"worst": f"{each.minimum:.2f}", "in": each.worst_cell, "cells": str(each.cells)}
            for each in self.standings()
        ]
        note = (
            f"Accurate means a least cosine of {_LEAST_COSINE}, or logits within {_MOST_LOGIT_ERROR}, "
            "on all of a model's workloads. Means are geometric."
        )
        misses = [
            f"{name} is past that limit on {model}."
            for name in ("ffncc-high", "ffncc-onnx-high")
            for model in dict.fromkeys(cell.block for cell in self.cells)
            if not self._is_accurate(name, model)
        ]
        return [*tables, Table.of("The peer's time over ffncc's", rows, [note, *misses])] if rows else tables

    def _model_tables(self, model: str, cells: Sequence[Cell]) -> Iterator[Table]:
        def row(name: str, figure: Callable[[Timings], str]) -> dict[str, str]:
            entries = {f"{cell.workload}": cell.entries.get(name) for cell in cells}
            return {"contender": name} | {
                label: figure(each) if each else "-" for label, each in entries.items()
            }

        names = [name for name in self.names if self.worst(name, model)]
        times = [
            row(name, lambda entry: format_seconds(entry.seconds())) | _accuracy(self.worst(name, model))
            for name in names
        ]
        failures = dict.fromkeys(failure for cell in cells for failure in cell.failures.items())
        notes = ["Tokens in a call: " + ", ".join(f"{cell.workload} {cell.tokens:,}" for cell in cells) + "."]
        notes += [f"{name} did not run: {why}" for name, why in failures]
        yield Table.of(f"{model}: the median time of a call", times, notes)
        searched = (row(name, _choices) for name in names)
        if choices := [each for each in searched if set(list(each.values())[1:]) != {"-"}]:
            yield Table.of(f"{model}: the best settings and batching, and the time if padded whole", choices)

    def chart(self, cpu: str) -> Markup:
        """Speed against accuracy, for the embedders; if there are none, for the models with logits."""
        embedded = [cell for cell in self.cells if "least_cosine" in cell.ours.verdict.figures]
        cells, shown = embedded or self.cells, TextResults(embedded or self.cells)
        has_peers = all(cell.named("rival") for cell in cells)
        points = {}
        for name in shown.names:
            entered = [cell for cell in cells if name in cell.entries]
            units = [cell.entries[cell.fastest_rival or ""] if has_peers else cell.ours for cell in entered]
            speed = geometric_mean(
                u.seconds() / c.entries[name].seconds() for u, c in zip(units, entered, strict=True)
            )
            worst = shown.worst(name)
            error = 1 - worst["least_cosine"] if embedded else worst["logit_error"]
            if math.isfinite(error):
                points[name] = max(error, _EXACT), speed
        x = svg.Axis(
            _EXACT / 2, 10 * max(error for error, _ in points.values()), svg.LEFT, svg.RIGHT, True, ".0e"
        )
        y = svg.Axis(0, 1.1 * max(speed for _, speed in points.values()), svg.BOTTOM, svg.TOP, False)
        error_title = "1 − least cosine" if embedded else "Worst logit error"
        unit = "the fastest float32 peer" if has_peers else cells[0].named("subject")[0]
        frame = svg.frame(x, y, f"{error_title}, against float32. {cpu}.", f"Speed, with {unit} as 1")
        legend = [
            *svg.legend(0, "ffncc", svg.COLOURS[0]),
            *svg.legend(1, "peers", svg.COLOURS[1], hollow=True),
        ]
        return svg.image("Speed against accuracy", [*frame, *legend, *_dots(x, y, points)])


def _ratios(cells: Sequence[Cell], name: str, is_rival: Callable[[str, str], bool]) -> dict[str, float]:
    """By cell, the fastest rival's time over the contender's. `is_rival` takes a peer and a model."""
    ratios = {}
    for cell in cells:
        times = [
            e.seconds() for peer, e in cell.entries.items() if peer in _FORMS and is_rival(peer, cell.block)
        ]
        if times and name in cell.entries:
            ratios[f"{cell.block}, {cell.workload}"] = min(times) / cell.entries[name].seconds()
    return ratios


def _accuracy(worst: dict[str, float]) -> dict[str, str]:
    if "least_cosine" in worst:
        return {"least cosine": f"{worst['least_cosine']:.5f}"}
    return {"worst logit error": f"{worst['logit_error']:.2g}"}


def _choices(entry: Timings) -> str:
    choices = ", ".join(filter(None, map(entry.facts.get, ("setting", "batching")))) or "-"
    padded = entry.facts.get("padded_seconds")
    return f"{choices}; {format_seconds(padded)}" if padded else choices


def _dots(x: svg.Axis, y: svg.Axis, points: dict[str, tuple[float, float]]) -> Iterator[Markup]:
    """Each label moves down until it is clear of those above it."""
    labels: list[tuple[float, float]] = []
    for name, (error, speed) in sorted(points.items(), key=lambda point: -point[1][1]):
        across, down, is_peer = x(error), y(speed), name in _FORMS
        yield svg.dot(across, down, svg.COLOURS[is_peer], is_peer, f"{name}: {speed:.2f}×, {error:.1e}", 5)
        above = [row for column, row in labels if abs(column - across) < _LABEL_WIDTH]
        labels.append((across, max(down + 4, max(above, default=0) + _LABEL_HEIGHT)))
        yield svg.text(across + 10, labels[-1][1], f"{name}, {speed:.2f}×")
