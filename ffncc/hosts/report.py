"""The report of what `accelerate` did to a model."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field

from ffncc.backend import find_backend
from ffncc.compiler.budget.quality import Quality
from ffncc.ir import Activation, Graph, Input, Pointwise
from ffncc.runtime.report import Report
from ffncc.support.limits import Promise
from ffncc.support.options import Options
from ffncc.support.text import printable

LOG = logging.getLogger("ffncc")


@dataclass(frozen=True)
class Replaced:
    """The report's entry for one part of a model that got a kernel."""

    kind: str  # such as ffn, experts, dense or norm
    form: str  # the block's operations
    report: Report
    why_float32: str | None  # None if it multiplies no matrix in float32
    narrow: str | None = None  # on a GPU, the 16-bit dtype in which it multiplies the model's tensors

    def __str__(self) -> str:
        precisions = self.narrow or " | ".join(dict.fromkeys(self.report.precisions.values()))
        text = f"{self.form}; {precisions}" if precisions else self.form
        return f"{text} ({self.why_float32})" if self.why_float32 else text


def form_of(graph: Graph) -> str:
    steps = (node for node in graph.nodes if not isinstance(node, Input))
    return " ".join(node.function if isinstance(node, Activation | Pointwise) else node.op for node in steps)


def why_float32(report: Report, options: Options, reason: str | None) -> str | None:
    """Says why a block multiplies in float32. `options` are the whole model's, and `reason` its planner's."""
    kept = list(report.precisions.values()).count("float32")
    if not kept:
        return None
    if not options.allows_rounding:
        return "the tolerance allows no rounding"
    if not find_backend(options.backend).abilities(options).precisions:
        return f"the {options.backend} backend has no narrower arithmetic for this target"
    if reason:
        return reason
    if any(list(trial.precisions.values()).count("float32") < kept for trial in report.trials):
        return "narrower formats lose more than the tolerance"
    return "no narrower format is both faster and safe without a sample"


class Pauses(dict[str, str]):
    """The blocks that ran their own code at their last call, each with the cause."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._logged: set[str] = set()

    def begin(self, path: str, cause: str) -> None:
        if self.get(path) != cause:
            self[path] = cause
            if (line := _pattern(f"{path}: {cause}")) not in self._logged:
                self._logged.add(line)
                LOG.warning("%s", printable(f"{path} runs its own code, and not its kernel, as {cause}"))

    def end(self, path: str) -> None:
        self.pop(path, None)


@dataclass(frozen=True, repr=False, kw_only=True)
class HostReport(Quality):
    """The parts of a model that were `replaced`, `left` or `paused`, by the host's names for them."""

    replaced: dict[str, Replaced]
    left: dict[str, str]
    tolerance: float
    promise: Promise | None = None  # if it was planned on a sample
    attention: int = 0  # how many calls of it got a kernel too
    attention_precisions: dict[str, int] = field(default_factory=dict)  # how many of those have each
    paused: Pauses = field(default_factory=Pauses)

    def __repr__(self) -> str:
        """Layers that differ only in their number share a line."""
        lines = Counter(f"replaced {_pattern(path)}: {each}" for path, each in self.replaced.items())
        lines.update({f"replaced attention: {name}": n for name, n in self.attention_precisions.items()})
        lines.update(f"left {_pattern(path)}: {reason}" for path, reason in self.left.items())
        lines.update(
            _pattern(f"paused {path}: runs its own code, as {why}") for path, why in self.paused.items()
        )
        worst = max((each.report.error or 0 for each in self.replaced.values()), default=0)
        summary = f"worst block's error {worst:.2e}; "
        if self.error is None:
            summary += f"the tolerance of {self.tolerance:g} is for each block, since there was no sample"
        else:
            summary += self.describe() + f" (tolerance {self.tolerance:g})" * (not self.promise)
        counted = [f"{count:3} {line}" for line, count in lines.items()]
        promised = [f"{heading}: {text}" for heading, text in (self.promise.rows() if self.promise else ())]
        return "\n".join(map(printable, [*counted, summary, *promised]))


def _pattern(path: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=[./])|(?<=_)\d+$", "*", path)
