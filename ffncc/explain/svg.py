"""The shapes of charts and drawings. Each is `Markup`, in which any plain string stays text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from ffncc.support.text import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
INK, GRID = "#30363d", "#e4e7eb"

# A chart's size, and the plot within it. The legend is to the plot's right.
WIDTH, HEIGHT = 860, 480
LEFT, RIGHT, TOP, BOTTOM = 64, 690, 20, 424
_LONGEST_LEGEND = 20


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = True
    tick_format: str = ",g"

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(v) if self.logarithmic else v for v in (self.low, self.high, value))
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.logarithmic:
            decades = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [digit * 10.0**power for power in decades for digit in (1, 3)[: 1 + (len(decades) < 7)]]
        else:
            decade = 10.0 ** math.floor(math.log10((self.high - self.low) / 8))
            step = next(decade * k for k in (1, 2, 5, 10) if decade * k * 8 >= self.high - self.low)
            values = [step * k for k in range(math.floor(self.low / step), math.ceil(self.high / step) + 1)]
        return [value for value in values if self.low <= value <= self.high]


def as_text(value: object) -> Markup:
    return value if isinstance(value, Markup) else Markup.escape(printable(str(value)))


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """Makes an element. An underscore in an attribute's name stands for a hyphen."""
    pairs = (Markup(' {}="{}"').format(key.replace("_", "-"), value) for key, value in attributes.items())
    inside = Markup().join(map(as_text, children))
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), inside)


def shortened(name: str, length: int) -> str:
    return name if len(name) <= length else "…" + name[1 - length :]


def image(title: str, parts: Iterable[Markup], width: float = WIDTH, height: float = HEIGHT) -> Markup:
    lines = Markup("\n").join(["", tag("title", title), *parts, ""])
    size = {"viewBox": f"0 0 {width} {height}", "width": width}
    font = {"font_family": "system-ui, sans-serif", "font_size": 12, "fill": INK}
    return tag("svg", lines, xmlns="http://www.w3.org/2000/svg", role="img", **size, **font)


def frame(x: Axis, y: Axis, x_title: str, y_title: str) -> Iterator[Markup]:
    yield tag("rect", width=WIDTH, height=HEIGHT, fill="#fff")
    for tick in x.ticks():
        yield line([(x(tick), TOP), (x(tick), BOTTOM)], GRID)
        yield text(x(tick), BOTTOM + 18, format(tick, x.tick_format), "middle")
    for tick in y.ticks():
        yield line([(LEFT, y(tick)), (RIGHT, y(tick))], GRID)
        yield text(LEFT - 8, y(tick) + 4, format(tick, y.tick_format), "end")
    yield line([(LEFT, TOP), (LEFT, BOTTOM), (RIGHT, BOTTOM)], INK)
    yield text((LEFT + RIGHT) / 2, BOTTOM + 42, x_title, "middle")
    yield text(14, (TOP + BOTTOM) / 2, y_title, "middle", -90)


def legend(row: int, name: str, colour: str, hollow: bool = False) -> Iterator[Markup]:
    level = TOP + 12 + 20 * row
    yield dot(RIGHT + 22, level, colour, hollow, name)
    yield text(RIGHT + 34, level + 4, shortened(name, _LONGEST_LEGEND))


def line(corners: Sequence[tuple[float, float]], colour: str, width: float = 1) -> Markup:
    path = " ".join(f"{x},{y}" for x, y in corners)
    return tag("polyline", points=path, fill="none", stroke=colour, stroke_width=width)


def dot(x: float, y: float, colour: str, hollow: bool, tip: str, radius: float = 4) -> Markup:
    fill = "none" if hollow else colour
    return tag("circle", tag("title", tip), cx=x, cy=y, r=radius, fill=fill, stroke=colour, stroke_width=1.5)


def text(x: float, y: float, words: str, anchor: str = "start", angle: float = 0) -> Markup:
    return tag("text", words, transform=f"translate({x:.1f} {y:.1f}) rotate({angle:.1f})", text_anchor=anchor)
