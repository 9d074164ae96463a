"""The code around a runtime that takes padded batches: tokenizing, batching and the search for its best."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ffncc.bench.whole.corpus import Text
from ffncc.bench.worker_main import time_passes
from ffncc.ir import Array

Feeds = dict[str, Array]
TimedCall = list[Text] | Feeds  # texts, or a batch of one fixed shape
Forward = Callable[[Feeds], Array]

AXES = ("batch", "sequence")  # The names of the sizes that an export leaves open.
PADDED = "padded"
_GROUP_SIZES = {"one by one": 1, "sorted fours": 4, "sorted eights": 8}
_TRIAL_SECONDS = 0.3
_LONG_PASS_SECONDS = 2.5  # A longer pass hides a runtime's work on first seeing a shape, so one is enough.


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives, as its reference library runs it."""

    inputs: tuple[str, ...]
    gives_logits: bool
    tokenizer: str | None  # as JSON that truncates; None if the model gets random inputs
    max_tokens: int
    pad_id: int
    prompt: str
    takes_pairs: bool
    family: str  # transformers' `model_type`
    heads: int
    width: int

    def feeds(self, ids: Array, mask: Array | None = None, types: Array | None = None) -> Feeds:
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids) if mask is None else mask,
            "token_type_ids": np.zeros_like(ids) if types is None else types,
            "decoder_input_ids": ids,
        }
        return {name: known[name] for name in self.inputs}


class SideBySide:
    """Runs a call's batches at once, each on one core through a one-thread `Forward` of its own."""

    def __init__(self, forwards: Sequence[Forward]) -> None:
        self._idle: SimpleQueue[Forward] = SimpleQueue()
        self._pool = ThreadPoolExecutor(len(forwards))
        for forward in forwards:
            self._idle.put(forward)

    def __call__(self, feeds: Feeds) -> Array:
        forward = self._idle.get()
        try:
            return forward(feeds)
        finally:
            self._idle.put(forward)

    def map(self, batches: Iterable[Feeds]) -> Iterator[Array]:
        return self._pool.map(self, batches)


class Padder:
    """Turns texts into padded batches."""

    def __init__(self, signature: Signature) -> None:
        assert signature.tokenizer
        self.signature, self._tokenizer = signature, Tokenizer.from_str(signature.tokenizer)

    def encode(self, texts: Sequence[Text]) -> list[Encoding]:
        prompted = [self.signature.prompt + text if isinstance(text, str) else text for text in texts]
        return list(self._tokenizer.encode_batch_fast(prompted))

    def pad(self, encodings: Sequence[Encoding]) -> Feeds:
        longest = max(map(len, encodings))
        for each in encodings:
            each.pad(longest, pad_id=self.signature.pad_id)
        columns = zip(*((each.ids, each.attention_mask, each.type_ids) for each in encodings), strict=True)
        return self.signature.feeds(*(np.array(column, np.int64) for column in columns))

    def answers(self, forward: Forward, texts: Sequence[Text], group_size: int) -> list[Array]:
        """Runs texts in groups of like length, and gives their answers in the caller's order."""
        encodings = self.encode(texts)
        lengths = list(map(len, encodings))
        order, answers = sorted(range(len(texts)), key=lengths.__getitem__), {}
        # The longest go first, so that batches which run side by side end together.
        groups = [order[start : start + group_size] for start in range(0, len(order), group_size)][::-1]
        batches = (self.pad([encodings[at] for at in group]) for group in groups)
        results = forward.map(batches) if isinstance(forward, SideBySide) else map(forward, batches)
        for group, rows in zip(groups, results, strict=True):
            for at, y in zip(group, rows, strict=True):
                answers[at] = y if y.ndim == 1 else y[: lengths[at]]
        return [answers[at] for at in range(len(texts))]


class PaddedRunner:
    """A runtime's subclass gives `forwards`. Each cell runs with the fastest of them and of the batchings."""

    version: str

    def __init__(self, signature: Signature) -> None:
        self.padder = Padder(signature) if signature.tokenizer else None
        self.facts: dict[str, Any] = {}

    def forwards(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        """The model under each setting, likeliest first: for any shape, or for a `fixed` one."""
        raise NotImplementedError

    def side_by_side(self, setting: str) -> SideBySide | None:
        """The model under a setting for several batches at once, if the runtime can be run so."""
        return None

    def warm_up(self, calls: list[TimedCall]) -> tuple[list[Array], dict[str, Any]]:
        first = calls[0]
        forwards = dict(self.forwards(first if isinstance(first, dict) else None))
        count = len(first) if isinstance(first, list) else 1
        sizes = {name: size for name, size in _GROUP_SIZES.items() if size < count} | {PADDED: count}
        seconds: dict[tuple[str, str], float] = {}
        answers: dict[tuple[str, str], list[Array]] = {}

        def one_pass(setting: str, batching: str) -> list[Array]:
            return [y for call in calls for y in self._answers(forwards[setting], call, sizes[batching])]

        def is_best(setting: str, batching: str) -> bool:
            if (key := (setting, batching)) not in seconds:
                start = time.perf_counter()
                answers[key] = one_pass(*key)
                seconds[key] = time.perf_counter() - start
                if seconds[key] < _LONG_PASS_SECONDS and len(forwards) * len(sizes) > 1:
                    seconds[key] = min(time_passes(partial(one_pass, *key), _TRIAL_SECONDS))
            return seconds[key] == min(seconds.values())

        likeliest = next(iter(forwards))
        for batching in sizes:  # Larger groups only add padding once they have stopped paying.
            if not is_best(likeliest, batching):
                break
        is_best(likeliest, PADDED)
        batching = min(seconds, key=seconds.__getitem__)[1]
        for setting in forwards:
            is_best(setting, batching)
        in_turn, batching = min(seconds, key=seconds.__getitem__)
        if count > 1 and (together := self.side_by_side(in_turn)):
            forwards[setting := f"{in_turn}, side by side"] = together
            # It needs several batches, and has the same padding to lose.
            names = [name for name in sizes if name != PADDED]
            place = names.index(batching) if batching in names else len(names) - 1
            for name in names[max(0, place - 1) : place + 1]:
                is_best(setting, name)
        best = min(seconds, key=seconds.__getitem__)
        facts = {"version": self.version, "calls": len(calls), "setting": best[0]}
        if count > 1:
            is_best(in_turn, PADDED)
            facts |= {"batching": best[1], "padded_seconds": seconds[in_turn, PADDED] / len(calls)}
        self.run = partial(one_pass, *best)
        return answers[best], self.facts | facts

    def _answers(self, forward: Forward, call: TimedCall, group_size: int) -> list[Array]:
        if isinstance(call, dict):
            return list(forward(call))
        assert self.padder
        return self.padder.answers(forward, call, group_size)
