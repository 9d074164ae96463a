"""Emits attention on a host's strided tensors and masks. A task is a run of heads, or a part of one head."""

from collections.abc import Callable

from ffncc.runtime.abi import (
    LINE,
    OPERAND_WORDS,
    PAGE_KEYS,
    WORD,
    AttentionOperand,
    AttentionPort,
    MaskKind,
    OperandField,
)
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout, padded
from ffncc_backends.tvm.cpu.codegen.attention import HeadAttention, share_heads
from ffncc_backends.tvm.cpu.codegen.attention_numbers import Column
from ffncc_backends.tvm.cpu.codegen.attention_tiles import AttentionTiles
from ffncc_backends.tvm.cpu.codegen.threads import TaskQueue, Threads
from ffncc_backends.tvm.cpu.codegen.tile import prefetch
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    call,
    ceil_div,
    div,
    equal,
    let,
    minimum,
    mod,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm
from ffncc_backends.tvm.cpu.model_program import JOB_BYTES
from ffncc_backends.tvm.cpu.program import JobField

# The job's own words: into how many parts a head's queries are cut, and how many of those are one task.
_PARTS, _RUN = JobField.SETTINGS, JobField.SETTINGS + 1
_TASKS_FOR_A_THREAD = 8
_UNROLL = 4
_Q, _K, _V, _RESULT, _FIRST_MASK = map(int, AttentionOperand)


def emit_host_attention(target: Target, form: MatMulForm, depth: int | None, width: int | None) -> Module:
    """A size of None is read when the code runs."""
    module = Module()
    v, threads = Vectors(module, target), Threads(module, target)
    tiles, forms = AttentionTiles(v), AttentionLayout(form, v.lanes, depth, width)
    tiles.define(forms.form)
    tiles.define(forms.value_form)

    def layout_of(ports: Expr) -> AttentionLayout:
        sizes = (
            depth or module.word(ports, AttentionPort.DEPTH),
            width or module.word(ports, AttentionPort.WIDTH),
        )
        return AttentionLayout(form, v.lanes, *sizes)

    def thread_bytes(ports: Expr) -> Expr:
        """By whole pages of keys, so that a text which grows seldom needs new memory."""
        layout, keys = layout_of(ports), padded(module.word(ports, AttentionPort.KEYS), PAGE_KEYS)
        return let(padded(layout.fixed_scratch + keys * layout.key_scratch, LINE))

    def heads_of(ports: Expr) -> Expr:
        return let(module.word(ports, AttentionPort.BATCH) * module.word(ports, AttentionPort.HEADS))

    with module.function("head", 6) as [ports, own, head, next_head, part, parts]:
        layout = layout_of(ports)
        operands = _StridedHead(v, layout, ports, head, next_head)
        attention, page = HeadAttention(tiles, layout, operands, own, operands.keys), let(layout.page)
        attention.pack(attention.own_pages, page, 0, False)
        attention.attend(attention.own_pages, page, part, parts)
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        ports, parts, run = (module.word(job, field) for field in (JobField.PORTS, _PARTS, _RUN))
        own, count = let(job + JOB_BYTES + seat * thread_bytes(ports)), let(heads_of(ports) * parts)
        with threads.default_floating_point(own), TaskQueue(threads, job).tasks(ceil_div(count, run)) as task:
            stop = minimum((task + 1) * run, count)
            with steps(task * run, stop, 1) as number:
                next_head = div(minimum(number + 1, stop - 1), parts)
                call("head", ports, own, div(number, parts), next_head, mod(number, parts), parts)
    with module.function("ffncc_scratch", 3) as [ports, most_threads, size]:
        module.set_word(size, 0, JOB_BYTES + most_threads * thread_bytes(ports))
    with module.function("ffncc_run", 5) as [block, ports, queries, most_threads, job]:
        heads, keys = heads_of(ports), module.word(ports, AttentionPort.KEYS)
        count, parts = share_heads(layout_of(ports), heads, queries, keys, most_threads)
        run = select(count > 1, ceil_div(heads * parts, count * _TASKS_FOR_A_THREAD), heads * parts)
        for field, value in {JobField.BLOCK: block, JobField.PORTS: ports, _PARTS: parts, _RUN: run}.items():
            module.set_word(job, field, value)
        threads.launch(job, count)
    return module


