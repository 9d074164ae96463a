"""Tells a model's step which of its rows belong to which text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ffncc.runtime.abi import CACHE_WORDS, WORD, CacheField
from ffncc_backends.tvm.cpu.codegen.tir import Expr, Module, T, Variable, let, loop, when
from ffncc_backends.tvm.cpu.model_program import GroupField


class TextRows(NamedTuple):
    """One text of a group: its `count` rows from `first`, which follow `known` tokens in its cache."""

    number: Expr
    first: Expr
    count: Expr
    known: Expr
    pages: Expr  # of its cache, or 0


class Texts:
    """Reads the group of texts that the driver has described before a step's `ports`."""

    def __init__(self, module: Module, ports: Expr) -> None:
        self.module, group = module, let(ports - len(GroupField) * WORD)
        self.fields = {field: module.word(group, field) for field in GroupField}
        self.count = self.fields[GroupField.TEXTS]
        self._first_token = module.word(self.fields[GroupField.OFFSETS], 0)

    def text(self, number: Expr) -> TextRows:
        module, caches = self.module, self.fields[GroupField.CACHES]
        start, stop = (module.word(self.fields[GroupField.OFFSETS], number + end) for end in (0, 1))
        known, pages = Variable(0), Variable(0)
        with when(caches > 0):
            known.set(module.word(caches, number * CACHE_WORDS + CacheField.LENGTH))
            pages.set(module.word(caches, number * CACHE_WORDS + CacheField.PAGES))
        return TextRows(number, let(start - self._first_token), let(stop - start), known.get(), pages.get())

    @contextmanager
    def each(self) -> Iterator[TextRows]:
        with loop(self.count) as number:
            yield self.text(number)

    def token(self, field: GroupField, row: Expr) -> Expr:
        """A row's id or type."""
        return let(
            T.Cast("int64", self.module.load("int32", self.fields[field], (self._first_token + row) * 4))
        )
