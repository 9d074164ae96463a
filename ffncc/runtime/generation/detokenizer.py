"""Turns new tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Detokenizer:
    """The text that some tokens add after `context`, in pieces that later tokens cannot change.

    A token is decoded after those before it, because it may finish their character or need their space.
    Special tokens are left out, and so is everything from the first stop string on.
    """

    def __init__(self, tokenizer: "Tokenizer", context: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._context, self._waiting = list(context), list[int]()
        self._held = ""  # text that may be the start of a stop string
        self.stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """Takes more tokens, and gives the text that they settle."""
        self._waiting += tokens
        before = self._decode(self._context).rstrip("\ufffd")
        added = self._decode(self._context + self._waiting)[len(before) :]
        text = self._held + added
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if is_last:
            return text
        if not added or added.endswith("\ufffd"):  # The next token may finish this character.
            return ""
        self._context, self._waiting = self._waiting, []
        starts = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        settled = len(text) - max(starts, default=0)
        self._held = text[settled:]
        return text[:settled]
