"""The accuracy contract of a whole model in float32: how far its answers are from float64's."""

from functools import cached_property

import numpy as np

from ffncc.backend import ModelKernel
from ffncc.compiler.check import CANCELLATION_FACTOR, Measurement
from ffncc.ir import Route
from ffncc.ir.model import Model
from ffncc.ir.model_reference import answers_of
from ffncc.runtime.model_probes import ModelProbes
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface

MODEL_TOLERANCE = 1e-4  # float32 rounding over all of a model's layers
_PROBE_LENGTHS = (19, 1, 6, 3)  # They leave edge tiles, and are short because float64 is slow.
_MOST_COLUMNS = 4096  # of an answer that are kept
_TOKENS_AT_ONCE = 256  # Bounds the memory for float64 values.


def probe_batch(interface: Interface, seed: int = 0) -> Batch:
    """A few seeded texts of random ids, among them the first and the last of the vocabulary."""
    rng = np.random.default_rng(seed)
    lengths = [min(length, interface.max_length) for length in _PROBE_LENGTHS]
    ids = [rng.integers(interface.vocabulary, size=length).tolist() for length in lengths]
    ids[0][len(ids[0]) // 2], ids[2][len(ids[2]) // 2] = 0, interface.vocabulary - 1
    return Batch.of(
        ids, [np.sort(rng.integers(max(1, interface.token_types), size=n)).tolist() for n in lengths]
    )


class ModelReference:
    """The float64 answers of a model for `batch`, by default the probes. `label` names the texts."""

    def __init__(self, model: Model, batch: Batch | None = None, label: str = "probe") -> None:
        self.model = model
        self.batch = probe_batch(model.interface) if batch is None else batch
        self.label = f"{len(self.batch)} {label} text{'s' * (len(self.batch) != 1)}"
        nodes = (node for graph in model.graphs for node in graph.nodes)
        self._may_redraw = batch is None and any(isinstance(node, Route) for node in nodes)
        self._stride = -(-model.interface.width // _MOST_COLUMNS)

    @cached_property
    def probes(self) -> ModelProbes:
        pieces = self.batch.pieces(_TOKENS_AT_ONCE)
        exact = [answers_of(self.model, piece)[:, :: self._stride].copy() for piece in pieces]
        return ModelProbes(self.batch, np.concatenate(exact), self._stride, self.model.decodes)

    @cached_property
    def allowance(self) -> float:
        """The error that always passes, because the model in NumPy's float32 is about as far off."""
        pieces = self.batch.pieces(_TOKENS_AT_ONCE)
        answers: Array = np.concatenate([answers_of(self.model, piece, np.float32) for piece in pieces])
        error = self.probes.worst(answers).error
        return CANCELLATION_FACTOR * error if np.isfinite(error) else 0

    def check(self, kernel: ModelKernel, tolerance: float) -> Measurement:
        """Measures a kernel. The result's `token` is the number of the worst text."""
        error, text = self.probes.measure(kernel)
        excused = tolerance < error and error <= self.allowance
        if error <= tolerance or excused or not self._may_redraw:
            return Measurement(error, text, error <= tolerance or excused, int(excused))
        # Two experts may tie for a probe token, and rounding then picks one. A fault shows on others too.
        self.batch, self._may_redraw = probe_batch(self.model.interface, seed=1), False
        del self.probes, self.allowance
        return self.check(kernel, tolerance)
