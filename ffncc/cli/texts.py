"""Reads `--text` for a whole model."""

from pathlib import Path

from ffncc.support.interface import Interface
from ffncc.support.lines import SAMPLE_CHARACTERS, Line, read_lines


def input_of(line: Line, interface: Interface) -> str | tuple[str, ...]:
    """The line as a text, or as a pair if it has a tab and the model is a classifier or a tagger."""
    if interface.task not in ("classifier", "tagger"):
        return line.text
    sides = tuple(line.text.split("\t"))
    columns = sides if interface.takes_pairs and len(sides) == 2 else line.columns()
    return columns if len(columns) == 2 else columns[0]


def sample_texts(path: Path, interface: Interface) -> list[str | tuple[str, ...]]:
    return [input_of(line, interface) for line in read_lines(path, SAMPLE_CHARACTERS)]
