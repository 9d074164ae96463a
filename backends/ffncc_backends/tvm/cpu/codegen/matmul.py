"""Emits the one matmul loop nest: tasks, then blocks of the sum, then bands, then register tiles.

A strip is the weights of one vector of output channels. A panel is the strips of one tile, and a band is the
strips whose sums are finished together. The tile is built apart, and called by its address. Its shape and all
sizes here are knobs.
"""

from typing import NamedTuple

from ffncc import ir
from ffncc.runtime.abi import LINE, WORD, BlockField
from ffncc_backends.tvm.cpu.codegen.context import RowIndex, TaskContext
from ffncc_backends.tvm.cpu.codegen.routing import expert_block_rows
from ffncc_backends.tvm.cpu.codegen.sparse_tile import list_terms, multiply_listed
from ffncc_backends.tvm.cpu.codegen.threads import Meanwhile
from ffncc_backends.tvm.cpu.codegen.tile import Tile, prefetch
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    T,
    Variable,
    ceil_div,
    div,
    equal,
    even_share,
    let,
    loop,
    maximum,
    minimum,
    mod,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.writes import write_columns
from ffncc_backends.tvm.cpu.forms import AMX_ROWS
from ffncc_backends.tvm.cpu.program import (
    MAX_BLOCK_DEPTH,
    STRIPS_MULTIPLE,
    SUMS_BYTES,
    Knob,
    MatMulTasks,
    Order,
    RangeSetting,
)

_LINES_IN_A_TURN = 16  # about what one core can fetch during a pause
_MOST_PREFETCHED = 256 << 10  # bytes, which any L2 holds


class _Task(NamedTuple):
    """One task's work: `rows` rows from `first`, times strips `start` to `stop` of an expert's matrix."""

    expert: Expr
    first: Expr
    rows: Expr
    start: Expr
    stop: Expr


