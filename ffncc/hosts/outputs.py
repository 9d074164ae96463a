"""Sorts a model's outputs by what they are, and drops their padding. Both hosts use it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.compiler.budget.quality import NARROW, Results
from ffncc.ir import Array

_MASK_NAMES = ("attention_mask", "input_mask")  # Other masks may mark the padding and not the tokens.
_LEAST_VOCABULARY = 256  # Logits of fewer words are taken for a classifier's.
_STATES = ("last_hidden_state", "token_embeddings")  # as exporters name an encoder's output
_MOST_LOGITS = 2048  # tokens of one call, since each has a whole vocabulary


@dataclass(frozen=True)
class Padding:
    """Says which positions of one call hold real tokens.

    `real` is (examples, positions), with any cached positions first. The last `new` are the call's own.
    """

    real: Array
    new: int

    @classmethod
    def of(cls, inputs: Mapping[str, Array]) -> "Padding | None":
        """Reads the attention mask among a call's inputs. Gives None if there is none."""
        prefix = "decoder_" * ("decoder_input_ids" in inputs)
        by_name = {name.partition(":")[0]: x for name, x in inputs.items()}  # TensorFlow adds ":0".
        mask = next((by_name[prefix + name] for name in _MASK_NAMES if prefix + name in by_name), None)
        if mask is None or mask.ndim != 2 or not mask.any() or not np.isin(mask, (0, 1)).all():
            return None
        tokens = by_name.get(prefix + "input_ids", by_name.get(prefix + "inputs_embeds", mask))
        return cls(mask.astype(bool), tokens.shape[1] if tokens.ndim > 1 else mask.shape[1])

    def mask_for(self, shape: tuple[int, ...]) -> Array | None:
        """Gives the mask of an array whose shape starts with (examples, positions), or else None."""
        return next(
            (mask for mask in (self.real, self.real[:, -self.new :]) if mask.shape == shape[:2]), None
        )


class Outputs:
    """Collects the outputs of every call that a sample makes, as the `Results` that are judged."""

    def __init__(self) -> None:
        self._states: list[Array] = []
        self._rows: dict[tuple[str, int], list[Array]] = defaultdict(list)  # by output and width
        self._logits: list[Array] = []
        self._labels: list[Array] = []
        self._embeddings: list[Array] = []
        self._means: list[Array] = []
        self._pooled: list[Array] = []
        self._scores: list[Array] = []
        self._is_encoder = False

    @property
    def has_floats(self) -> bool:
        return bool(self._states or self._rows or self._logits)

    def add_states(self, states: Array, padding: Padding | None, pool: bool) -> None:
        """Takes final hidden states from inside the model. With `pool`, their mean is its embedding."""
        self._states.append(_real_rows(states, padding))
        if pool and states.ndim == 3:
            self._means.append(_mean(states, padding))
            self._is_encoder = True

    def add_logits(self, logits: Array, padding: Padding | None) -> None:
        """Takes a language model's logits. The same rows are kept in every run."""
        rows = _real_rows(logits, padding)
        self._logits.append(rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_LOGITS])])

    def add(self, name: str, value: Any, padding: Padding | None, examples: int | None) -> None:
        """Takes one output of a call on so many `examples`: an array, a sequence, or a map of scores."""
        if isinstance(value, list):
            for item in value:
                self.add(name, item, padding, examples)
        elif isinstance(value, Mapping):
            self.add(name, np.array([list(value.values())]), None, 1)
        elif isinstance(value, np.ndarray) and value.size:
            self._add_array(name, value, padding, examples)

    def _add_array(self, name: str, y: Array, padding: Padding | None, examples: int | None) -> None:
        is_embedding = y.ndim == 2 and ("embed" in name or "pool" in name)
        is_per_token = y.ndim == 2 and not is_embedding and padding and padding.mask_for(y.shape) is not None
        if y.shape in ((), (examples,)) or is_per_token:
            y = y[..., None]  # Each number is an answer by itself.
        elif y.ndim == 4 and (name.startswith("present") or "attention" in name):
            y = y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)  # A token's heads make one row.
        if y.dtype.kind != "f":
            self._labels.append(_real_rows(y, padding).ravel())
        elif name.endswith("logits") and y.ndim == 3 and y.shape[-1] >= _LEAST_VOCABULARY:
            self.add_logits(y, padding)
            self._rows[name, y.shape[-1]].append(self._logits[-1])
        else:
            self._rows[name, y.shape[-1]].append(_real_rows(y, padding))
            if name.endswith(("logits", "scores")):
                self._scores.append(self._rows[name, y.shape[-1]][-1])
            if is_embedding:
                (self._embeddings if "embed" in name else self._pooled).append(y)
            is_first = not self._states and next(iter(self._rows))[0] == name
            if is_first and y.ndim == 3 and y.shape[-1] >= NARROW:
                self._means.append(_mean(y, padding))
                self._is_encoder = name in _STATES

    def results(self, name: str) -> Results:
        """`name` describes the outputs, for the report. Labels count only in a model that gives no floats."""
        rows = [np.concatenate(calls) for calls in self._rows.values()]
        embeddings = self._embeddings or self._means or self._pooled
        answers = {
            "max_kl": self._logits,
            "max_logit_error": self._scores,
            "min_cosine": self._embeddings or self._is_encoder,
        }
        suited = next((limit for limit, found in answers.items() if found), None)
        states, later, labels = rows, [], [] if rows else self._labels
        if self._states:
            name = "the final hidden states" + f" and {name}" * bool(rows)
            states, later, labels = self._states, rows, []
        return Results(name, states, self._logits, embeddings, later, labels, self._scores, suited)


def _real_rows(y: Array, padding: Padding | None) -> Array:
    mask = padding.mask_for(y.shape) if padding and y.ndim > 2 else None
    return (y if mask is None else y[mask]).reshape(-1, y.shape[-1])


def _mean(states: Array, padding: Padding | None) -> Array:
    """Gives the usual embedding of (examples, positions, width), up to a size that a cosine ignores."""
    mask = padding.mask_for(states.shape) if padding else None
    return np.asarray(states.sum(1, np.float64, where=True if mask is None else mask[..., None]))
