"""Real text for whole models: Python's reference manual, which comes with Python."""

import functools
import re
from collections.abc import Iterable, Sequence
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from ffncc.ir import Array

Text = str | tuple[str, str]  # one text, or a pair

WORKLOADS = ("query", "sentences", "passages", "documents")

_SAMPLED = ("compound", "execmodel", "import", "types")  # the chapters that quantizers calibrate on
_SAMPLE_SIZE = 300  # NNCF's default
_QUERIES, _BATCH = 8, 32
_QUERY_TOKENS, _SENTENCE_TOKENS, _PASSAGE_TOKENS = 15, (8, 30), (30, 300)
_QUESTION = "How are objects compared?"  # what a reranker is asked


def _paragraphs(chapters: Iterable[str]) -> list[str]:
    """The paragraphs of prose, without headings, tables or code."""
    texts = (text for chapter in chapters for text in topics[chapter].split("\n\n"))
    prose = (
        text for text in texts if text.rstrip().endswith(".") and not re.search(r"^ |[-*=]{3}", text, re.M)
    )
    return list(dict.fromkeys(" ".join(text.split()) for text in prose))


def _sentences(paragraphs: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(part for text in paragraphs for part in re.split(r"(?<=\.) (?=[A-Z])", text)))


@functools.cache
def _raced() -> list[str]:
    sampled = set(_paragraphs(_SAMPLED))
    return [text for text in _paragraphs(topics) if text not in sampled]


def _raced_sentences() -> list[str]:
    """Whole sentences, and not the numbers or items of a list."""
    sampled = set(_sentences(_paragraphs(_SAMPLED)))
    return [text for text in _sentences(_raced()) if text[0].isupper() and text not in sampled]


def _shuffled(texts: Sequence[str]) -> list[str]:
    return [texts[at] for at in np.random.default_rng(0).permutation(len(texts))]


def _as_inputs(texts: Iterable[str], pairs: bool) -> list[Text]:
    return [(_QUESTION, text) if pairs else text for text in texts]


def sample(pairs: bool) -> list[Text]:
    """Paragraphs and sentences to calibrate on, from chapters that are not raced."""
    paragraphs = _paragraphs(_SAMPLED)
    return _as_inputs(
        _shuffled(list(dict.fromkeys(paragraphs + _sentences(paragraphs))))[:_SAMPLE_SIZE], pairs
    )


class Corpus:
    """The texts that are raced, chosen by their lengths in one tokenizer's tokens."""

    def __init__(self, tokenizer: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._text = " ".join(_raced())
        self._running = self._tokenizer.encode(self._text)

    def calls(self, workload: str, max_tokens: int, pairs: bool) -> list[list[Text]]:
        """The texts of each call in one pass of a workload."""
        match workload:
            case "query":
                calls = [[text] for text in self._nearest(_raced_sentences(), [_QUERY_TOKENS] * _QUERIES)]
            case "sentences":
                calls = [self._nearest(_raced_sentences(), np.geomspace(*_SENTENCE_TOKENS, _BATCH))]
            case "passages":
                calls = [self._nearest(_raced(), np.geomspace(*_PASSAGE_TOKENS, _BATCH))]
            case _:
                ends = [end for _, end in self._running.offsets[: max_tokens + 1]]
                calls = [[self._text[: max(ends)]]]
        return [_as_inputs(texts, pairs) for texts in calls]

    def tokens(self, calls: list[list[Text]], max_tokens: int) -> int:
        """The mean number of tokens in a call."""
        encodings = self._tokenizer.encode_batch([text for texts in calls for text in texts])
        return round(sum(min(len(each), max_tokens) for each in encodings) / len(calls))

    def _nearest(self, texts: list[str], wanted: Iterable[float]) -> list[str]:
        """A different text for each of the `wanted` lengths, in no order."""
        lengths = np.array([len(each) for each in self._tokenizer.encode_batch(texts)], float)
        chosen = []
        for length in wanted:
            chosen.append(texts[at := int(np.abs(lengths - length).argmin())])
            lengths[at] = np.inf
        return _shuffled(chosen)

    def ids(self, sequences: int, length: int) -> Array:
        """Running text as (sequences, length), between the tokenizer's own marks and with no padding."""
        ids, [words] = (
            np.array(self._running.ids),
            np.nonzero(np.logical_not(self._running.special_tokens_mask)),
        )
        before, after = ids[: words[0]], ids[words[-1] + 1 :]
        rows = np.resize(ids[words], (sequences, max(0, length - len(before) - len(after))))
        return np.stack([np.concatenate([before, row, after])[:length] for row in rows])
