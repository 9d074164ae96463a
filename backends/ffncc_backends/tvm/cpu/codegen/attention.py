"""Attention for one head of keys and values: pack them, then take the queries a block at a time.

Only one block's scores exist at once, so memory grows with a text's length and not with its square. A row's
sums run over its keys in their own order, page by page, so its bits depend on no other row, on no thread,
and not on whether its keys came from a cache.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from ffncc.ir.activations import LOG2_E
from ffncc.runtime.abi import KEY_RUN, LINE, PAGE_KEYS
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout, padded
from ffncc_backends.tvm.cpu.codegen.attention_numbers import AttentionNumbers, Column
from ffncc_backends.tvm.cpu.codegen.attention_tiles import AttentionTiles
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    T,
    Variable,
    div,
    equal,
    let,
    loop,
    maximum,
    minimum,
    mod,
    select,
    steps,
    when,
)

# A weight below this power of two is 0. No sum with a weight of 1 notices, and no product is subnormal.
_LEAST_POWER = -92
_PACKING_ROWS = 8  # Packing a key and its value takes about as long as their products with so many queries.
_WORK_WORTH_A_THREAD = 250_000  # multiplications
_HEADS_THAT_EVEN_OUT = 8  # for each thread


class AttentionOperands(Protocol):
    """One head's queries, keys, values and results, wherever its model or its host keeps them.

    A row is the address of contiguous float32 numbers. `spare` is room for one, if it must be made.
    """

    rows: Expr  # of queries, counting those of all heads that share these keys
    keys: Expr
    scale: Expr  # float32
    adjusts: bool  # whether `adjust` does anything
    may_shift: bool  # whether adding one number to all of a row's scores leaves its result alone

    def query(self, row: Expr, spare: Expr) -> Expr: ...

    def key(self, key: Expr, spare: Expr) -> Expr: ...

    def value(self, key: Expr, spare: Expr) -> Expr: ...

    def visible(self, row: Expr) -> tuple[Expr, Expr]:
        """The range of keys that a row attends to. Neither end falls as `row` rises."""

    def adjust(self, row: Expr, scores: Expr, start: Expr, stop: Expr) -> None:
        """Changes scaled scores in place, for whole runs. Key k's is at `scores` + 4 k."""

    def has_no_weights(self, total: Expr) -> Expr | None:
        """Whether a row whose softmax has this denominator gets weights of 0; None if that never happens."""

    def store(self, row: Expr, result: Column, spare: Expr) -> None: ...


