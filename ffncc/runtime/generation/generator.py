"""Runs prompts together, one token at a step, until each has ended."""

import reprlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ffncc.backend import DecodingKernel, KeyValueCache, ModelKernel
from ffncc.runtime.generation.caches import CachePool
from ffncc.runtime.generation.detokenizer import Detokenizer
from ffncc.runtime.generation.recompute import RecomputingKernel
from ffncc.runtime.generation.sampling import TokenChooser
from ffncc.runtime.generation.settings import GenerationSettings
from ffncc.runtime.ids import as_list, checked_ids
from ffncc.runtime.tokenizer import TextTokenizer
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError, UnsupportedError, needing_memory
from ffncc.support.interface import Interface

_MOST_TOGETHER = 32  # prompts. By then the arithmetic takes longer than the weights, and each holds a cache.
_NO_TYPES, _ONE_TOKEN_EACH = np.zeros(_MOST_TOGETHER, np.int32), np.arange(_MOST_TOGETHER + 1, dtype=np.int64)
_PROMPTS = "a text, a list of ids or a list of chat messages"

Piece = tuple[int, str | int]  # a prompt's number, and some of its new text or one of its new ids


@dataclass(frozen=True)
class _Prompt:
    """A prompt's checked ids. `as_text` asks for text back, which a chat's answer begins afresh."""

    number: int
    ids: list[int]
    new_tokens: int
    as_text: bool
    is_chat: bool


class _Continuation:
    """A prompt that is being continued."""

    def __init__(
        self, prompt: _Prompt, cache: KeyValueCache, choose: TokenChooser, text: Detokenizer | None
    ) -> None:
        self.prompt, self.cache, self.choose, self.text = prompt, cache, choose, text
        self.ids = prompt.ids.copy()
        self.unread = len(self.ids) - cache.length  # of the ids, by the kernel
        self.decoded = len(self.ids)  # of the ids, by the detokenizer
        self.longest = len(self.ids) + prompt.new_tokens


