"""Emits a model's attention step. A task is one text's head of keys, or a part of that head's queries."""

from ffncc.ir.activations import activate
from ffncc.runtime.abi import LINE, BlockField
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout
from ffncc_backends.tvm.cpu.codegen.attention import HeadAttention, share_heads
from ffncc_backends.tvm.cpu.codegen.attention_numbers import Column
from ffncc_backends.tvm.cpu.codegen.attention_tiles import AttentionTiles
from ffncc_backends.tvm.cpu.codegen.texts import Texts
from ffncc_backends.tvm.cpu.codegen.threads import TaskQueue, Threads
from ffncc_backends.tvm.cpu.codegen.tile import prefetch
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    branch,
    call,
    ceil_div,
    div,
    equal,
    intrinsic,
    let,
    maximum,
    minimum,
    mod,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.model_program import AttentionCode, AttentionSetting, GroupField
from ffncc_backends.tvm.cpu.program import JobField

_PARTS = JobField.SETTINGS  # the word of the job that says into how many tasks each head's queries are cut
_PACK, _ATTEND = 1, 2  # what a task does, as bits
_KEYS_WORTH_ROUNDING = 64  # With fewer, rounding to integers takes longer than it saves.


def emit_model_attention(target: Target, code: AttentionCode) -> Module:
    module, layout = Module(), code.layouts[-1]
    v, threads = Vectors(module, target), Threads(module, target)
    tiles = AttentionTiles(v, code.tile_vectors)
    for form in (form for each in code.layouts for form in (each.form, each.value_form)):
        tiles.define(form)
    with module.function("head", 5) as [job, own, head, part, work]:
        operands = _PackedHead(v, code, job, head)
        which = select(operands.keys < _KEYS_WORTH_ROUNDING, 0, len(code.layouts) - 1)
        branch(
            which,
            range(len(code.layouts)),
            lambda at: _run_task(tiles, code.layouts[at], operands, own, part, work),
        )
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        texts, parts = Texts(module, module.word(job, JobField.PORTS)), module.word(job, _PARTS)
        own_bytes = code.fixed_scratch + texts.fields[GroupField.LONGEST] * code.key_scratch
        own, heads = let(job + p.JOB_BYTES + seat * own_bytes), let(texts.count * code.kv_heads)
        # Parts of one head share its cache, so that is filled first. Without one, each packs its own copy.
        packs_first = let(T.And(texts.fields[GroupField.CACHES] > 0, parts > 1))
        with threads.default_floating_point(own):
            queue = TaskQueue(threads, job)
            with queue.tasks(select(packs_first, heads, 0)) as head:
                call("head", job, own, head, 0, _PACK)
            queue.barrier()
            with queue.tasks(heads * parts) as task:
                work = select(packs_first, _ATTEND, _PACK | _ATTEND)
                call("head", job, own, div(task, parts), mod(task, parts), work)
    with module.function("ffncc_run", 5) as [block, ports, rows, most_threads, job]:
        texts = Texts(module, ports)
        queries = ceil_div(rows, texts.count) * (code.heads // code.kv_heads)
        keys = texts.fields[GroupField.LONGEST]
        count, parts = share_heads(layout, texts.count * code.kv_heads, queries, keys, most_threads)
        for field, value in {JobField.BLOCK: block, JobField.PORTS: ports, _PARTS: parts}.items():
            module.set_word(job, field, value)
        threads.launch(job, count)
    return module


def _run_task(
    tiles: AttentionTiles, layout: AttentionLayout, operands: "_PackedHead", own: Expr, part: Expr, work: Expr
) -> None:
    attention, page = HeadAttention(tiles, layout, operands, own, operands.keys), layout.page
    is_cached = let(operands.text.pages > 0)
    cached = operands.text.pages + operands.settings[AttentionSetting.CACHE_OFFSET] + operands.head * page
    pages = select(is_cached, cached, attention.own_pages)
    page_stride = select(is_cached, operands.settings[AttentionSetting.PAGE_BYTES], page)
    with when(work & _PACK > 0):
        attention.pack(pages, page_stride, operands.text.known, operands.code.centres)
    with when(work & _ATTEND > 0):
        attention.attend(pages, page_stride, part, operands.parts)


class _PackedHead:
    """The `AttentionOperands` of one text's head of keys. Its rows go by token, then by head of queries."""

    def __init__(self, v: Vectors, code: AttentionCode, job: Expr, head: Expr) -> None:
        self.v, self.code, self.module = v, code, v.module
        module, self.depth, self.group = v.module, code.layouts[0].depth, code.heads // code.kv_heads
        block, ports = module.word(job, JobField.BLOCK), module.word(job, JobField.PORTS)
        self.settings = {each: module.word(block, BlockField.SETTINGS + each) for each in AttentionSetting}
        self.vectors = {name: let(module.word(block, BlockField.WEIGHTS) + at) for name, at in code.vectors}
        names = ["q", "k", "v", *["angles"] * bool(code.angles), "result"]
        self.ports = {name: module.word(ports, place) for place, name in enumerate(names)}
        self.head, self.text = mod(head, code.kv_heads), Texts(module, ports).text(div(head, code.kv_heads))
        text, only = self.text, self.settings[AttentionSetting.ONLY]
        self.keys, self.rows = let(text.known + text.count), let(select(only > 0, 1, text.count) * self.group)
        self.first_query = select(only > 0, text.number, text.first)  # its row in q and in the result
        self.first_position = select(equal(only, p.ONLY.index("last")), self.keys - 1, text.known)
        self.parts = module.word(job, _PARTS)
        self.next_head = let(module.word(job, JobField.THREADS) * (4 * self.depth))  # in bytes along k and v
        self.scale = T.float32(code.scale)
        self.adjusts, self.may_shift = bool(code.cap or code.distances), not code.cap

    def _position(self, row: Expr) -> Expr:
        return let(self.first_position + div(row, self.group))

    def _query_head(self, row: Expr) -> Expr:
        return self.head * self.group + mod(row, self.group)

    def _query_address(self, port: str, row: Expr) -> Expr:
        token = self.first_query + div(row, self.group)
        head = token * self.code.heads + self._query_head(row)
        return self._prefetching(let(self.ports[port] + head * (4 * self.depth)), self.next_head * self.group)

    def _prefetching(self, address: Expr, distance: Expr) -> Expr:
        """Asks for this token's part of the thread's next task, since rows lie too far apart to stream."""
        for line in range(0, 4 * self.depth, LINE):
            prefetch(address, distance + line)
        return address

    def _token(self, position: Expr) -> Expr:
        """The row in k and v of the token at a position."""
        return self.text.first + position - self.text.known

    def _key_address(self, port: str, key: Expr) -> Expr:
        head = self._token(key) * self.code.kv_heads + self.head
        return self._prefetching(let(self.ports[port] + head * (4 * self.depth)), self.next_head)

    def query(self, row: Expr, spare: Expr) -> Expr:
        return self._prepared(self._query_address("q", row), "q_norm", self._position(row), spare)

    def key(self, key: Expr, spare: Expr) -> Expr:
        return self._prepared(self._key_address("k", key), "k_norm", key, spare)

    def value(self, key: Expr, spare: Expr) -> Expr:
        return self._key_address("v", key)

    def _prepared(self, row: Expr, norm: str, position: Expr, spare: Expr) -> Expr:
        """The address of a query or key after its norm and its rotation."""
        v, load, angles = self.v, self.module.load, self.code.angles
        if norm in self.vectors or 0 < 2 * angles < self.depth:
            inverse = self._inverse_size(row) if norm in self.vectors else None
            with steps(0, self.depth, v.lanes) as column:
                x = load(v.floats, row, column * 4)
                x = x if inverse is None else x * inverse * load(v.floats, self.vectors[norm], column * 4)
                self.module.store(x, spare, column * 4)
            row = spare
        if not angles:
            return row
        table = let(self.ports["angles"] + self._token(position) * (8 * angles))
        with steps(0, angles, v.lanes) as column:
            first, second = (load(v.floats, row + half * 4 * angles, column * 4) for half in (0, 1))
            cos, sin = (load(v.floats, table + half * 4 * angles, column * 4) for half in (0, 1))
            v.store_row(let(first * cos - second * sin), spare, column, angles)
            v.store_row(let(second * cos + first * sin), spare + 4 * angles, column, angles)
        return spare

    def _inverse_size(self, row: Expr) -> Expr:
        """1 / sqrt(mean square + eps), summed in float64, where no float32's square overflows."""
        v, total = self.v, Variable(self.v.splat(T.float64(0)))
        with steps(0, self.depth, v.lanes) as column:
            x = let(T.Cast(v.doubles, v.load_row(row, column, self.depth, bool(self.depth % v.lanes))))
            total.set(v.fma(x, x, total.get()))
        mean = v.across(total.get(), T.Add) * T.float64(1 / self.depth) + T.float64(self.code.norm_eps)
        return v.splat(let(T.Cast("float32", T.float64(1) / intrinsic("float64", "sqrt", mean))))

    def visible(self, row: Expr) -> tuple[Expr, Expr]:
        position = self._position(row)
        low = maximum(position - self.settings[AttentionSetting.BEFORE], 0)
        return low, minimum(position + self.settings[AttentionSetting.AFTER] + 1, self.keys)

    def adjust(self, row: Expr, scores: Expr, start: Expr, stop: Expr) -> None:
        v, module, cap, distances = self.v, self.module, self.code.cap, self.code.distances
        if distances:
            origin = self._query_head(row) * distances + distances // 2 - self._position(row)
            biases = let(self.vectors["bias"] + origin * 4)
        with steps(start, stop, v.lanes) as key:
            score = module.load(v.floats, scores, key * 4)
            if cap:
                score = activate(v, score * v.constant(1 / cap), "tanh") * v.constant(cap)
            module.store(
                score + module.load(v.floats, biases, key * 4) if distances else score, scores, key * 4
            )

    def has_no_weights(self, total: Expr) -> None:
        return None

    def store(self, row: Expr, result: Column, spare: Expr) -> None:
        to = self._query_address("result", row)
        with steps(0, self.depth, self.v.lanes) as column:
            self.v.store_row(let(result(column)), to, column, self.depth)
