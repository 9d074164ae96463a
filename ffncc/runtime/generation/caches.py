"""Keeps the caches of finished texts, so that a prompt which extends one is not read again."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ffncc.backend import DecodingKernel, KeyValueCache

_MOST_IDLE = 8  # Bounds the memory that stays after a call with many prompts.


@dataclass(frozen=True, eq=False)
class _IdleCache:
    cache: KeyValueCache
    ids: Sequence[int]


class CachePool:
    """The caches that no generation is using. It needs no lock, so it also works after a fork."""

    def __init__(self, kernel: DecodingKernel) -> None:
        self._kernel = kernel
        self._idle: list[_IdleCache] = []

    def take(self, prompt: list[int]) -> KeyValueCache:
        """A cache for one caller alone, which holds some of the prompt's first tokens, but never all."""
        while idle := self._idle.copy():
            shared = {each: _shared_length(each.ids, prompt[:-1]) for each in idle}
            best = max(idle, key=shared.__getitem__)
            try:
                self._idle.remove(best)
            except ValueError:  # Another thread took it.
                continue
            if shared[best] < best.cache.length:
                best.cache.truncate(shared[best])
            return best.cache
        return self._kernel.new_cache()

    def give_back(self, cache: KeyValueCache, ids: list[int]) -> None:
        """Takes a cache that holds the first `cache.length` of `ids`."""
        self._idle.append(_IdleCache(cache, ids[: cache.length]))
        del self._idle[:-_MOST_IDLE]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
