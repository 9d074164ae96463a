"""What `verify` gives, for a block or a whole model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ffncc.support.text import printable


@dataclass(frozen=True)
class BackendResult:
    """One backend's worst `token` and its `error`. Both are None if the backend could not run it."""

    backend: str
    ok: bool
    error: float | None
    token: int | None
    plan: str
    cause: str | None = None  # of a failure: the first pass or node that diverges


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`. It is true if every backend passed, and prints as a table."""

    name: str
    tolerance: float
    measured_on: str
    results: list[BackendResult]
    notes: list[str]
    unit: str = "token"  # what a result's `token` counts: for a whole model, texts

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        width = max(len("backend"), *(len(result.backend) for result in self.results))
        row = f"{{:{width}}}  {{:>8}}  {{:>11}}  {{:6}}  {{}}".format
        lines = [
            f"{self.name} against float64, on {self.measured_on}, at tolerance {self.tolerance:g}",
            row("backend", "error", f"worst {self.unit}", "result", "plan"),
        ]
        for r in self.results:
            figures = ("-", "-") if r.error is None else (f"{r.error:.2e}", r.token)
            lines.append(row(r.backend, *figures, "ok" if r.ok else "FAILED", r.plan))
        lines += [f"{result.backend}: {result.cause}" for result in self.results if result.cause]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(map(printable, lines))
