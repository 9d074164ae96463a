"""Generation on a kernel that has no cache of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ffncc.backend import KeyValueCache, ModelKernel
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch


@dataclass
class _TokensSoFar:
    ids: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.ids)

    def truncate(self, length: int) -> None:
        del self.ids[length:]


@dataclass(frozen=True)
class RecomputingKernel:
    """A decoding kernel that reads the whole text again for each new token."""

    kernel: ModelKernel

    runs_here = True

    def __call__(self, batch: Batch) -> Array:
        return self.kernel(batch)

    def describe(self) -> dict[str, str]:
        return self.kernel.describe()

    def new_cache(self) -> KeyValueCache:
        return _TokensSoFar()

    def next_logits(self, batch: Batch, caches: Sequence[KeyValueCache], best: int = 0) -> Array:
        logits = []
        for cache, rows in zip(caches, batch.rows(), strict=True):
            assert isinstance(cache, _TokensSoFar)
            cache.ids += batch.ids[rows].tolist()
            logits.append(self.kernel(Batch.of([cache.ids]))[-1].copy())
        return np.stack(logits)