class _StridedHead:
    """The `AttentionOperands` of one head of a host's tensors."""

    # Scores stay unscaled by log2(e) even with no mask, since that could overflow where the host's do not.
    adjusts = True
    may_shift = False  # A mask may put a constant among the scores, or hide a key that is NaN or huge.

    def __init__(self, v: Vectors, layout: AttentionLayout, ports: Expr, head: Expr, next_head: Expr) -> None:
        self.v, self.module, self.layout, self.ports = v, v.module, layout, ports
        self.rows, self.keys = (v.module.word(ports, p) for p in (AttentionPort.QUERIES, AttentionPort.KEYS))
        self.scale = self._number(ports, AttentionPort.SCALE)
        heads = v.module.word(ports, AttentionPort.HEADS)
        self.head, following = ((div(each, heads), mod(each, heads)) for each in (head, next_head))
        self.starts = {x: self._start(x, self.head) for x in (_Q, _K, _V, _RESULT)}
        self.coming = {x: self._start(x, following) for x in (_Q, _K, _V)}
        self.values_times_zero = Variable(v.constant(0))  # Their sum is NaN unless all are finite.
        # The bytes between tokens and between channels. In the formula, k's tokens are its columns.
        axes = OperandField.ROW_STRIDE, OperandField.COLUMN_STRIDE
        self.strides = {
            x: [let(self._field(x, axis) * 4) for axis in (axes[::-1] if x == _K else axes)]
            for x in self.starts
        }

    def _number(self, words: Expr, index: Expr) -> Expr:
        return let(T.Cast("float32", self.module.load("float64", words, index * WORD)))

    def _words(self, operand: Expr) -> Expr:
        return self.ports + (operand * OPERAND_WORDS + len(AttentionPort)) * WORD

    def _field(self, operand: Expr, field: OperandField) -> Expr:
        return self.module.word(self._words(operand), field)

    def _start(self, operand: Expr, head: tuple[Expr, Expr]) -> Expr:
        offset = head[0] * self._field(operand, OperandField.BATCH_STRIDE)
        offset += head[1] * self._field(operand, OperandField.HEAD_STRIDE)
        return let(self._field(operand, OperandField.DATA) + offset * 4)

    def _row(self, operand: int, token: Expr, width: Expr, spare: Expr) -> Expr:
        token_bytes, channel_bytes = self.strides[operand]
        row = let(self.starts[operand] + token * token_bytes)
        with when(T.Not(equal(channel_bytes, 4))):
            self._copy(row, channel_bytes, spare, 4, width)
        return select(equal(channel_bytes, 4), row, spare)

    def query(self, row: Expr, spare: Expr) -> Expr:
        return self._row(_Q, row, self.layout.depth, spare)

    def key(self, key: Expr, spare: Expr) -> Expr:
        return self._row(_K, key, self.layout.depth, spare)

    def value(self, key: Expr, spare: Expr) -> Expr:
        v, width, row = self.v, self.layout.width, self._row(_V, key, self.layout.width, spare)
        if self.layout.form.integer:
            with steps(0, width, v.lanes) as column:
                x = v.load_row(row, column, width, ragged=True)
                self.values_times_zero.set(v.fma(x, v.constant(0), self.values_times_zero.get()))
        return row

    def visible(self, row: Expr) -> tuple[Expr, Expr]:
        return T.int64(0), self.keys

    def adjust(self, row: Expr, scores: Expr, start: Expr, stop: Expr) -> None:
        self._prefetch(row)
        v = self.v
        with steps(_FIRST_MASK, self.module.word(self.ports, AttentionPort.MASKS) + _FIRST_MASK, 1) as mask:
            kind = self._field(mask, OperandField.MASK_KIND)
            with when(equal(kind, MaskKind.ADD)):
                self._apply(mask, row, scores, lambda score, given: score + given)
            with when(T.Not(equal(kind, MaskKind.ADD))):
                hides = v.splat(let(T.Cast("float32", select(equal(kind, MaskKind.FILL_WHERE_TRUE), 1, 0))))
                fill = v.splat(self._number(self._words(mask), OperandField.FILL))
                self._apply(mask, row, scores, lambda score, given: T.Select(T.EQ(given, hides), fill, score))

    def _apply(self, mask: Expr, row: Expr, scores: Expr, combine: Callable[[Expr, Expr], Expr]) -> None:
        v, module = self.v, self.module
        given = let(self._start(mask, self.head) + row * self._field(mask, OperandField.ROW_STRIDE) * 4)
        varies, whole = self._field(mask, OperandField.COLUMN_STRIDE), let(self.keys & -v.lanes)

        def change(key: Expr, by: Expr) -> None:
            module.store(combine(module.load(v.floats, scores, key * 4), by), scores, key * 4)

        with when(varies > 0):
            _unrolled(whole, v.lanes, lambda key: change(key, module.load(v.floats, given, key * 4)))
            with when(whole < self.keys):
                change(whole, v.load_row(given, whole, self.keys, ragged=True))
        with when(equal(varies, 0)), steps(0, self.keys, v.lanes) as key:
            change(key, v.splat(module.load("float32", given)))

    def _prefetch(self, token: Expr) -> None:
        """Fetches a token's result, and its next head. Rows lie too far apart for the hardware to do it."""
        starts = self.coming | {_RESULT: self.starts[_RESULT]}
        rows = [let(start + token * self.strides[x][0]) for x, start in starts.items()]
        with steps(0, self.layout.depth * 4, LINE) as at:
            for row in rows:
                prefetch(row, at)

    def has_no_weights(self, total: Expr) -> Expr:
        zeroes_nan = self.module.word(self.ports, AttentionPort.ZEROES_NAN)
        is_zeroed = T.And(zeroes_nan > 0, T.Not(T.EQ(total, total)))
        if not self.layout.form.integer:
            return is_zeroed
        # With integers a value that is NaN makes the weights NaN, and the host's result would show it.
        return T.And(is_zeroed, T.EQ(self.v.across(self.values_times_zero.get(), T.Add), T.float32(0)))

    def store(self, row: Expr, result: Column, spare: Expr) -> None:
        width, (token_bytes, channel_bytes) = self.layout.width, self.strides[_RESULT]
        to = let(self.starts[_RESULT] + row * token_bytes)
        together = select(equal(channel_bytes, 4), to, spare)
        with steps(0, width, self.v.lanes) as column:
            self.v.store_row(let(result(column)), together, column, width)
        with when(T.Not(equal(channel_bytes, 4))):
            self._copy(spare, 4, to, channel_bytes, width)

    def _copy(self, source: Expr, source_stride: Expr, to: Expr, to_stride: Expr, count: Expr) -> None:
        def move(at: Expr) -> None:
            self.module.store(self.module.load("float32", source, at * source_stride), to, at * to_stride)

        _unrolled(count, 1, move)


def _unrolled(stop: Expr, step: int, body: Callable[[Expr], None]) -> None:
    """Emits a loop from 0. `step` is a power of two."""
    whole = let(stop & -(_UNROLL * step))
    with steps(0, whole, _UNROLL * step) as first:
        for turn in range(_UNROLL):
            body(first + turn * step)
    with steps(whole, stop, step) as at:
        body(at)
