"""What the compiler did to a whole model and measured, as plain data and as text."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ffncc.runtime.report import error_row, format_rows, weights_row


@dataclass(frozen=True, repr=False)
class ModelReport:
    """The report of a compiled model."""

    name: str
    task: str
    backend: str
    target: str
    parameters: int  # of the model as written
    weight_bytes: int  # as compiled
    flops_per_token: int  # of the matmuls that every token goes through
    passes: dict[str, int]  # each pass that fired, and how many changes it made
    precisions: dict[str, int]  # how many matmuls have each
    schedule: dict[str, str]  # the kernel's own description
    tolerance: float
    error: float | None  # None if the kernel could not be run here
    measured_on: str
    ir_before: str
    ir_after: str
    notes: list[str] = field(default_factory=list)
    tuning_table: str = ""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ModelReport":
        return cls(**data)

    def rows(self) -> list[tuple[str, str]]:
        """The text's lines, each as a heading and what follows it."""
        return [
            ("model", f"{self.name}, {self.task}"),
            weights_row(self.parameters, self.weight_bytes),
            ("backend", f"{self.backend}, for target {self.target}"),
            *(("pass", f"{name}: {_counted(count, 'change')}") for name, count in self.passes.items()),
            *(
                ("precision", f"{_counted(count, 'matmul')}: {kind}")
                for kind, count in self.precisions.items()
            ),
            *self.schedule.items(),
            *(("tuning", line) for line in self.tuning_table.splitlines()),
            error_row(self.error, self.measured_on, self.tolerance),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        return format_rows(self.rows())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
