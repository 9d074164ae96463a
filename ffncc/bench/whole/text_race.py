"""The race from texts to answers: who is in it, and how each of its cells is run and judged."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np

from ffncc.bench.race import Contender, WarmContender, pick, race_cell
from ffncc.bench.results import Cell, Verdict
from ffncc.bench.whole.corpus import WORKLOADS, Corpus
from ffncc.bench.whole.exported import Export
from ffncc.bench.whole.job import Job, RacedModel
from ffncc.bench.whole.padded import Signature, TimedCall
from ffncc.bench.worker import ContenderWorker
from ffncc.compiler.check import token_errors
from ffncc.ir import Array
from ffncc.support.errors import Error
from ffncc.support.options import MODEL_TOLERANCE

_TOKENS = (16, 128, 1024)  # for a model that takes no text
_TURN_SECONDS = 0.4
_LOGIT_ROUNDING = 1e-3  # float32's, on logits of about 10

_TORCH, _EXPORTED = "ffncc.bench.whole.pytorch", "ffncc.bench.whole.exported"
_PROGRAM, _SESSION = "ffncc.bench.whole.ours:TextProgram", f"{_EXPORTED}:AcceleratedSession"
_MODULE, _ORT, _OPENVINO = f"{_TORCH}:AcceleratedModule", f"{_EXPORTED}:OnnxRuntime", f"{_EXPORTED}:OpenVino"

_EAGER = Contender("torch", f"{_TORCH}:Eager")
_LIBRARY = Contender("sentence-transformers", f"{_TORCH}:SentenceTransformers")
PEERS = (
    Contender("ort", _ORT),
    Contender("openvino", _OPENVINO),
    Contender("openvino-bf16", _OPENVINO, "shown", "bfloat16"),
    Contender("ort-int8", _ORT, "shown", "int8"),
    Contender("openvino-int8", _OPENVINO, "shown", "int8"),
    _LIBRARY,
    _EAGER,
    Contender("torch-compile", f"{_TORCH}:TorchCompiled"),
)
_ON_REQUEST = {"ffncc-torch", "ffncc-compiled", "torch", "torch-compile"}
# The optimizer is one of the settings that these peers try.
_OTHER_NAMES = {"ort-optimized": "ort", "ort-optimized-int8": "ort-int8"}


def lineup(job: Job, compiles: bool = True) -> list[Contender]:
    """The contenders that `job` names, or the usual ones. `compiles` is whether `load_model` works."""
    exact, high = job.options(), job.options("high")
    in_pytorch = high if "tolerance" in high else exact
    ours = [
        Contender("ffncc", _PROGRAM, "shown", options=exact),
        Contender("ffncc-high", _PROGRAM, "shown", options=high),
        Contender("ffncc-fast", _PROGRAM, "shown", options=job.options("fast")),
        Contender("ffncc-onnx", _SESSION, "shown", options=exact),
        Contender("ffncc-onnx-high", _SESSION, "shown", options=high),
        Contender("ffncc-torch", _MODULE, "shown", options=in_pytorch),
        Contender("ffncc-compiled", _MODULE, "shown", "compiled", in_pytorch),
    ]
    names = [_OTHER_NAMES.get(name, name) for name in job.names or () if name != "llama.cpp"]
    named = pick([*ours, *PEERS], names)
    usual = [each for each in ours if each.name not in _ON_REQUEST]
    chosen = [each for each in ours if each in named] or usual
    if not compiles:
        chosen = [each for each in chosen if each.runner != _PROGRAM] or [ours[3]]
    peers = [each for each in PEERS if (each.name not in _ON_REQUEST if job.names is None else each in named)]
    return job.with_baselines([dataclasses.replace(chosen[0], role="subject"), *chosen[1:], *peers])


class TextRace(ExitStack):
    """One model's contenders, each loaded once for all of its cells."""

    def __init__(self, raced: RacedModel, job: Job, contenders: Sequence[Contender]) -> None:
        super().__init__()
        self.raced, self.job, self.contenders = raced, job, contenders
        self._workers: dict[str, ContenderWorker] = {}
        self._refusals: dict[str, Error] = {}

    def cells(self) -> list[Cell]:
        """A cell for each workload of texts, and for each token count a batch of one fixed shape."""
        job, signature = self.job, self._signature
        cells = []
        if signature.tokenizer and (job.workloads or not job.tokens):
            corpus = Corpus(signature.tokenizer)
            for name in job.chosen_workloads(WORKLOADS):
                calls = corpus.calls(name, signature.max_tokens, signature.takes_pairs)
                cells.append(self._cell(name, corpus.tokens(calls, signature.max_tokens), [*calls]))
        for tokens in job.tokens or (() if cells else _TOKENS):
            feeds = self._worker(_EAGER).call("fixed", tokens)
            shape = " × ".join(map(str, next(iter(feeds.values())).shape))
            cells.append(self._cell(shape + ", random" * (not signature.tokenizer), tokens, [feeds]))
        return cells

    def _cell(self, workload: str, tokens: int, calls: list[TimedCall]) -> Cell:
        expected = self._worker(_EAGER).call("expected", calls)

        def enter(contender: Contender) -> WarmContender | None:
            if contender.name == _LIBRARY.name and isinstance(calls[0], dict):
                return None
            judge: Callable[[list[Array]], Verdict] = partial(self._judge, contender, expected)
            return self._worker(contender).enter(_TURN_SECONDS, judge, calls)

        cell = race_cell(self.raced.name, tokens, self.contenders, enter, self.job.rounds)
        return dataclasses.replace(cell, workload=workload)

    def _judge(self, contender: Contender, expected: list[Array], found: list[Array]) -> Verdict:
        y, exact = (
            np.concatenate(list(map(np.atleast_2d, each)), dtype=np.float64) for each in (found, expected)
        )
        if self._signature.gives_logits:
            error = float(np.abs(y - exact).max())
            figures, limit = {"logit_error": error}, _LOGIT_ROUNDING
        else:
            cosines = (y * exact).sum(-1) / np.linalg.norm(y, axis=-1) / np.linalg.norm(exact, axis=-1)
            error, figures = float(token_errors(y, exact).max()), {"least_cosine": float(cosines.min())}
            limit = MODEL_TOLERANCE
        if "tolerance" in contender.options and not self._signature.gives_logits:
            return Verdict(error, error <= max(limit, contender.options["tolerance"]), figures)
        is_exact = contender.name.startswith("ffncc") and contender.options == self.job.options()
        return Verdict(error, error <= limit if is_exact else None, figures)

    @cached_property
    def _signature(self) -> Signature:
        signature: Signature = self._worker(_EAGER).call("describe")
        return signature

    def _worker(self, contender: Contender) -> ContenderWorker:
        name = contender.name
        if name in self._refusals:
            raise self._refusals[name]
        if name not in self._workers:
            worker = self.enter_context(ContenderWorker(contender, self.job.threads))
            try:
                worker.load(self._work(contender))
            except Error as error:
                worker.close()
                self._refusals[name] = error
                raise
            self._workers[name] = worker
        return self._workers[name]

    def _work(self, contender: Contender) -> object:
        """What the contender's runner is made from."""
        if contender.name == _LIBRARY.name:
            return self.raced, self._signature
        if not contender.runner.startswith(_EXPORTED):
            return self.raced
        ask = self._worker(_EAGER).call
        converted = ask("openvino_file") if contender.runner == _OPENVINO else None
        return Export(self.raced, self._signature, ask("sample"), ask("onnx_file"), converted)
