"""The roofline as a self-contained SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from markupsafe import Markup

from ffncc.backend import Tunable
from ffncc.compiler.built import Built
from ffncc.compiler.roofline import Roofline
from ffncc.explain import svg
from ffncc.support.units import format_seconds

_LONGEST_NAMES = 26
_SAME_PEAK = 0.1  # Readings of one peak differ by less than this share.
_TOKEN_COUNTS, _REPEATS, _LIMIT_SECONDS = (1, 8, 32, 128, 512), 5, 0.5  # for a block that is in no race


@dataclass(frozen=True)
class Point:
    """One timed call on the chart. A `peer`'s point is hollow, and on no line."""

    series: str
    tokens: int
    roof: Roofline
    seconds: float
    peer: str | None = None


def of_block(block: Built) -> Markup:
    """Measure one block, and chart it."""
    assert isinstance(block.kernel, Tunable)
    roofs = block.roofline_meter().roofs(_TOKEN_COUNTS, _LIMIT_SECONDS)
    times = [median(map(block.kernel.time, [tokens] * _REPEATS)) for tokens in _TOKEN_COUNTS]
    return chart([Point(block.report.name, *call) for call in zip(_TOKEN_COUNTS, roofs, times, strict=True)])


def _ceilings(points: Sequence[Point]) -> dict[str, float]:
    """The FMA peak, and the highest peak of each block's own arithmetic, by their labels."""
    fma = max(point.roof.fma_flops for point in points)
    ranked = sorted(points, key=lambda point: point.roof.peak_flops)
    peaks = {point.series: point.roof.peak_flops for point in ranked}
    users: dict[float, list[str]] = {fma: []}
    for name, peak in reversed(peaks.items()):
        level = next((level for level in users if math.isclose(level, peak, rel_tol=_SAME_PEAK)), peak)
        users.setdefault(level, []).append(name)

    def label(level: float) -> str:
        names = svg.shortened(", ".join(users[level]), _LONGEST_NAMES)
        own = "kernel's peak" if len(users[level]) == len(peaks) else f"peak for {names}"
        return f"{'float32 FMA peak' if level == fma else own}, {level / 1e9:,.0f} GFLOP/s"

    return {label(level): level for level in users}


def chart(points: Sequence[Point]) -> Markup:
    roofs, bytes_per_second = _ceilings(points), max(point.roof.bytes_per_second for point in points)
    intensities = [p.roof.flops / p.roof.bytes for p in points]
    intensities += [peak / bytes_per_second for peak in roofs.values()]
    x = svg.Axis(min(intensities) / 1.6, max(intensities) * 2.5, svg.LEFT, svg.RIGHT)
    rates = [p.roof.flops / p.seconds for p in points] + [*roofs.values(), x.low * bytes_per_second]
    y = svg.Axis(min(rates) / 1.2e9, max(rates) * 1.4e-9, svg.BOTTOM, svg.TOP)
    frame = svg.frame(x, y, "FLOP per byte of weights read", "GFLOP/s")
    return svg.image("Roofline", [*frame, *_roofs(x, y, roofs, bytes_per_second), *_series(x, y, points)])


def _roofs(x: svg.Axis, y: svg.Axis, roofs: Mapping[str, float], bytes_per_second: float) -> Iterator[Markup]:
    def on_slope(flops: float) -> tuple[float, float]:
        return x(flops / bytes_per_second), y(flops / 1e9)

    (x0, y0), (x1, y1) = slope = on_slope(x.low * bytes_per_second), on_slope(max(roofs.values()))
    yield svg.line(slope, svg.INK, 2)
    label, angle = f"memory, {bytes_per_second / 1e9:.1f} GB/s", math.degrees(math.atan2(y1 - y0, x1 - x0))
    yield svg.text((2 * x0 + x1) / 3 - 8, (2 * y0 + y1) / 3 - 8, label, "middle", angle)
    last_row = -math.inf
    for label, peak in sorted(roofs.items(), key=lambda roof: -roof[1]):
        corner = on_slope(peak)
        yield svg.line([corner, (svg.RIGHT, corner[1])], svg.INK, 2)
        last_row = max(corner[1] - 6, last_row + 14)
        yield svg.text(corner[0] + 24, last_row, label)


def _series(x: svg.Axis, y: svg.Axis, points: Sequence[Point]) -> Iterator[Markup]:
    def place(point: Point) -> tuple[float, float]:
        return x(point.roof.flops / point.roof.bytes), y(point.roof.flops / point.seconds / 1e9)

    names = list(dict.fromkeys(point.series for point in points))
    for row, name in enumerate(names):
        colour = svg.COLOURS[row % len(svg.COLOURS)]
        members = [point for point in points if point.series == name]
        yield svg.line(sorted(place(point) for point in members if not point.peer), colour)
        for point in members:
            tip = f"{name}, {point.tokens} tokens, {point.peer or 'ffncc'}: {format_seconds(point.seconds)}"
            yield svg.dot(*place(point), colour, bool(point.peer), tip)
            if len(names) == 1 and not point.peer:
                yield svg.text(place(point)[0] + 6, place(point)[1] + 16, str(point.tokens))
        yield from svg.legend(row, name, colour)
    if any(point.peer for point in points):
        yield from svg.legend(len(names) + 1, "ffncc", svg.INK)
        yield from svg.legend(len(names) + 2, "the fastest peer", svg.INK, hollow=True)
