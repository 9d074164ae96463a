"""What the compiler did to a whole model and measured, as plain data and as text."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ffncc.runtime.report import error_row, format_rows, weights_row
from ffncc.support.limits import Promise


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
    promise: Promise | None = None  # If it has a limit, `tolerance` and `error` only check its code.
    eight_bit_share: float = 0  # of `flops_per_token`, with inputs and weights of at most 8 bits
    narrowed: dict[str, int] = field(default_factory=dict)  # how many other steps round, in each way

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ModelReport":
        return cls(**{**data, "promise": data["promise"] and Promise.from_dict(data["promise"])})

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
            *(("precision", f"{_counted(count, 'step')}: {kind}") for kind, count in self.narrowed.items()),
            *[("precision", f"{self.eight_bit_share:.0%} of the matmuls' work is 8-bit")]
            * bool(self.promise),
            *self.schedule.items(),
            *(("tuning", line) for line in self.tuning_table.splitlines()),
            *(
                self.promise.rows()
                if self.promise
                else [error_row(self.error, self.measured_on, self.tolerance)]
            ),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        return format_rows(self.rows())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
