"""Token ids as a whole model takes them: every text's tokens end to end, with no padding."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ffncc.support.arrays import Array


@dataclass(frozen=True, eq=False)
class Batch:
    """Some texts as packed rows. Text `i` has the rows from `offsets[i]` up to `offsets[i + 1]`."""

    ids: Array  # int32
    types: Array  # int32: which text of a pair each token belongs to
    offsets: Array  # int64, from 0
    prompt_tokens: int = 0  # how many of each text's first tokens are an embedder's prompt

    @classmethod
    def of(
        cls,
        ids: Sequence[Sequence[int]],
        types: Sequence[Sequence[int]] | None = None,
        prompt_tokens: int = 0,
    ) -> "Batch":
        """Packs one list of ids for each text. Without `types`, every token has type 0."""
        offsets = np.array([0, *itertools.accumulate(map(len, ids))], np.int64)

        def packed(lists: Sequence[Sequence[int]]) -> Array:
            return np.fromiter(itertools.chain.from_iterable(lists), np.int32, offsets[-1])

        return cls(
            packed(ids),
            np.zeros(offsets[-1], np.int32) if types is None else packed(types),
            offsets,
            prompt_tokens,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    @cached_property
    def positions(self) -> Array:
        """Each token's place in its own text."""
        return np.asarray(np.arange(len(self.ids)) - np.repeat(self.offsets[:-1], self.lengths))

    def rows(self) -> list[slice]:
        """Each text's rows."""
        return [slice(start, stop) for start, stop in itertools.pairwise(self.offsets.tolist())]

    def texts(self, start: int, stop: int) -> "Batch":
        """The texts from `start` up to `stop`."""
        offsets = self.offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        return Batch(self.ids[rows], self.types[rows], offsets - offsets[0], self.prompt_tokens)

    def without_empty(self) -> "Batch":
        """The texts that have tokens."""
        return Batch(self.ids, self.types, np.unique(self.offsets), self.prompt_tokens)

    def pieces(self, most_tokens: int) -> Iterator["Batch"]:
        """Runs of whole texts with at most so many tokens. A longer text is a piece by itself."""
        start = 0
        while start < len(self):
            fitting = int(np.searchsorted(self.offsets, self.offsets[start] + most_tokens, "right")) - 1
            stop = max(start + 1, fitting)
            yield self.texts(start, stop)
            start = stop