class HeadAttention:
    """Emits the code for one head. `memory` is the thread's own, for texts of up to `most_keys` keys."""

    def __init__(
        self,
        tiles: AttentionTiles,
        layout: AttentionLayout,
        operands: AttentionOperands,
        memory: Expr,
        most_keys: Expr,
    ) -> None:
        self.tiles, self.layout, self.operands = tiles, layout, operands
        self.v, self.module, self.numbers = tiles.v, tiles.v.module, AttentionNumbers(tiles.v, layout)
        row = self.row_bytes = let(layout.row)
        self.spare, self.centre, self.queries = memory, let(memory + row), let(memory + 2 * row)
        self.results = let(self.queries + layout.query_rows * row)
        self.factors = let(self.results + layout.query_rows * row)
        self.scores = let(self.factors + layout.query_rows * LINE)
        # Where keys and values go if there is no cache for them.
        self.own_pages = let(self.scores + layout.query_rows * _score_bytes(padded(most_keys, KEY_RUN)))

    def pack(self, pages: Expr, page_stride: Expr, known: Expr, centres: bool) -> None:
        """Packs the keys and values from `known` on. With `centres`, integer keys lose their mean."""
        layout, numbers, operands = self.layout, self.numbers, self.operands
        centre = self._centre() if centres and layout.form.integer and operands.may_shift else None
        with steps(known & -KEY_RUN, operands.keys, KEY_RUN) as first:
            page, inside = let(pages + div(first, PAGE_KEYS) * page_stride), mod(first, PAGE_KEYS)
            start, stop = maximum(first, known), minimum(first + KEY_RUN, operands.keys)
            is_new = let(equal(start, first))
            with when(T.And(is_new, stop < first + KEY_RUN)):
                numbers.clear_run(page, inside)
            with steps(start, stop, 1) as key:
                place, staged = let(inside + key - first), let(self.queries + (key - first) * self.row_bytes)
                numbers.pack_value(self._columns(operands.value(key, self.spare), layout.width), page, place)
                row = self._columns(operands.key(key, self.spare), layout.depth, centre)
                numbers.stage_key(row, staged, page, place)
                with when(T.Not(is_new)):
                    numbers.insert_key(staged, page, place)
            with when(is_new):
                numbers.transpose_keys(self.queries, self.row_bytes, page, inside)

    def _columns(self, row: Expr, width: Expr, less: Expr | None = None) -> Column:
        """Reads a row a vector at a time, with zeros past its end."""
        v, row = self.v, let(row)
        ragged = not isinstance(width, int) or bool(width % KEY_RUN)
        if less is None:
            return lambda column: v.load_row(row, column, width, ragged)
        return lambda column: (
            v.load_row(row, column, width, ragged) - self.module.load(v.floats, less, column * 4)
        )

    def _centre(self) -> Expr:
        """The mean of the first keys. Keys share a large part, which would use up the integers' range."""
        v, module, depth = self.v, self.module, self.layout.depth
        count = minimum(self.operands.keys, KEY_RUN)
        share = v.splat(let(T.float32(1) / T.Cast("float32", count)))
        with steps(0, padded(depth, KEY_RUN), v.lanes) as column:
            module.store(v.constant(0), self.centre, column * 4)
        with loop(count) as key:
            row = self._columns(self.operands.key(key, self.spare), depth)
            with steps(0, padded(depth, KEY_RUN), v.lanes) as column:
                total = v.fma(row(column), share, module.load(v.floats, self.centre, column * 4))
                module.store(total, self.centre, column * 4)
        return self.centre

    def attend(self, pages: Expr, page_stride: Expr, part: Expr, parts: Expr) -> None:
        """Does every `parts`-th block of queries, which shares causal attention's work evenly too."""
        layout, operands, lanes = self.layout, self.operands, self.v.lanes
        # Unless scores are adjusted, they are wanted only as powers of two.
        scale = let(operands.scale * T.float32(1 if operands.adjusts else LOG2_E))
        with steps(part * layout.query_rows, operands.rows, parts * layout.query_rows) as first:
            rows = minimum(layout.query_rows, operands.rows - first)
            start = let(operands.visible(first)[0] & -KEY_RUN)
            stop = let(padded(operands.visible(first + rows - 1)[1], KEY_RUN))
            stride = let(_score_bytes(stop - start))
            with loop(rows) as row:
                query = self._columns(operands.query(first + row, self.spare), layout.depth)
                self.numbers.pack_query(
                    query, scale, self.queries + row * self.row_bytes, self.factors + row * LINE
                )
            with _by_page(start, stop) as (page, inside, key, keys):
                strips = pages + page * page_stride + div(inside, lanes) * layout.key_strip, layout.key_strip
                scores, turns = (
                    self.scores + (key - start) * 4,
                    div(layout.depth + layout.turn_terms - 1, layout.turn_terms),
                )
                queries = self.queries, self.row_bytes
                self.tiles.multiply(
                    layout.form, rows, div(keys, lanes), *queries, *strips, scores, stride, turns, 0
                )
            with loop(rows) as row:
                softmax = _Softmax(
                    self, first + row, let(self.scores + row * stride), start, pages, page_stride
                )
                softmax.run(stop, let(self.factors + row * LINE))
            with _by_page(start, stop) as (page, inside, key, keys):
                weights = self.scores + (key - start) * (layout.form.operand.bits // 8), stride
                values = pages + page * page_stride + layout.values_offset + inside * layout.term_bytes
                results, turns = (self.results, self.row_bytes), div(keys, layout.turn_terms)
                fields = *weights, values, layout.value_strip, *results, turns, key - start
                self.tiles.multiply(layout.value_form, rows, layout.value_strips, *fields)
            with loop(rows) as row:
                result = self.numbers.result(self.results + row * self.row_bytes, self.factors + row * LINE)
                operands.store(first + row, result, self.spare)


def share_heads(
    layout: AttentionLayout, heads: Expr, queries: Expr, keys: Expr, most_threads: Expr
) -> tuple[Expr, Expr]:
    """How many threads are worth having, and into how many parts each head's `queries` are cut for them."""
    work = heads * (queries + _PACKING_ROWS) * keys * (layout.depth + layout.width)
    threads = minimum(div(work, _WORK_WORTH_A_THREAD) + 1, most_threads)
    is_even = T.Or(equal(mod(heads, threads), 0), heads >= _HEADS_THAT_EVEN_OUT * threads)
    parts = select(is_even, 1, minimum(threads, maximum(div(queries, 2 * layout.query_rows), 1)))
    return minimum(threads, heads * parts), parts


def _score_bytes(keys: Expr) -> Expr:
    """Rows that are an odd number of lines apart spread over a cache's sets."""
    return keys * 4 | LINE


@contextmanager
def _by_page(start: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """Gives each page that a range of keys touches, with its first key there and in all, and their count."""
    with steps(div(start, PAGE_KEYS), div(stop + (PAGE_KEYS - 1), PAGE_KEYS), 1) as page:
        key = maximum(start, page * PAGE_KEYS)
        yield page, let(key - page * PAGE_KEYS), key, let(minimum(stop, (page + 1) * PAGE_KEYS) - key)


class _Softmax:
    """Turns one row of scores, whose first key is `origin`, into weights in the same memory."""

    def __init__(
        self, head: HeadAttention, row: Expr, buffer: Expr, origin: Expr, pages: Expr, page_stride: Expr
    ) -> None:
        self.v, self.module, self.numbers, self.operands = head.v, head.module, head.numbers, head.operands
        self.row, self.origin, self.scores = let(row), origin, let(buffer - origin * 4)
        self.weights = let(buffer - origin * (head.layout.form.operand.bits // 8))
        self.low, self.high = self.operands.visible(self.row)
        self.start, self.stop = let(self.low & -KEY_RUN), let(padded(self.high, KEY_RUN))
        self.pages, self.page_stride = pages, page_stride

    def _page(self, key: Expr) -> Expr:
        """The key's page, moved back so that the key's own number finds its steps there."""
        return let(self.pages + div(key, PAGE_KEYS) * (self.page_stride - 4 * PAGE_KEYS))

    @contextmanager
    def _runs(self, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Gives each run's `_page` and first key. Only integers have steps in their pages."""
        if not self.numbers.form.integer:
            with steps(start, stop, KEY_RUN) as first:
                yield None, first
            return
        with _by_page(start, stop) as (_, _, key, keys):
            page = self._page(key)
            with steps(key, key + keys, KEY_RUN) as first:
                yield page, first

    def run(self, block_stop: Expr, factors: Expr) -> None:
        v, numbers = self.v, self.numbers
        unit = LOG2_E if self.operands.adjusts else 1.0
        peak, total = v.splat(self._peak(factors, unit)), Variable(v.constant(0))
        self._clear(self.origin, self.start)
        with self._runs(self.start, self.stop) as (page, first):
            weights = []
            for key in self._vectors(first):
                power = self._load(key) - peak
                power = let(power * v.constant(unit) if self.operands.adjusts else power)
                weights.append(v.exp2(power, numbers.exp2_terms, _LEAST_POWER))
                total.set(numbers.add_weight(total.get(), weights[-1], page, key))
            numbers.store_weights(weights, self.weights, first)
        self._clear(self.stop, block_stop)
        denominator = Variable(v.across(total.get(), T.Add))
        if (empty := self.operands.has_no_weights(denominator.get())) is not None:
            with when(empty):
                self._clear(self.start, self.stop)
                denominator.set(T.float32(1))
        numbers.set_denominator(factors, denominator.get())

    def _vectors(self, first: Expr) -> list[Expr]:
        return [let(first + lane) for lane in range(0, KEY_RUN, self.v.lanes)]

    def _load(self, key: Expr) -> Expr:
        return self.module.load(self.v.floats, self.scores, key * 4)

    def _clear(self, start: Expr, stop: Expr) -> None:
        with steps(start, stop, KEY_RUN) as first:
            self.numbers.store_weights([self.v.constant(0)] * (KEY_RUN // self.v.lanes), self.weights, first)

    def _peak(self, factors: Expr, unit: float) -> Expr:
        """Makes the scores final, with −∞ for the keys that the row does not see, and gives the largest."""
        v, numbers, integer = self.v, self.numbers, self.numbers.layout.form.integer
        as_float = numbers.scores(self.scores, factors)
        score: Callable[[Expr, Expr], Expr] = as_float
        if self.operands.adjusts:
            if integer:
                with steps(self.start, self.stop, v.lanes) as key:
                    self.module.store(as_float(self._page(key), key), self.scores, key * 4)
            self.operands.adjust(self.row, self.scores, self.start, self.stop)
            score = lambda _, key: self._load(key)  # noqa: E731
        peak = Variable(v.constant(-math.inf))

        def finish(page: Expr, first: Expr, masked: bool) -> None:
            values = []
            for key in self._vectors(first):
                value = numbers.with_value_steps(score(page, key), page, key, unit)
                if masked:
                    seen = T.And(v.inside(key, self.high), T.Not(v.inside(key, self.low)))
                    value = let(T.Select(seen, value, v.constant(-math.inf)))
                if masked or integer:
                    self.module.store(value, self.scores, key * 4)
                values.append(value)
            peak.set(T.Max(functools.reduce(T.Max, values), peak.get()))

        second, last = let(self.start + KEY_RUN), let(self.stop - KEY_RUN)
        finish(self._page(self.start), self.start, masked=True)
        with when(second <= last):
            with self._runs(second, last) as (page, first):
                finish(page, first, masked=False)
            finish(self._page(last), last, masked=True)
        return v.across(peak.get(), T.Max)