class TextGenerator:
    """Generates with one language model, for any number of threads at once."""

    def __init__(
        self, kernel: ModelKernel, interface: Interface, tokenizer: TextTokenizer | None, tokens_at_once: int
    ) -> None:
        self._kernel = kernel if isinstance(kernel, DecodingKernel) else RecomputingKernel(kernel)
        self._interface, self._tokenizer, self._tokens_at_once = interface, tokenizer, tokens_at_once
        self._caches = CachePool(self._kernel)

    def generate(
        self, given: Any, stream: bool, variables: Mapping[str, Any], named: Mapping[str, Any]
    ) -> Any:
        settings = GenerationSettings.parse(named, self._interface.generation)
        items = (
            given if isinstance(given, str) else as_list("prompt", given, f"{_PROMPTS}, or a list of those")
        )
        is_single = isinstance(items, str) or (len(items) > 0 and isinstance(items[0], Integral | Mapping))
        prompts = [
            self._prompt(at, "prompt" if is_single else f"prompt[{at}]", item, settings, variables)
            for at, item in enumerate([items] if is_single else items)
        ]
        if settings.stop:
            self._text_tokenizer("stop")
        pieces = self._pieces(prompts, settings, stream)
        if stream:
            return (piece for _, piece in pieces) if is_single else pieces
        parts: list[list[Any]] = [[] for _ in prompts]
        for number, piece in pieces:
            parts[number].append(piece)
        answers = [
            "".join(own) if prompt.as_text else own for prompt, own in zip(prompts, parts, strict=True)
        ]
        return answers[0] if is_single else answers

    def _text_tokenizer(self, name: str) -> TextTokenizer:
        if self._tokenizer is None:
            raise InputError(f"{name}: needs a tokenizer, and this model's checkpoint has none; use ids")
        return self._tokenizer

    def _prompt(
        self, number: int, name: str, item: Any, settings: GenerationSettings, variables: Mapping[str, Any]
    ) -> _Prompt:
        interface = self._interface
        item = item if isinstance(item, str) else as_list(name, item, _PROMPTS)
        is_chat = not isinstance(item, str) and len(item) > 0 and isinstance(item[0], Mapping)
        if is_chat:
            item = self._rendered(name, item, variables)
        elif variables:
            raise InputError(f"{name}: is {reprlib.repr(item)}, and template_variables are only for a chat")
        ids = item
        if isinstance(item, str):
            ids = self._text_tokenizer(name).all_ids(name, item, interface.max_length, not is_chat)
            if not ids and (start := interface.generation.get("bos_token_id")) is not None:
                ids = [start]
        if not ids:
            raise InputError(f"{name}: has no tokens, so there is nothing to continue")
        new_tokens = settings.new_tokens(name, len(ids), interface.max_length, interface.generation)
        checked = checked_ids([ids], interface.vocabulary, lambda _: name).tolist()
        return _Prompt(number, checked, new_tokens, isinstance(item, str), is_chat)

    def _rendered(self, name: str, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        try:
            from ffncc.runtime.generation.chat import render_chat
        except ImportError as error:
            raise UnsupportedError(f"{name}: a chat needs the Jinja2 package; install it") from error
        return render_chat(name, messages, self._text_tokenizer(name).settings, variables)

    def _begin(self, prompt: _Prompt, settings: GenerationSettings) -> _Continuation:
        text = None
        if self._tokenizer and (prompt.as_text or settings.stop):
            text = Detokenizer(self._tokenizer.whole, () if prompt.is_chat else prompt.ids, settings.stop)
        choose = TokenChooser(settings, prompt.ids, self._interface.width)
        return _Continuation(prompt, self._caches.take(prompt.ids), choose, text)

    def _pieces(self, prompts: list[_Prompt], settings: GenerationSettings, stream: bool) -> Iterator[Piece]:
        waiting = deque(prompt for prompt in prompts if prompt.new_tokens)
        running: list[_Continuation] = []
        ends, decodes_each = settings.eos_token_id, stream or bool(settings.stop)
        with needing_memory("generating"):
            while waiting or running:
                while waiting and len(running) < _MOST_TOGETHER:
                    running.append(self._begin(waiting.popleft(), settings))
                pieces: list[Piece] = []
                stepped, batch = self._next_batch(running)
                best = max([each.choose.best for each in stepped])
                logits = self._kernel.next_logits(batch, [each.cache for each in stepped], best)
                for at, each in enumerate(stepped):
                    if each.unread:
                        continue
                    each.ids.append(token := each.choose(logits[at]))
                    each.unread = 1
                    is_last = token in ends or len(each.ids) == each.longest
                    text = ""
                    if each.text and (decodes_each or is_last):
                        text = each.text.add(
                            each.ids[each.decoded : len(each.ids) - (token in ends)], is_last
                        )
                        each.decoded, is_last = len(each.ids), is_last or each.text.stopped
                    if text or not each.prompt.as_text:
                        pieces.append((each.prompt.number, text if each.prompt.as_text else token))
                    if is_last:
                        running.remove(each)
                        self._caches.give_back(each.cache, each.ids)
                try:
                    yield from pieces
                except GeneratorExit:  # Only here is every cache sure to be whole.
                    for each in running:
                        self._caches.give_back(each.cache, each.ids)
                    raise

    def _next_batch(self, running: list[_Continuation]) -> tuple[list[_Continuation], Batch]:
        """The texts that take part in the next step, and the tokens that it reads.

        Long prompts take several steps, so that Ctrl-C is seen soon and other texts go on meanwhile.
        """
        latest = [each.ids[-1] for each in running if each.unread == 1]
        if (count := len(latest)) == len(running):
            for each in running:
                each.unread = 0
            return running.copy(), Batch(
                np.array(latest, np.int32), _NO_TYPES[:count], _ONE_TOKEN_EACH[: count + 1]
            )
        stepped, ids, room = [], [], self._tokens_at_once
        for each in running:
            if count := min(each.unread, room if each.unread > 1 else 1):
                start = len(each.ids) - each.unread
                stepped.append(each)
                ids.append(each.ids[start : start + count])
                each.unread, room = each.unread - count, max(0, room - count)
        return stepped, Batch.of(ids)
