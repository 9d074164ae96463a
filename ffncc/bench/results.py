"""What a race measured, as data and as tables."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import geometric_mean, median
from typing import Any, Literal, NamedTuple, get_args

from ffncc.bench.table import Table
from ffncc.compiler.roofline import Roofline
from ffncc.support.errors import AccuracyError
from ffncc.support.units import format_seconds

Role = Literal["subject", "rival", "shown"]

_LEAST_ROUNDS = 5  # With fewer, even the least and the greatest ratio are poor bounds.


class Verdict(NamedTuple):
    """The worst token's error, and whether it holds the tolerance, if there is one to hold."""

    error: float
    ok: bool | None = None
    figures: Mapping[str, float] = {}  # of a whole model's answers, by name


@dataclass(frozen=True)
class Timings:
    """One contender's results in one cell. `turns` has, for each round, the seconds of each pass."""

    turns: Sequence[Sequence[float]]
    verdict: Verdict
    facts: Mapping[str, Any]

    @cached_property
    def passes(self) -> list[float]:
        return sorted(seconds for turn in self.turns for seconds in turn)

    def seconds(self, best: bool = False) -> float:
        return self.passes[0] if best else median(self.passes)

    def to_dict(self) -> dict[str, Any]:
        times = {"median_seconds": self.seconds(), "best_seconds": self.seconds(best=True)}
        counts = {"passes": len(self.passes), "round_seconds": list(map(median, self.turns))}
        error, ok, figures = self.verdict
        return {**times, **counts, "error": error, "ok": ok, **figures, **self.facts}


@dataclass(frozen=True)
class Cell:
    """One block or model at one token count. `roof` has the machine's limits, where they were measured."""

    block: str
    tokens: int
    roles: Mapping[str, Role]
    entries: Mapping[str, Timings]
    failures: Mapping[str, str]
    roof: Roofline | None = None
    workload: str | None = None  # of a whole model

    def named(self, role: Role) -> list[str]:
        return [name for name in self.entries if self.roles[name] == role]

    @property
    def ours(self) -> Timings:
        return self.entries[self.named("subject")[0]]

    @property
    def fastest_rival(self) -> str | None:
        return min(self.named("rival"), key=lambda name: self.entries[name].seconds(), default=None)

    def ratio(self, name: str | None = None, best: bool = False) -> float | None:
        """That contender's time over ours; by default the fastest rival's."""
        names = self.entries.keys() & [name] if name else self.named("rival")
        return min((self.entries[n].seconds(best) / self.ours.seconds(best) for n in names), default=None)

    def paired(self, entry: Timings) -> tuple[float, float, float]:
        """The median of an entry's ratios within each round, between its 95% bounds by the sign test."""
        ratios = sorted(median(a) / median(b) for a, b in zip(entry.turns, self.ours.turns, strict=True))
        outside = max(0, math.floor(len(ratios) / 2 - math.sqrt(len(ratios))))
        return ratios[outside], median(ratios), ratios[-1 - outside]

    def require_accuracy(self) -> None:
        if self.ours.verdict.ok is False:
            where = f"{self.block} at {self.tokens} tokens"
            raise AccuracyError(f"{where}: error {self.ours.verdict.error:.2e} is past the tolerance")

    def to_dict(self) -> dict[str, Any]:
        data = {
            "block": self.block,
            "tokens": self.tokens,
            "subject": self.named("subject")[0],
            "rivals": self.named("rival"),
            "entries": {name: e.to_dict() | {"paired": self.paired(e)} for name, e in self.entries.items()},
            "failures": self.failures,
            "fastest_rival": self.fastest_rival,
            "ratio": self.ratio(),
            "best_ratio": self.ratio(best=True),
        }
        if self.workload:
            data["workload"] = self.workload
        if roof := self.roof:
            data |= {"roof": dataclasses.asdict(roof), "bound": roof.bound}
            data["share_of_limit"] = roof.least_seconds / self.ours.seconds()
            data["best_share_of_fma"], data["best_share_of_bandwidth"] = roof.shares(self.ours.seconds(True))
        return data


class Findings(NamedTuple):
    """What a command prints, as JSON or as tables, and the cells that it came from."""

    data: dict[str, Any]
    tables: Sequence[Table]
    cells: Sequence[Cell] = ()


