"""Results as a table, for a terminal or for Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ffncc.support.text import printable


@dataclass(frozen=True)
class Table:
    """A titled table of plain text. The first column names the row, and the others hold figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @staticmethod
    def of(title: str, rows: Sequence[Mapping[str, str]], notes: Iterable[str] = ()) -> "Table":
        """Makes a table from rows that map each heading to a figure."""
        return Table(title, list(rows[0]), [list(row.values()) for row in rows], list(notes))

    def markdown(self) -> str:
        rule = "| --- |" + " ---: |" * (len(self.header) - 1)
        header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in (self.header, *self.rows))
        notes = "".join(f"\n- {_escaped(note)}" for note in self.notes)
        return "\n".join([f"**{_escaped(self.title)}**", "", header, rule, *rows, notes]).rstrip() + "\n"

    def __str__(self) -> str:
        rows = [list(map(printable, row)) for row in (self.header, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows]
        lines.insert(1, "-" * len(lines[0]))
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes), ""])


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<|&]", r"\\\g<0>", printable(text))
