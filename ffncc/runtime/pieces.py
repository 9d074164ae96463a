"""Splits a long list of texts into pieces, and prepares each piece while the one before it runs."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from ffncc.support.batch import Batch

# A guess that is low for most prose, so that a piece is seldom too large for one call of the kernel.
_CHARACTERS_PER_TOKEN = 3
_SPECIAL_TOKENS = 3


def text_pieces(texts: Sequence[Any], tokens_at_once: int, max_tokens: int) -> list[range]:
    """Runs of texts or pairs that have about `tokens_at_once` tokens, judged by their characters."""
    pieces, start, tokens = [], 0, 0
    for stop, item in enumerate(texts, 1):
        try:
            characters = len(item) if isinstance(item, str) else sum(map(len, item))
        except TypeError:  # The tokenizer will say what is wrong with it.
            characters = 0
        tokens += min(characters // _CHARACTERS_PER_TOKEN + _SPECIAL_TOKENS, max_tokens)
        if tokens >= tokens_at_once or stop == len(texts):
            pieces.append(range(start, stop))
            start, tokens = stop, 0
    return pieces


def prepared_ahead(
    prepare: Callable[[range], Batch], pieces: Sequence[range]
) -> Generator[Batch, None, None]:
    """Gives each piece's batch, while a thread prepares the next. The thread ends with the iterator."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "ffncc tokenizer") as helper:
        batch = prepare(pieces[0])
        for piece in pieces[1:]:
            coming = helper.submit(prepare, piece)
            yield batch
            batch = coming.result()
        yield batch
