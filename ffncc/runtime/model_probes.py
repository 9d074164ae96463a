"""Token ids with their right answers, and the rule by which a whole model's kernel passes on them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ffncc.backend import DecodingKernel, ModelKernel
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch


class WorstAnswer(NamedTuple):
    """The largest error of any row of the answers, and the text that the row belongs to."""

    error: float
    text: int


@dataclass(frozen=True, eq=False)
class ModelProbes:
    """Texts and their float64 answers, as packed rows. They need only NumPy, so a saved model can keep them.

    `exact` has every `stride`th column of the answers, which keeps a language model's logits small.
    """

    batch: Batch
    exact: Array
    stride: int = 1
    decodes: bool = False  # whether the model can also go on from a cache

    @property
    def sizes(self) -> Array:
        """Each row's norm, or the median row's if that is more: a single logit may be near zero by chance."""
        sizes = np.linalg.norm(self.exact, axis=-1)
        return np.asarray(np.maximum(sizes, np.median(sizes)))

    def measure(self, kernel: ModelKernel) -> WorstAnswer:
        """Runs the kernel in each way that it can be run, and gives the worst of its answers."""
        return max(self._runs(kernel))

    def worst(self, answers: Array, rows: Array | slice = slice(None)) -> WorstAnswer:
        """Judges the answers for `rows`. An error is ‖answer − exact‖ / size, and infinite for a NaN."""
        answers, exact = answers[:, :: self.stride], self.exact[rows]
        if answers.shape != exact.shape:
            return WorstAnswer(math.inf, 0)
        with np.errstate(all="ignore"):
            distances = np.linalg.norm(answers - exact, axis=-1)
            errors = np.where(distances == 0, 0, distances / self.sizes[rows])
        errors[np.isnan(errors)] = np.inf
        texts = np.arange(len(self.batch))
        owners = texts if len(self.exact) == len(texts) else np.repeat(texts, self.batch.lengths)
        return WorstAnswer(float(errors.max()), int(owners[rows][errors.argmax()]))

    def _runs(self, kernel: ModelKernel) -> Iterator[WorstAnswer]:
        batch = self.batch
        yield self.worst(kernel(batch))
        if not (self.decodes and isinstance(kernel, DecodingKernel)):
            return
        # Each text as a prompt and then one step, which reads the cache.
        if texts := [rows for rows in batch.rows() if rows.stop - rows.start > 1]:
            caches = [kernel.new_cache() for _ in texts]
            prompts = [slice(rows.start, rows.stop - 1) for rows in texts]
            for parts in (prompts, [slice(rows.stop - 1, rows.stop) for rows in texts]):
                logits = kernel.next_logits(Batch.of([batch.ids[rows].tolist() for rows in parts]), caches)
                yield self.worst(logits, np.array([rows.stop - 1 for rows in parts]))
