"""A whole model that can be called. It needs only NumPy and `tokenizers`, as a saved model must."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ffncc.backend import ModelKernel
from ffncc.runtime.ids import as_list, checked_batch, id_lists
from ffncc.runtime.model_report import ModelReport
from ffncc.runtime.pieces import prepared_ahead, text_pieces
from ffncc.runtime.tokenizer import TextTokenizer
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError, UnsupportedError, raise_if_out_of_memory
from ffncc.support.interface import Interface
from ffncc.support.machine import default_threads
from ffncc.support.options import Options
from ffncc.support.progress import progress_bar

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ffncc.runtime.generation.generator import TextGenerator

# Ctrl-C is seen between a kernel's calls, so each gets about half a second's work for each thread.
_FLOPS_AT_ONCE = 4e10
# Fewer tokens would wait for the weights, and more would only hold memory.
_FEWEST_TOKENS, _MOST_TOKENS = 512, 32768
# One thread tokenizes faster than fewer than this many compute, and more would only interrupt those.
_MANY_THREADS = 8
_LEAST_NORM = 1e-12  # that an embedding is divided by, as in PyTorch
# The method that takes each kind of model's text.
VERBS = {
    "embedder": "encode",
    "token embedder": "encode",
    "classifier": "predict",
    "tagger": "predict",
    "language model": "generate",
}


class CompiledModel:
    """A checked whole model: token ids or texts in, answers out. Many threads may call it at once."""

    def __init__(
        self, kernel: ModelKernel, interface: Interface, report: ModelReport, options: Options
    ) -> None:
        self.kernel, self.interface, self.report = kernel, interface, report
        self.options = dataclasses.replace(options, sample=None)
        self._redone_by_checks: int = getattr(kernel, "redone", 0)
        self._tokenizer = TextTokenizer(interface, interface.text) if interface.text else None
        self._threads = options.threads or default_threads()
        tokens = _FLOPS_AT_ONCE * self._threads / max(1, report.flops_per_token)
        self._tokens_at_once = int(min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS))

    def __repr__(self) -> str:
        return f"<CompiledModel {self.report.name!r}: {self.interface.task} on {self.report.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the kernel, which pickles itself, and none of the caches."""
        return CompiledModel, (self.kernel, self.interface, self.report, self.options)

    @property
    def redone(self) -> int:
        """How many times a guard has had a token redone with more bits, in all calls so far."""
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

    @property
    def tokenizer(self) -> "Tokenizer":
        """The tokenizer of `encode` and `predict`, which cuts a text to the model's length."""
        return self._text_tokenizer().cutting

    def tokens(self, text: str | tuple[str, str]) -> list[str]:
        """The tokens of a text or a pair, after the cut: one for each row of a tagger's answer."""
        tokenizer = self._text_tokenizer()
        ids = tokenizer.single(text, tokenizer.chosen_prompt(None, None)).ids
        return [str(tokenizer.cutting.id_to_token(each)) for each in ids.tolist()]

    def encode(
        self,
        sentences: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Any:
        """An embedder's (texts, width) array, or one text's row, as sentence-transformers gives it.

        `batch_size` has no effect, because nothing is padded.
        """
        self._require_verb("encode")
        _require_count("batch_size", batch_size)
        _require_count("truncate_dim", truncate_dim)
        prompt = self._text_tokenizer().chosen_prompt(prompt, prompt_name)
        is_single = isinstance(sentences, str)
        texts = [sentences] if is_single else as_list("texts", sentences, "a text, or a list of texts")
        answers = self._answers(texts, prompt, show_progress_bar, truncate_dim, normalize_embeddings)
        return answers[0] if is_single else answers

    def predict(
        self, inputs: Any, *, batch_size: int | None = None, show_progress_bar: bool | None = None
    ) -> Any:
        """The logits for texts or pairs: (inputs, labels), or from a tagger (tokens, labels) for each.

        One text gives its answer alone, and so does one tuple of two texts if the model is a reranker.
        """
        self._require_verb("predict")
        _require_count("batch_size", batch_size)
        prompt = self._text_tokenizer().chosen_prompt(None, None)
        is_pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
        is_single = isinstance(inputs, str) or (is_pair and self.interface.takes_pairs)
        texts = [inputs] if is_single else as_list("texts", inputs, "a list of texts, or of pairs of texts")
        answers = self._answers(texts, prompt, show_progress_bar)
        return answers[0] if is_single else answers

    def generate(
        self,
        prompt: Any,
        *,
        stream: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Any:
        """Continues a text, a chat or a list of ids, or each of a list of them, and gives what is new.

        With `stream` it gives an iterator over the pieces, or for a list over (prompt's number, piece).
        `GenerationSettings` lists the settings.
        """
        self._require_verb("generate")
        return self._generator.generate(prompt, stream, template_variables or {}, settings)

    @cached_property
    def _generator(self) -> "TextGenerator":
        from ffncc.runtime.generation.generator import TextGenerator

        return TextGenerator(self.kernel, self.interface, self._tokenizer, self._tokens_at_once)

    def _require_verb(self, verb: str) -> None:
        if (right := VERBS[self.interface.task]) != verb:
            other = ", or load it with pooling= for embeddings" * (verb == "encode")
            raise InputError(
                f"{self.report.name}: this {self.interface.task} cannot {verb}; use {right}{other}"
            )

    def _text_tokenizer(self) -> TextTokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self.report.name}: its checkpoint has no tokenizer; call it on token ids")
        return self._tokenizer

    def _answers(
        self,
        texts: Sequence[Any],
        prompt: str,
        shows_progress: bool | None,
        width: int | None = None,
        normalizes: bool = False,
    ) -> Any:
        """The answer for each text or pair, cut to `width` and then perhaps scaled to length 1."""
        tokenizer, interface = self._text_tokenizer(), self.interface
        if len(texts) == 1:
            return self._finished(tokenizer.single(texts[0], prompt), width, normalizes)
        pieces = text_pieces(texts, self._tokens_at_once, tokenizer.settings.max_tokens)
        if len(pieces) <= 1:
            batch = tokenizer.batch(texts, range(len(texts)), prompt, self._threads > 1)
            return self._finished(batch, width, normalizes)
        shape = len(texts), min(width or interface.width, interface.width)
        answers: Any = [None] * len(texts) if interface.answers_tokens else np.empty(shape, np.float32)
        tokenize = partial(tokenizer.batch, texts, prompt=prompt, in_parallel=self._threads >= _MANY_THREADS)
        with (
            progress_bar("Running the model", len(texts), shows_progress) as show,
            closing(prepared_ahead(tokenize, pieces)) as batches,
        ):
            for piece, batch in zip(pieces, batches, strict=True):
                answers[piece.start : piece.stop] = self._finished(batch, width, normalizes)
                show(piece.stop, f"{piece.stop:,} of {len(texts):,} texts")
        return answers

    def _finished(self, batch: Batch, width: int | None, normalizes: bool) -> Any:
        rows = self._text_rows(batch)
        if width is not None:
            rows = rows[:, :width].copy()
        if normalizes:
            rows /= np.maximum(np.sqrt(np.vecdot(rows, rows)), _LEAST_NORM)[:, None]
        return [rows[text] for text in batch.rows()] if self.interface.answers_tokens else rows

    def _text_rows(self, batch: Batch) -> Array:
        """Like `_rows`, but a text may have no tokens. Its embedding is then zero."""
        if len(batch.ids) if len(batch) == 1 else batch.lengths.all():
            return self._rows(batch)
        found = self._rows(batch.without_empty())
        if self.interface.answers_tokens:
            return found
        rows = np.zeros((len(batch), self.interface.width), np.float32)
        rows[batch.lengths > 0] = found
        return rows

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


def _require_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) > 0):
        raise InputError(f"{name} is {value!r}; set it to a whole number, 1 or more")
