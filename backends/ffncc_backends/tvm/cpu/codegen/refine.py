"""Emits the step that replaces the largest bounds on a text's logits with exact products.

A threshold falls from the largest bound. Each word whose bound it passes is computed, until enough exact
logits lie above it. No other word can then be among them.
"""

import math

from ffncc.runtime.abi import LINE, WORD, BlockField
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.lookup import TableRow
from ffncc_backends.tvm.cpu.codegen.texts import Texts
from ffncc_backends.tvm.cpu.codegen.threads import TaskQueue, Threads
from ffncc_backends.tvm.cpu.codegen.tile import prefetch
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    div,
    let,
    loop,
    minimum,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.model_program import JOB_BYTES, GroupField, TableCode
from ffncc_backends.tvm.cpu.program import JobField

_FIRST_FALL, _FALL_GROWTH = 3, 1.3  # in logits. The first is about a bound's margin.
_MOST_FALLS = 40  # Then every word is computed.
_SCANNED = 64  # bounds whose largest is kept, so that a fall skips most of them at once


def emit_refine(target: Target, code: TableCode) -> Module:
    module = Module()
    v, threads = Vectors(module, target), Threads(module, target)
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        block, ports = module.word(job, JobField.BLOCK), module.word(job, JobField.PORTS)
        table = module.word(block, BlockField.COLD_WEIGHTS if code.cold else BlockField.WEIGHTS)
        texts, own = Texts(module, ports), let(job + JOB_BYTES + seat * code.refine_scratch)
        with threads.default_floating_point(own), TaskQueue(threads, job).tasks(texts.count) as text:
            widths = code.width, code.rows, code.rows
            rows = (let(module.word(ports, port) + text * (4 * width)) for port, width in enumerate(widths))
            _Refiner(v, code, table, own, *rows).run(minimum(texts.fields[GroupField.BEST], code.rows))
    with module.function("ffncc_run", 5) as [block, ports, count, most_threads, job]:
        module.set_word(job, JobField.BLOCK, block)
        module.set_word(job, JobField.PORTS, ports)
        threads.launch(job, minimum(count, most_threads))
    return module


class _Refiner:
    """Emits the work for one text. The scratch holds the numbers of the computed words, then runs' maxima."""

    def __init__(self, v: Vectors, code: TableCode, table: Expr, scratch: Expr, *rows: Expr) -> None:
        self.v, self.module, self.code, self.table = v, v.module, code, table
        self.x, self.bounds, self.logits = rows
        self.words, self.maxima, self.count = scratch, let(scratch + WORD * code.rows), Variable(0)

    def run(self, wanted: Expr) -> None:
        module = self.module
        threshold, ceiling = Variable(self._copy_bounds()), Variable(T.float32(math.inf))
        fall, falls, above = Variable(T.float32(_FIRST_FALL)), Variable(0), Variable(0)
        with T.While(T.And(above.get() < wanted, falls.get() <= _MOST_FALLS)):
            threshold.set(
                T.Select(falls.get() < _MOST_FALLS, threshold.get() - fall.get(), T.float32(-math.inf))
            )
            listed = let(self.count.get())
            self._list_words(threshold.get(), ceiling.get())
            with steps(listed, self.count.get(), 1) as place:
                self._compute(module.word(self.words, place))
            above.set(0)
            with loop(self.count.get()) as place:
                logit = module.load("float32", self.logits, module.word(self.words, place) * 4)
                above.add(select(logit >= threshold.get(), 1, 0))
            ceiling.set(threshold.get())
            fall.set(fall.get() * T.float32(_FALL_GROWTH))
            falls.add(1)

    def _copy_bounds(self) -> Expr:
        """Starts the logits as their bounds, notes each run's largest, and gives the largest of all."""
        v, words, lowest = self.v, self.code.rows, self.v.constant(-math.inf)
        peak = Variable(T.float32(-math.inf))
        with steps(0, words, _SCANNED) as first:
            largest = lowest
            for column in (let(first + lane) for lane in range(0, _SCANNED, v.lanes)):
                bounds = self.module.load(v.floats, self.bounds, column * 4)
                v.store_row(bounds, self.logits, column, words)
                bounds = T.Select(v.inside(column, words), bounds, lowest) if words % _SCANNED else bounds
                largest = let(T.Max(bounds, largest))
            self.module.store(largest := v.across(largest, T.Max), self.maxima, div(first, _SCANNED) * 4)
            peak.set(T.Max(largest, peak.get()))
        return peak.get()

    def _list_words(self, threshold: Expr, ceiling: Expr) -> None:
        """Lists the words whose bounds are from `threshold` up to `ceiling`, and asks for their rows."""
        module, words = self.module, self.code.rows
        with (
            steps(0, words, _SCANNED) as first,
            when(module.load("float32", self.maxima, div(first, _SCANNED) * 4) >= threshold),
            steps(first, minimum(first + _SCANNED, words), 1) as word,
        ):
            bound = module.load("float32", self.bounds, word * 4)
            with when(T.And(bound >= threshold, bound < ceiling)):
                module.set_word(self.words, self.count.get(), word)
                self.count.add(1)
                row = TableRow(self.v, self.code, self.table, word)
                with steps(0, self.code.row_bytes, LINE) as line:
                    prefetch(row.start, line)

    def _compute(self, word: Expr) -> None:
        v, width = self.v, self.code.width
        row, total = TableRow(v, self.code, self.table, word), Variable(v.constant(0))
        with steps(0, width, v.lanes) as column:
            product = let(self.module.load(v.floats, self.x, column * 4) * row(column))
            total.add(
                T.Select(v.inside(column, width), product, v.constant(0)) if width % v.lanes else product
            )
        self.module.store(v.across(total.get(), T.Add), self.logits, word * 4)
