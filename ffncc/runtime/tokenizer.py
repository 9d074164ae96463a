"""Turns texts into token ids, cut just as the model's reference library cuts them."""

import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ffncc.runtime.ids import checked_batch
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.interface import Interface, TextSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Pair = tuple[str, str]

_CHARACTERS_PER_TOKEN = 6  # more than in most prose, so that the first guess at a cut is enough
# Cutting a text changes only the tokens of the word that is cut, and WordPiece splits a word in at most 100.
_UNSETTLED_TOKENS = 128
# How a Unigram model splits the start of "aaa…" depends on its length, so no cut falls in a shorter repeat.
_LONGEST_REPEAT, _REPEAT_PROBE = 1 << 16, 64  # characters
# With fewer texts, waking the library's threads takes longer than they save.
_FEWEST_IN_PARALLEL = 64


class TextTokenizer:
    """A model's tokenizer, with the settings of its reference library. It is made on first use."""

    def __init__(self, interface: Interface, settings: TextSettings) -> None:
        self._interface, self.settings = interface, settings
        self._prompts = {"query": "", "document": "", **settings.prompts}  # Every embedder has these two.
        self._latest_prompt = "", 0
        self._long = 2 * _CHARACTERS_PER_TOKEN * (settings.max_tokens + _UNSETTLED_TOKENS)  # characters

    @cached_property
    def whole(self) -> "Tokenizer":
        """The tokenizer that keeps all of a text."""
        return self._open()

    @cached_property
    def cutting(self) -> "Tokenizer":
        """The tokenizer that cuts a text to the model's length."""
        tokenizer = self._open()
        tokenizer.enable_truncation(self.settings.max_tokens, direction=self.settings.cut_side)
        return tokenizer

    @cached_property
    def _special_ids(self) -> set[int]:
        return {at for at, token in self.cutting.get_added_tokens_decoder().items() if token.special}

    def _open(self) -> "Tokenizer":
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise UnsupportedError("text needs the tokenizers package; install it, or pass ids") from error
        return Tokenizer.from_str(self.settings.tokenizer)

    def chosen_prompt(self, prompt: str | None, name: str | None) -> str:
        """`prompt` if it is given, or else the checkpoint's prompt of that name, or its default one."""
        if prompt is not None:
            if not isinstance(prompt, str):
                raise InputError(f"prompt is {reprlib.repr(prompt)}; set it to a text")
            return prompt
        if name is not None and name not in self._prompts:
            raise InputError(f"prompt_name is {name!r}; set it to one of: {', '.join(self._prompts)}")
        return self._prompts.get(name or self.settings.default_prompt or "", "")

    def batch(self, texts: Sequence[Any], piece: range, prompt: str, in_parallel: bool) -> Batch:
        """The checked ids of a piece of the texts and pairs, each after `prompt`. A text may have none."""
        tokenize = self.cutting.encode_batch_fast
        prepared = [self._prepared(texts[at], prompt, at) for at in piece]
        try:
            if in_parallel and len(prepared) >= _FEWEST_IN_PARALLEL:
                encodings = tokenize(prepared)
            else:
                encodings = [tokenize([each])[0] for each in prepared]  # A batch of one wakes no thread.
        except TypeError:
            for at, each in zip(piece, prepared, strict=True):
                _require_unicode(f"texts[{at}]", "".join(each))
            raise
        ids = [each.ids for each in encodings]
        if self._interface.task == "classifier" and [] in ids:
            raise InputError(f"texts[{piece[ids.index([])]}]: has no tokens, so there is nothing to classify")
        types = [each.type_ids for each in encodings] if self.settings.uses_types else None
        return checked_batch(
            self._interface, ids, types, self._prompt_tokens(prompt) if prompt else 0, fewest=0
        )

    def single(self, item: Any, prompt: str) -> Batch:
        """`batch` for one text or pair. It runs on cold caches before each query, so it does little."""
        interface = self._interface
        try:
            encoding = self.cutting.encode_batch_fast([self._prepared(item, prompt, 0)])[0]
        except TypeError:
            return self.batch([item], range(1), prompt, False)
        ids, types = encoding.ids, encoding.type_ids if self.settings.uses_types else None
        count = len(ids)
        if not (0 < count <= interface.max_length and max(ids) < interface.vocabulary) or (
            types and max(types) >= interface.token_types
        ):
            return self.batch([item], range(1), prompt, False)
        return Batch(
            np.array(ids, np.int32),
            np.array(types or [0] * count, np.int32),
            np.array([0, count], np.int64),
            self._prompt_tokens(prompt) if prompt else 0,
        )

    def _prompt_tokens(self, prompt: str) -> int:
        """How many of a text's first tokens count as its prompt: all of the prompt's but a closing one."""
        latest, count = self._latest_prompt
        if prompt != latest:
            ids = self.cutting.encode_batch_fast([self._prepared(prompt, "", 0)])[0].ids
            count = len(ids) - bool(ids and ids[-1] in self._special_ids)
            self._latest_prompt = prompt, count
        return count

    def all_ids(self, name: str, text: str, most: int, adds_special: bool) -> list[int]:
        """The ids of the whole text. Of one with far more than `most`, only enough to show that."""
        _require_unicode(name, text := self._shortened(text, most))
        return list(self.whole.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids)

    def _prepared(self, item: Any, prompt: str, at: int) -> str | Pair:
        if isinstance(item, str):
            text = prompt + item
            return text if len(text) <= self._long else self._shortened(text, self.settings.max_tokens)
        pair = item.tolist() if hasattr(item, "tolist") else item
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(t, str) for t in pair)):
            raise InputError(f"texts[{at}]: is {reprlib.repr(item)}; expected a text, or a pair of texts")
        first, second = prompt + pair[0], pair[1]
        is_short = len(first) <= self._long and len(second) <= self._long
        return (first, second) if is_short else self._shortened_pair(first, second)

    def _count(self, text: str) -> int:
        _require_unicode("a long text", text)
        return len(self.whole.encode_batch_fast([text], add_special_tokens=False)[0])

    def _shortened(self, text: str, tokens: int) -> str:
        """Enough of the text's kept end to give more than `tokens` of its tokens, or else all of it."""
        way = 1 if self.settings.cut_side == "right" else -1
        size, count = _CHARACTERS_PER_TOKEN * (tokens + _UNSETTLED_TOKENS), -1
        while len(text) > 2 * size:
            part = text[:size] if way == 1 else text[-size:]
            count, before = self._count(part), count
            may_cut = size >= _LONGEST_REPEAT or not _ends_in_repeat(part[::way])
            if may_cut and count > tokens + _UNSETTLED_TOKENS:
                return part
            if count == before:
                text = _without_repeats(text[::way], size // 2)[::way]
            size *= 2
        return text

    def _shortened_pair(self, first: str, second: str) -> Pair:
        """Shortens both texts. The one with more tokens still has more, since it keeps any odd token."""
        if len(first) <= len(second):
            count = self._count(first)
            first_has_more = self._count(self._shortened(second, count)) < count
        else:
            count = self._count(second)
            first_has_more = self._count(self._shortened(first, count)) > count
        most = self.settings.max_tokens
        fewer = self._shortened(second if first_has_more else first, most)
        more = self._shortened(first if first_has_more else second, max(most, self._count(fewer)))
        return (more, fewer) if first_has_more else (fewer, more)


def _ends_in_repeat(text: str) -> bool:
    return text[-_REPEAT_PROBE:] in text[-2 * _REPEAT_PROBE : -1]


def _without_repeats(text: str, size: int) -> str:
    """Drops what only repeats the second run of `size` characters, which has added no token.

    So megabytes of spaces, or of one endless word, need not be tokenized.
    """
    end = 2 * size
    period = text.find(text[size:end], size + 1, end + size) - size
    if period < 0:
        return text
    repeated = text[end - size // period * period : end]
    while text.startswith(repeated, end):
        end += len(repeated)
    return text[: 2 * size] + text[end:]


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name}: has the lone surrogate {text[error.start]!r}; decode its bytes with the right encoding"
        ) from None
