"""Pieces of the frontends' error messages."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ffncc.errors import Error

_LONGEST_WORD = 64


def suggest(word: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word)[:_LONGEST_WORD].lower(), list(choices), n=1)
    return (f"did you mean {close[0]!r}? Use" if close else "use") + f" one of: {', '.join(choices)}"


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Start every error of the block with the source that it is about."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(source):
            error.args = (f"{source}: {error}",)
        raise
