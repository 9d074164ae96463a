"""The kernel that runs a whole model's machine code, and a language model's cache of keys and values."""

import ctypes
import dataclasses
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ffncc.runtime.abi import KEY_RUN, PAGE_KEYS, Flow, ModelPort, ModelSetting
from ffncc.runtime.block import Build, NativeCode, data_pointer
from ffncc.runtime.memory import address_of, allocate, spilled
from ffncc.support.arrays import FLOAT32, Array, Ports
from ffncc.support.batch import Batch
from ffncc.support.errors import UnsupportedError
from ffncc.support.integers import ceil_div
from ffncc.support.interface import Interface

_pack_ports = struct.Struct(f"{len(ModelPort)}q").pack


def model_ports(interface: Interface) -> Ports:
    """What a model's `Build` has in place of a block's ports. Only the answers' width is read."""
    return Ports({"ids": 1}, (interface.width,))


def _unpickled(build: Build, threads: int) -> "NativeModel":
    hot = allocate(len(build.weights))
    hot[:] = build.weights
    return NativeModel(
        dataclasses.replace(build, weights=hot, cold_weights=spilled(build.cold_weights)), threads
    )


class PagedCache:
    """One text's keys and values in every layer, in pages that the model's code lays out."""

    def __init__(self, page_bytes: int) -> None:
        self.length = self._capacity = self.address = 0
        self._page_bytes, self._memory = page_bytes, np.empty(0, np.uint8)

    def truncate(self, length: int) -> None:
        if length < self.length:  # The code clears a run of keys only when it starts that run.
            self.length = length - length % KEY_RUN

    def reserve(self, length: int) -> None:
        """Makes room for `length` keys. Pages take no memory until they are written."""
        if length > self._capacity:
            pages, used = 2 * ceil_div(length, PAGE_KEYS), ceil_div(self.length, PAGE_KEYS) * self._page_bytes
            memory = allocate(pages * self._page_bytes)
            memory[:used] = self._memory[:used]
            self._memory, self.address, self._capacity = memory, address_of(memory), pages * PAGE_KEYS


class NativeModel(NativeCode):
    """A kernel that runs a whole model's `Build` in this process."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has this target's code. For CPUs of other kinds, each should load the saved file."""
        return _unpickled, (self.build, self.threads)

    def use(self, build: Build) -> None:
        super().use(build)
        vars(self).pop("_measure_scratch", None)

    @cached_property
    def _measure_scratch(self) -> Callable[..., None]:
        return self.loaded.function("ffncc_scratch", 5)

    def __call__(self, batch: Batch) -> Array:
        rows = len(batch) if self.build.settings[ModelSetting.ANSWERS_TEXTS] else len(batch.ids)
        return self._answers(batch, rows, Flow.ANSWERS)

    def _answers(self, batch: Batch, rows: int, flow: Flow, caches: int = 0, best: int = 0) -> Array:
        answers = np.empty((rows, self.build.ports.outputs[0]), FLOAT32)
        arrays = map(data_pointer, (batch.ids, batch.types, batch.offsets, answers))
        ports = _pack_ports(*arrays, batch.prompt_tokens, caches, flow, best)
        texts, scratch = len(batch), ctypes.c_int64()
        self._measure_scratch(self._address, ports, texts, self.threads, ctypes.addressof(scratch))
        self._enter(ports, texts, scratch.value)
        return answers

    def new_cache(self) -> PagedCache:
        if not (page_bytes := self.build.settings[ModelSetting.PAGE_BYTES]):
            raise UnsupportedError(
                "this model's attention is not causal, so it cannot generate; load it with pooling= for "
                "embeddings, or call it on ids for its logits"
            )
        return PagedCache(page_bytes)

    def next_logits(self, batch: Batch, caches: Sequence[PagedCache], best: int = 0) -> Array:
        """Without `best`, the logits have the same bits as the last row of a call on the whole text."""
        offsets = batch.offsets.tolist()
        lengths = [
            cache.length + stop - start
            for cache, start, stop in zip(caches, offsets, offsets[1:], strict=False)
        ]
        for cache, length in zip(caches, lengths, strict=True):
            cache.reserve(length)
        table = np.array([(cache.address, cache.length) for cache in caches], np.int64)
        flow = Flow.BEST_LOGITS if best else Flow.NEXT_LOGITS
        logits = self._answers(batch, len(caches), flow, data_pointer(table), best)
        for cache, length in zip(caches, lengths, strict=True):
            cache.length = length
        return logits
