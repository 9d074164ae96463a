"""The accuracy contract of a whole model in float32: how far its answers are from float64's."""

from functools import cached_property
from typing import Any

import numpy as np

from ffncc.backend import ModelKernel
from ffncc.compiler.check import CANCELLATION_FACTOR, Measurement
from ffncc.ir import Route
from ffncc.ir.model import Model
from ffncc.ir.model_reference import answers_of
from ffncc.runtime.ids import as_list, checked_batch, id_lists
from ffncc.runtime.model_probes import ModelProbes
from ffncc.runtime.tokenizer import TextTokenizer
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.interface import Interface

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


def batch_of(model: Model, texts: Any, types: Any = None, name: str = "x") -> Batch:
    """The tokens of a user's texts, pairs or lists of ids. Texts that have none are left out."""
    interface = model.interface
    items = [texts] if isinstance(texts, str) else as_list(name, texts, "texts, pairs or lists of ids")
    first = items[0] if items else 0
    if not (
        isinstance(first, str) or (isinstance(first, list | tuple) and first and isinstance(first[0], str))
    ):
        lists = id_lists(name, items)[0]
        return checked_batch(interface, lists, None if types is None else id_lists("token_types", types)[0])
    if types is not None:
        raise InputError("token_types: goes with ids; a pair of texts gets its own")
    if interface.text is None:
        raise InputError(f"{model.name}: its checkpoint has no tokenizer; give it token ids")
    tokenizer = TextTokenizer(interface, interface.text)
    return tokenizer.batch(
        items, range(len(items)), tokenizer.chosen_prompt(None, None), True
    ).without_empty()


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