class MatMulLoops:
    """Cuts a matmul into `count` tasks, each a block of rows by a run of strips, and emits their loops."""

    def __init__(self, context: TaskContext, tasks: MatMulTasks) -> None:
        self.context, self.tasks, self.source, self.matrix = context, tasks, tasks.source, tasks.matrix
        self.route, self.strips = tasks.stage.matmuls[0].route, self.matrix.strips * self.matrix.members
        self.tile_rows, self.unit = self._knob(Knob.TILE_ROWS), self._knob(Knob.UNIT)
        self.units = ceil_div(self.strips, self.unit)
        wanted = let(context.setting(RangeSetting.THREADS) * self._knob(Knob.TASKS_PER_THREAD))
        if self.route:  # The most that sorting can make: the count must not depend on the data.
            self.block_rows, pairs = expert_block_rows(context, self.route), context.count * self.route.width
            row_blocks = minimum(minimum(pairs, self.route.experts) + div(pairs, self.block_rows), pairs)
        else:  # With more threads than units, they share out the rows too.
            most = minimum(self._knob(Knob.BLOCK_ROWS), ceil_div(context.count, ceil_div(wanted, self.units)))
            self.block_rows = even_share(context.count, most, self.tile_rows)
            row_blocks = ceil_div(context.count, self.block_rows)
        fitting = div(SUMS_BYTES // context.vectors.bytes, self.unit * (self.block_rows + AMX_ROWS))
        self.runs = minimum(maximum(ceil_div(wanted, row_blocks), ceil_div(self.units, fitting)), self.units)
        self.count = let(row_blocks * self.runs)

    def _knob(self, knob: Knob) -> Expr:
        return self.context.knob(self.source, knob)

    def _strips(self, task: Expr) -> list[Expr]:
        """Where a task's strips start and stop. Longer runs come first, so that the threads end together."""
        run, least, longer = mod(task, self.runs), div(self.units, self.runs), mod(self.units, self.runs)
        units = ((run + end) * least + minimum(run + end, longer) for end in (0, 1))
        return [minimum(each * self.unit, self.strips) for each in units]

    def prefetcher(self, task: Expr) -> Meanwhile:
        """Asks for a task's first weights, a few lines at each turn of a wait, so that memory stays busy."""
        (start, stop), strip_bytes = self._strips(task), self.matrix.strip_bytes
        first = let(self.context.weights_of(self.matrix) + self.matrix.offset + start * strip_bytes)
        streams = select(equal(self._knob(Knob.ORDER), Order.STREAMS), self._knob(Knob.TILE_VECTORS), 1)
        apart = let(ceil_div(stop - start, streams) * strip_bytes)
        turn_bytes = _LINES_IN_A_TURN * LINE
        turns = div(minimum(apart * streams, _MOST_PREFETCHED), turn_bytes)

        def meanwhile(turn: Expr) -> None:
            with when(turn < turns):
                lines = let(first + mod(turn, streams) * apart + div(turn, streams) * turn_bytes)
                for line in range(0, turn_bytes, LINE):
                    prefetch(lines, line)

        return meanwhile

    def run(self, task: Expr) -> None:
        context, block, strips = self.context, div(task, self.runs), self._strips(task)
        if not self.route:
            first = let(block * self.block_rows)
            self._multiply(_Task(0, first, minimum(self.block_rows, context.count - first), *strips))
            return
        table = context.job + context.section.tables[self.route].blocks
        with when(block < context.module.word(table, 0)):
            expert, first, rows = (context.module.word(table + WORD, block * 3 + field) for field in range(3))
            self._multiply(_Task(expert, first, rows, *strips))

    def _multiply(self, task: _Task) -> None:
        context, source, form = self.context, self.source, self.source.form
        tiles, band_strips = ceil_div(task.rows, self.tile_rows), self._knob(Knob.BAND)
        # Blocks keep the inputs of many tiles in cache. For few tiles, whole strips stream better.
        whole = MAX_BLOCK_DEPTH if form.amx or self.tasks.skips_zeros else max(source.depth, form.chunk)
        depth = select(tiles > 2, self._knob(Knob.BLOCK_DEPTH), whole)
        block_chunks = even_share(source.chunks, div(depth, form.chunk), max(1, form.group // form.chunk))
        # When the sum is one block, a band's sums are finished at once, and the next band takes their place.
        kept_bytes = select(block_chunks < source.chunks, tiles * self.tile_rows * context.vectors.bytes, 0)
        with steps(0, source.chunks, block_chunks) as chunk:
            chunks, listed = minimum(block_chunks, source.chunks - chunk), Variable(-1)
            with steps(task.start, task.stop, band_strips) as band:
                strips = minimum(band_strips, task.stop - band)
                sums = let(context.sums + (band - task.start) * kept_bytes)
                tile = self._first_tile(task, band, strips, chunk, chunks, sums, tiles)
                if self.tasks.skips_zeros:
                    self._multiply_sparsely(task, band, strips, tile, listed)
                with when(listed.get() < 0):
                    self._multiply_band(task, band, strips, tile)
                with when(chunk + chunks >= source.chunks), loop(task.rows) as row:
                    index = let(task.first + row)
                    place = RowIndex(None, index, task.expert) if self.route else RowIndex(index)
                    self._finish(task, place, let(sums + row * tile.sums_row_bytes), band, strips)

    def _weights(self, task: _Task, strip: Expr, chunk: Expr) -> Expr:
        matrix = self.matrix
        start = (
            self.context.weights_of(matrix)
            + matrix.offset
            + chunk * self.source.form.chunk_bytes(matrix.lanes)
        )
        return let(start + (strip + task.expert * self.strips) * matrix.strip_bytes)

    def _first_tile(
        self, task: _Task, band: Expr, strips: Expr, chunk: Expr, chunks: Expr, sums: Expr, tiles: Expr
    ) -> Tile:
        """Returns the arguments of a band's first tile, whose `ahead` is where the next band starts."""
        context, source, vectors = self.context, self.source, self._knob(Knob.TILE_VECTORS)
        lines, last = context.lines(source, task.first), let(band + strips >= task.stop)
        deeper = select(T.And(last, chunk + chunks < source.chunks), chunks, 0)
        return Tile(
            inputs=let(lines.first + chunk * source.form.input_pieces * lines.stride),
            line_stride=lines.stride,
            row_bytes=source.row_bytes,
            weights=self._weights(task, band, chunk),
            strip_bytes=self.matrix.strip_bytes,
            sums=sums,
            sums_row_bytes=let(ceil_div(strips, vectors) * vectors * context.vectors.bytes),
            sums_strip_bytes=context.vectors.bytes,
            chunks=chunks,
            resume=chunk,
            ahead=self._weights(
                task, select(last, select(deeper > 0, task.start, band), band + strips), chunk + deeper
            ),
            rows=task.rows,
            index=0,
            tiles=tiles,
            in_turn=0,
            staging=context.staging,
            spare=context.spare,
        )

    def _multiply_band(self, task: _Task, band: Expr, strips: Expr, first: Tile) -> None:
        context, order, vectors = self.context, self._knob(Knob.ORDER), self._knob(Knob.TILE_VECTORS)
        code = let(context.module.word(context.block, BlockField.WORK) + self._knob(Knob.TILE))
        panels, by_panel = ceil_div(strips, vectors), let(equal(order, Order.PANELS))
        apart = select(equal(order, Order.STREAMS), panels, 1)  # a tile's strips
        step = select(equal(order, Order.STREAMS), 1, vectors)  # from one panel's first strip to the next's
        with (
            loop(select(by_panel, panels, first.tiles)) as outer,
            loop(select(by_panel, first.tiles, panels)) as inner,
        ):
            panel, index = select(by_panel, outer, inner), select(by_panel, inner, outer)
            row, offset = let(index * self.tile_rows), let(panel * step * first.strip_bytes)
            next_panel = select(
                panel + 1 < panels, first.weights + offset + step * first.strip_bytes, first.ahead
            )
            tile = first._replace(
                inputs=first.inputs + row * first.row_bytes,
                weights=first.weights + offset,
                strip_bytes=apart * first.strip_bytes,
                sums=first.sums + row * first.sums_row_bytes + panel * step * first.sums_strip_bytes,
                sums_strip_bytes=apart * first.sums_strip_bytes,
                ahead=select(by_panel, next_panel, first.ahead + offset),
                rows=minimum(self.tile_rows, task.rows - row),
                index=index,
                in_turn=select(by_panel, 1, 0),
            )
            context.module.call_address(code, *tile)

    def _multiply_sparsely(self, task: _Task, band: Expr, strips: Expr, tile: Tile, listed: Variable) -> None:
        """Skips the zeros of a lone token. The first band lists the other terms in the idle staging area."""
        v, form = self.context.vectors, self.source.form
        fits = T.And(equal(task.rows, 1), equal(mod(self.unit, STRIPS_MULTIPLE), 0))
        with when(T.And(fits, equal(band, task.start))):
            listed.set(list_terms(v, form, tile, tile.staging))
        with when(listed.get() >= 0), steps(0, strips, STRIPS_MULTIPLE) as strip:
            panel = tile._replace(
                weights=tile.weights + strip * tile.strip_bytes, sums=tile.sums + strip * v.bytes
            )
            multiply_listed(v, form, STRIPS_MULTIPLE, panel, tile.staging, listed.get())

    def _finish(self, task: _Task, row: RowIndex, sums: Expr, band: Expr, strips: Expr) -> None:
        context, matrix, form, v = self.context, self.matrix, self.source.form, self.context.vectors
        matmuls, load = self.tasks.stage.matmuls, context.module.load
        origin = let(sums - band * v.bytes)
        if form.integer:
            header = context.header_address(self.source, row.index(self.route))
            step, correction = v.splat(load("float32", header)), v.splat(load("int32", header, 4))
            scales = let(
                context.weights_of(matrix) + matrix.scales_offset + task.expert * (self.strips * v.bytes)
            )

        def product(matmul: ir.MatMul, column: Expr) -> Expr:
            at = let(column * (4 * len(matmuls)) + matmuls.index(matmul) * v.bytes)
            if not form.integer:
                return load(v.floats, origin, at) * v.constant(1 / form.input_gain)
            total = load(v.ints, origin, at)
            total = total + correction if form.zero and not form.short_sums else total
            return T.Cast(v.floats, total) * step * load(v.floats, scales, at)

        start, stop = (div(strip * v.lanes, len(matmuls)) for strip in (band, band + strips))
        write_columns(context, self.tasks.stage, row, start, stop, product)
