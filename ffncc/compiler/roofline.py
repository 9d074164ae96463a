"""Bounds a block's speed on this machine by Williams, Waterman and Patterson's roofline model."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from ffncc.backend import Kernel, MeteredBackend, Searchable, find_backend
from ffncc.ir.record import Record
from ffncc.runtime.report import Report
from ffncc.support.options import Options


@dataclass(frozen=True)
class Roofline:
    """One call's work, and the machine's limits. `peak_flops` is that of the kernel's own arithmetic."""

    flops: float
    bytes: float
    peak_flops: float
    fma_flops: float
    bytes_per_second: float

    @property
    def bound(self) -> str:
        return "memory" if self.bytes / self.bytes_per_second > self.flops / self.peak_flops else "arithmetic"

    @property
    def least_seconds(self) -> float:
        return max(self.bytes / self.bytes_per_second, self.flops / self.peak_flops)

    def shares(self, seconds: float) -> tuple[float, float]:
        """Returns the shares of the FMA peak and of the bandwidth that a call of `seconds` reaches."""
        return self.flops / seconds / self.fma_flops, self.bytes / seconds / self.bytes_per_second

    @staticmethod
    def highest(roofs: "Sequence[Roofline]") -> "Roofline":
        """Combines several readings for one call, keeping the best of each limit."""
        return Roofline(*map(max, zip(*map(astuple, roofs), strict=True)))


class RooflineMeter:
    """Measures a block's rooflines, on its target and threads."""

    def __init__(self, kernel: Kernel, record: Record, report: Report, options: Options) -> None:
        self.kernel, self.record, self.report = kernel, record, report
        backend = find_backend("tvm")
        assert isinstance(backend, MeteredBackend)
        self.measure = backend.meter(options)

    def roofs(self, token_counts: Sequence[int], seconds: float) -> list[Roofline]:
        """Returns each token count's roofline, from one reading of about `seconds` for each limit."""
        limits, kernel, report = self.measure(seconds), self.kernel, self.report
        return [
            Roofline(
                tokens * report.flops_per_token,
                report.weight_bytes * share_read(self.record, tokens),
                kernel.peak_flops(limits, tokens) if isinstance(kernel, Searchable) else limits.fma_flops,
                limits.fma_flops,
                limits.bytes_per_second,
            )
            for tokens in token_counts
        ]


def share_read(record: Record, tokens: int) -> float:
    """The share of the weights that a call needs, if tokens choose experts evenly."""
    shapes = [weight["shape"] for weight in record["weights"]]
    top_k = next((node["rule"]["routing"]["top_k"] for node in record["nodes"] if node["op"] == "route"), 0)
    shares = [1 - (1 - top_k / shape[0]) ** tokens if len(shape) == 3 else 1 for shape in shapes]
    return float(np.average(shares, weights=[np.prod(shape) for shape in shapes]))
