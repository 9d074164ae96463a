"""A whole model that can be called. It needs only NumPy and `tokenizers`, as a saved model must."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ffncc.backend import ModelKernel
from ffncc.runtime.ids import checked_batch, id_lists
from ffncc.runtime.model_report import ModelReport
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.errors import UnsupportedError, raise_if_out_of_memory
from ffncc.support.interface import Interface
from ffncc.support.machine import default_threads
from ffncc.support.options import Options

# Ctrl-C is seen between a kernel's calls, so each gets about half a second's work for each thread.
_FLOPS_AT_ONCE = 4e10
# Fewer tokens would wait for the weights, and more would only hold memory.
_FEWEST_TOKENS, _MOST_TOKENS = 512, 32768


class CompiledModel:
    """A checked whole model: token ids or texts in, answers out. Many threads may call it at once."""

    def __init__(
        self, kernel: ModelKernel, interface: Interface, report: ModelReport, options: Options
    ) -> None:
        self.kernel, self.interface, self.report = kernel, interface, report
        self.options = dataclasses.replace(options, sample=None)
        self._redone_by_checks: int = getattr(kernel, "redone", 0)
        tokens = _FLOPS_AT_ONCE * (options.threads or default_threads()) / max(1, report.flops_per_token)
        self._tokens_at_once = int(min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS))

    def __repr__(self) -> str:
        return f"<CompiledModel {self.report.name!r}: {self.interface.task} on {self.report.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the kernel, which pickles itself, and none of the caches."""
        return CompiledModel, (self.kernel, self.interface, self.report, self.options)

    @property
    def redone(self) -> int:
        """How many times a guard has had a token redone in float32, in all calls so far."""
        return int(getattr(self.kernel, "redone", 0)) - self._redone_by_checks

    def __call__(self, ids: Any, token_types: Any = None) -> Any:
        """One answer for each unpadded list of ids: an array's rows, or a list of (tokens, width) arrays.

        A flat list of ids is one text, and gives its answer alone.
        """
        lists, is_single = id_lists("ids", ids)
        types = None if token_types is None else id_lists("token_types", token_types)[0]
        batch = checked_batch(self.interface, lists, types)
        rows = self._rows(batch)
        answers = [rows[text] for text in batch.rows()] if self.interface.answers_tokens else rows
        return answers[0] if is_single else answers

    def _rows(self, batch: Batch) -> Array:
        """The answers for checked ids, as packed rows."""
        try:
            if 0 < len(batch.ids) <= self._tokens_at_once or len(batch) == 1:
                return self.kernel(batch)
            count = len(batch.ids) if self.interface.answers_tokens else len(batch)
            rows, done = np.empty((count, self.interface.width), np.float32), 0
            for piece in batch.pieces(self._tokens_at_once):
                answers = self.kernel(piece)
                rows[done : done + len(answers)] = answers
                done += len(answers)
            return rows
        except Exception as error:
            raise_if_out_of_memory(error, "running the model", "give it fewer or shorter texts at a time")
            raise

    def save(self, path: str | os.PathLike[str], also: Sequence[str] = ()) -> None:
        """Writes one file that `ffncc.load_compiled` runs without the compiler. `also` adds CPU targets."""
        self._refuse_to_ship()

    def export_c(
        self, folder: str | os.PathLike[str], name: str = "ffn", also: Sequence[str] = ()
    ) -> list[Path]:
        """Writes a shared library and its header, and gives their paths. `also` adds CPU targets."""
        self._refuse_to_ship()

    def _refuse_to_ship(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.report.name}: only a model just compiled can be saved; for a saved model, copy its file"
        )