@dataclass(frozen=True)
class RaceResults:
    """The cells of one race, which have the same contenders, and their summaries and tables."""

    cells: Sequence[Cell]
    settings: Mapping[str, Any]
    about: Callable[[Cell], dict[str, str]] = lambda cell: {}  # more columns, to go beside the errors

    def summary(self, name: str | None = None, best: bool = False) -> dict[str, float] | None:
        ratios = [ratio for cell in self.cells if (ratio := cell.ratio(name, best))]
        if not ratios:
            return None
        return {"geometric_mean": geometric_mean(ratios), "minimum": min(ratios), "cells": len(ratios)}

    def to_dict(self) -> dict[str, Any]:
        data = {**self.settings, "roles": self.cells[0].roles, "versions": self.versions}
        data["cells"] = [cell.to_dict() for cell in self.cells]
        for key, best in (("ratio", False), ("best_ratio", True)):
            data[key] = self.summary(best=best)
            data[f"{key}s"] = {name: self.summary(name, best) for name in self._names("rival", "shown")}
        return data

    def tables(self) -> list[Table]:
        def ratio(cell: Cell, entry: Timings) -> str:
            low, middle, high = cell.paired(entry)
            bounded = low < high and len(entry.turns) >= _LEAST_ROUNDS
            return f"{middle:.2f}" + f" ({low:.2f}–{high:.2f})" * bounded

        title = "The worst token's error against float64"
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        errors = self.rows(lambda _, entry: f"{entry.verdict.error:.1e}", self.about)
        tables = [Table.of(title, errors, [f"Versions: {versions}."])]
        if self._names("rival", "shown"):
            tables.append(Table.of("Time over ffncc's, round by round, with bounds", self.rows(ratio)))
        return [*tables, self._times(best=True), self._times(best=False)]

    def rows(
        self, figure: Callable[[Cell, Timings], str], more: Callable[[Cell], dict[str, str]] = lambda cell: {}
    ) -> list[dict[str, str]]:
        """A row for each cell, with a column for each contender."""
        return [
            {"block": cell.block, "tokens": str(cell.tokens)}
            | {name: "not run" if name in cell.failures else "-" for name in self._names(*get_args(Role))}
            | {name: figure(cell, entry) for name, entry in cell.entries.items()}
            | more(cell)
            for cell in self.cells
        ]

    def failures(self) -> list[str]:
        found = dict.fromkeys(failure for cell in self.cells for failure in cell.failures.items())
        return [f"{name} did not run: {why}" for name, why in found]

    def _names(self, *roles: Role) -> list[str]:
        present = {name for cell in self.cells for name in (*cell.entries, *cell.failures)}
        return [name for name, role in self.cells[0].roles.items() if role in roles and name in present]

    @property
    def versions(self) -> dict[str, str]:
        return {name: e.facts["version"] for cell in self.cells for name, e in cell.entries.items()}

    def _times(self, best: bool) -> Table:
        rivals = self._names("rival")
        fastest = "the fastest of " * (len(rivals) > 1) + ", ".join(rivals)
        labels: dict[str | None, str] = {None: f"Ratio, {fastest}"}
        labels |= {name: f"Not in the ratio: {name}" for name in self._names("shown")}
        notes = [
            f"{label} over ffncc: geometric mean {of['geometric_mean']:.2f}, minimum {of['minimum']:.2f}."
            for name, label in labels.items()
            if (of := self.summary(name, best))
        ]
        settings = "".join(f"; {name}: {value}" for name, value in self.settings.items())
        title = f"{'Best pass' if best else 'Median time'} for one layer{settings}"
        rows = self.rows(lambda _, entry: format_seconds(entry.seconds(best)), partial(_comparison, best))
        return Table.of(title, rows, notes if best else notes + self.failures())


def _comparison(best: bool, cell: Cell) -> dict[str, str]:
    """Gives the columns that compare ffncc with its rivals, and with the machine's limits."""
    ratio, seconds = cell.ratio(best=best), cell.ours.seconds(best)
    figures = {"ratio": f"{ratio:.2f}" if ratio else "-"}
    if (roof := cell.roof) and best:
        fma, bandwidth = roof.shares(seconds)
        figures["FMA peak"] = f"{fma:.0%} of {roof.fma_flops / 1e9:,.0f} GFLOP/s"
        figures["bandwidth"] = f"{bandwidth:.0%} of {roof.bytes_per_second / 1e9:.1f} GB/s"
    if roof:
        figures["limit"] = f"{roof.least_seconds / seconds:.0%} of {roof.bound}"
    return figures
