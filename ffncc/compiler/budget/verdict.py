"""Judges a planned model on other inputs: by its limit, and by the measure that its task's users know."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.backend import ModelKernel
from ffncc.compiler.budget.model import pieces_of, results_of
from ffncc.compiler.budget.quality import Comparison
from ffncc.ir import Array
from ffncc.runtime.report import format_rows
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc.support.limits import PROMISED_SHARE, AnswerLimit
from ffncc.support.progress import progress_bar

_WORST = 5  # inputs that are shown
_NEIGHBOURS = 10
_MOST_COMPARED = 2000  # inputs whose neighbours or order are compared, since that takes their count squared
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class WorstInput:
    """An input's `value` in the limit's measure, and its start."""

    value: float
    text: str


@dataclass(frozen=True, repr=False)
class AnswerVerdict:
    """The result of `verify` for a model with a limit. It is true if the promise held, and prints as a table.

    `measured` is the limit's figure on so many `inputs`, of which so many are `past` it by themselves.
    `task_measures` are shares from 0 to 1, by what they count.
    """

    name: str
    against: str
    limit: AnswerLimit
    measured: float
    inputs: int
    past: int
    measured_on: str
    worst: list[WorstInput]
    task_measures: dict[str, float]

    @property
    def ok(self) -> bool:
        if self.limit.is_mean:
            return bool(self.limit.shares(self.measured) <= 1)
        return self.inputs - self.past >= PROMISED_SHARE * self.inputs and bool(np.isfinite(self.measured))

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def rows(self) -> list[tuple[str, str]]:
        """The text's lines, each as a heading and what follows it."""
        promise = "the mean" if self.limit.is_mean else "99 in 100"
        past = "" if self.limit.is_mean else f"; {self.past} past the limit"
        return [
            ("limit", f"{self.limit}: {self.limit.describe(self.measured)} on {self.measured_on}{past}"),
            *(("task", f"{name}: {share:.2%}") for name, share in self.task_measures.items()),
            *(("worst", f"{each.value:.6g}  {each.text}") for each in self.worst),
            ("verdict", f"{'ok' if self.ok else 'FAILED'}: {promise} must be within the limit"),
        ]

    def __repr__(self) -> str:
        return format_rows([("model", f"{self.name}, against {self.against} in float32"), *self.rows()])


def judge_answers(
    kernels: tuple[ModelKernel, ModelKernel],
    names: tuple[str, str],
    interface: Interface,
    limit: AnswerLimit,
    batch: Batch,
    kind: str,
    text_of: Callable[[Sequence[int]], str],
) -> AnswerVerdict:
    """Compares a kernel with the exact one. `kind` describes the inputs, and `text_of` shows one's ids."""
    values, agreements, kept = [], [], []
    pieces = pieces_of(batch, interface)
    with progress_bar("Verifying", len(pieces)) as show:
        for done, piece in enumerate(pieces):
            show(done, "")
            found, expected = (kernel(piece) for kernel in kernels)
            values.append(
                Comparison([(results_of(found, limit), results_of(expected, limit))]).values(limit.name)
            )
            agreements.append(found.argmax(-1) == expected.argmax(-1))
            kept += [] if interface.answers_tokens else [np.stack([found, expected])]
    rows = np.concatenate(values)
    own = np.array([limit.summary(rows[text]) for text in batch.rows()]) if interface.answers_tokens else rows
    shares, texts = limit.shares(own), batch.rows()
    worst = [
        WorstInput(float(own[at]), _start(text_of(batch.ids[texts[at]].tolist())))
        for at in np.argsort(-shares, kind="stable")[:_WORST]
    ]
    answers = np.concatenate(kept, axis=1)[:, :_MOST_COMPARED] if kept else None
    measures = _task_measures(interface, batch, float(np.concatenate(agreements).mean()), answers)
    label = f"{len(batch)} {kind} input{'s' * (len(batch) != 1)}"
    return AnswerVerdict(
        *names, limit, limit.summary(rows), len(batch), int((shares > 1).sum()), label, worst, measures
    )


def _start(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"


def _task_measures(
    interface: Interface, batch: Batch, agreement: float, answers: Array | None
) -> dict[str, float]:
    """`answers` are the found and the expected ones, if each input has one row."""
    if interface.task == "language model":
        return {"likeliest next tokens that agree": agreement}
    if interface.task in ("classifier", "tagger") and interface.width > 1:
        return {"labels that changed": 1 - agreement}
    if answers is None or answers.shape[1] < 2:
        return {}
    if interface.task == "embedder":
        count = min(_NEIGHBOURS, answers.shape[1] - 1)
        ours, theirs = (_nearest(each, count) for each in answers)
        return {
            f"each text's {count} nearest neighbours that are kept": float(
                (ours[..., None] == theirs[:, None]).any(-1).mean()
            )
        }
    return _kept_order(answers[..., 0], batch)


def _nearest(embeddings: Array, count: int) -> Array:
    units = embeddings / np.maximum(
        np.linalg.norm(embeddings, axis=-1, keepdims=True), np.finfo(np.float32).tiny
    )
    cosines = units @ units.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines, axis=-1, kind="stable")[:, :count]


def _kept_order(scores: Array, batch: Batch) -> dict[str, float]:
    """Compares the passages of each query, which are known by their tokens of type 0; or else all inputs.

    An input and its repeat have no order to lose, so they make no pair.
    """
    texts = batch.rows()[: scores.shape[1]]
    differ = np.triu(~_same([batch.ids[rows].tobytes() for rows in texts]), 1)
    pairs = differ & _same([batch.ids[rows][batch.types[rows] == 0].tobytes() for rows in texts])
    name = "pairs of one query's passages"
    if not pairs.any():
        pairs, name = differ, "pairs of inputs"
    if not pairs.any():
        return {}
    ours, theirs = (np.sign(each[:, None] - each)[pairs] for each in scores)
    return {f"{name} that keep their order": float((ours == theirs).mean())}


def _same(keys: Sequence[bytes]) -> Array:
    """A square table of which keys are equal."""
    numbers = {key: number for number, key in enumerate(keys)}
    own = np.array([numbers[key] for key in keys])
    return np.asarray(own[:, None] == own)
