"""Reads a user's file of texts, one on each line."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ffncc.support.errors import InputError, reason
from ffncc.support.inputs import AnyPath, protect

SAMPLE_CHARACTERS = 1 << 20  # Only so much of a file is read to plan or verify on.


class Line(NamedTuple):
    """A line that is not blank, without its line end. Lines are numbered from 1."""

    path: AnyPath
    number: int
    text: str

    def columns(self) -> tuple[str, ...]:
        """The line's one text, or the two that a tab separates."""
        columns = tuple(filter(str.strip, self.text.split("\t")))
        if len(columns) > 2:
            raise InputError(
                f"{self.path}: line {self.number} has {len(columns)} columns; "
                "give a text, or two and a tab between"
            )
        return columns


def read_lines(path: AnyPath, most_characters: int = sys.maxsize) -> Iterator[Line]:
    """The lines of a UTF-8 or UTF-16 file, as they are read. There is at least one."""
    protect(path)
    number, is_empty = 0, True
    try:
        with Path(path).expanduser().open("rb") as file:
            is_wide = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig") as text:
                while line := text.readline(most_characters):
                    number, most_characters = number + 1, most_characters - len(line)
                    if "\0" in line:
                        raise InputError(f"{path}: is not text; give a UTF-8 file with one text on each line")
                    if not line.isspace():
                        is_empty = False
                        yield Line(path, number, line.removesuffix("\n"))
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{path}: is not UTF-8 text ({error}); save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read it: {reason(error)}") from error
    if is_empty:
        raise InputError(f"{path}: is empty; give a file with one text on each line")
