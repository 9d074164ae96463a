"""The report of a compile: what the compiler did and measured, as plain data and as text."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ffncc.support.text import printable


def _by_precision(precisions: Mapping[str, str]) -> list[str]:
    users = {kind: [name for name in precisions if precisions[name] == kind] for kind in precisions.values()}
    return [f"{', '.join(names)}: {kind}" for kind, names in users.items()]


def weights_row(parameters: int, weight_bytes: int) -> tuple[str, str]:
    millions = f" ({parameters / 1e6:,.1f} million)" if parameters >= 1e6 else ""
    return "weights", f"{parameters:,}{millions}, held in {weight_bytes:,} bytes"


def error_row(error: float | None, measured_on: str, tolerance: float) -> tuple[str, str]:
    measured = "unchecked" if error is None else f"{error:.2e} on {measured_on}"
    return "error", f"{measured} (tolerance {tolerance:g})"


def format_rows(rows: list[tuple[str, str]]) -> str:
    width = max(len(heading) for heading, _ in rows)
    return "\n".join(printable(f"{heading:{width}}  {text}") for heading, text in rows)


@dataclass(frozen=True)
class Trial:
    """One plan that the planner considered."""

    gelu: str | None
    precisions: dict[str, str]
    time: float  # as a share of the float32 plan's
    error: float
    measured: bool  # If not, `error` is an estimate.
    chosen: bool = False
    redone: float = 0  # the share of tokens that its guard redoes, which `time` counts
    verdict: str = ""  # why it was ruled out, if it was

    @property
    def label(self) -> str:
        kinds = set(self.precisions.values())
        parts = _by_precision(self.precisions) if len(kinds) > 1 else [*kinds]
        return "; ".join(parts + [f"GELU {self.gelu}"] * bool(self.gelu))


@dataclass(frozen=True, repr=False)
class Report:
    """What the compiler did to one block, and the error that it measured."""

    name: str
    backend: str
    target: str
    d_model: int
    d_out: int
    parameters: int  # of the graph as written
    weight_bytes: int  # as compiled
    flops_per_token: int  # as compiled
    passes: dict[str, list[str]]  # each pass that fired, and what it changed
    gelu: str | None
    precisions: dict[str, str]  # by the name of each matmul's matrix
    schedule: dict[str, str]  # the kernel's own description
    tolerance: float
    error: float | None  # None if the kernel could not be run here
    measured_on: str
    ir_before: str
    ir_after: str
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tuning: list[dict[str, Any]] = field(default_factory=list)  # for each range of token counts
    tuning_table: str = ""
    redone: float | None = None  # the share of the planning tokens that the guard redoes; None without one
    ports: str = ""  # the widths of all inputs and outputs

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        return cls(**{**data, "trials": [Trial(**trial) for trial in data["trials"]]})

    def rows(self) -> list[tuple[str, str]]:
        """The text's lines, each as a heading and what follows it."""
        guard = f"redoes any token that could pass the tolerance: {self.redone or 0:.1%} of those planned on"
        return [
            ("block", f"{self.name}, {self.ports or f'{self.d_model} -> {self.d_out}'}"),
            weights_row(self.parameters, self.weight_bytes),
            ("backend", f"{self.backend}, for target {self.target}"),
            *(("pass", f"{name}: {'; '.join(changes)}") for name, changes in self.passes.items()),
            *([("gelu", self.gelu)] if self.gelu else []),
            *(("precision", line) for line in _by_precision(self.precisions)),
            *self.schedule.items(),
            *(("tuning", line) for line in self.tuning_table.splitlines()),
            *([] if self.redone is None else [("guard", guard)]),
            error_row(self.error, self.measured_on, self.tolerance),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        return format_rows(self.rows())
