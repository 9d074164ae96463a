"""Draws a race's results on the roofline."""

from collections.abc import Sequence

from markupsafe import Markup

from ffncc.bench.results import Cell
from ffncc.explain.roofline import Point, chart


def of_cells(cells: Sequence[Cell]) -> Markup:
    points = []
    for cell in cells:
        assert cell.roof
        points.append(Point(cell.block, cell.tokens, cell.roof, cell.ours.seconds()))
        if peer := cell.fastest_rival:
            points.append(Point(cell.block, cell.tokens, cell.roof, cell.entries[peer].seconds(), peer))
    return chart(points)
