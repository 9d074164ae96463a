"""Pieces of the frontends' error messages."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ffncc.support.errors import Error

GGUF = "ffncc does not read GGUF files; give the checkpoint that it was converted from"

_LONGEST_WORD = 64
_LIKENESS = 0.75  # Two swapped letters of four pass; `position` for `epsilon` does not.


def suggest(word: object, choices: Collection[str]) -> str:
    """The end of an error message: the choice that is closest to `word`, and all the choices."""
    text = str(word)[:_LONGEST_WORD].lower()
    close = difflib.get_close_matches(text, list(choices), cutoff=_LIKENESS) or [
        *filter(text.startswith, choices)
    ]
    return (f"did you mean {close[0]!r}? Use" if close else "use") + f" one of: {', '.join(choices)}"


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Starts the message of every error raised inside with the name of the source that it is about."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(source):
            error.args = (f"{source}: {error}",)
        raise
