"""The one matmul loop nest: tasks, then blocks of the sum, then panels of weights, then register tiles."""

from ffncc import ir
from ffncc_backends.tvm.cpu.arithmetic import BYTES
from ffncc_backends.tvm.cpu.codegen.amx_tile import AmxTiles
from ffncc_backends.tvm.cpu.codegen.frame import Frame, Row
from ffncc_backends.tvm.cpu.codegen.sinks import write_row
from ffncc_backends.tvm.cpu.codegen.tile import STREAMS, Tile
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    ceil_div,
    div,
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
from ffncc_backends.tvm.cpu.codegen.vector_tile import VectorTiles
from ffncc_backends.tvm.cpu.program import MAX_BLOCK_DEPTH, SUMS_BYTES, ProductStage, span_of
from ffncc_backends.tvm.cpu.runtime.abi import LINE, WORD, Knob

Tiles = AmxTiles | VectorTiles


def block_rows(frame: Frame) -> Expr:
    return even_share(frame.count, frame.knob(Knob.BLOCK_ROWS), frame.tile_rows)


class ProductTasks:
    """A task is a block of rows by a run of bands. A band is the panels that one epilogue needs."""

    def __init__(self, frame: Frame, stage: ProductStage) -> None:
        self.frame, self.stage, self.route = frame, stage, stage.matmuls[0].route
        matrix, program = stage.matrix, frame.program
        self.panel_columns = program.tile_vectors // matrix.members * matrix.lanes
        self.panel_row_bytes = program.tile_vectors * matrix.lanes * 4
        self.panels = matrix.strips * matrix.members // program.tile_vectors
        self.band = max(1, span_of(stage.sink, matrix.lanes) // self.panel_columns)
        self.bands = -(-self.panels // self.band)

        self.block_rows = block_rows(frame)
        self.row_blocks = ceil_div(frame.count, self.block_rows)
        if self.route:  # The most that sorting can make: the count must not depend on the data.
            pairs = frame.count * self.route.width
            self.row_blocks = minimum(minimum(pairs, self.route.experts) + div(pairs, self.block_rows), pairs)
        fitting = div(SUMS_BYTES // (self.band * self.panel_row_bytes), self.block_rows)
        wanted = ceil_div(frame.knob(Knob.THREADS) * frame.knob(Knob.TASKS_PER_THREAD), self.row_blocks)
        self.runs = minimum(maximum(wanted, ceil_div(self.bands, fitting)), self.bands)
        self.count = let(self.row_blocks * self.runs)

    def run(self, task: Expr, tiles: Tiles) -> None:
        frame = self.frame
        block, run = div(task, self.runs), mod(task, self.runs)
        start, stop = (
            minimum(div((run + end) * self.bands, self.runs) * self.band, self.panels) for end in (0, 1)
        )
        if not self.route:
            first = let(block * self.block_rows)
            self._multiply(tiles, 0, first, minimum(self.block_rows, frame.count - first), start, stop)
            return
        table = frame.job + frame.program.tables[self.route].blocks
        with when(block < frame.module.word(table, 0)):
            expert, first, rows = (frame.module.word(table + WORD, block * 3 + field) for field in range(3))
            self._multiply(tiles, expert, first, rows, start, stop)

    def _multiply(self, tiles: Tiles, expert: Expr, first: Expr, rows: Expr, start: Expr, stop: Expr) -> None:
        frame, source, matrix = self.frame, self.stage.source, self.stage.matrix
        arithmetic, strips = source.arithmetic, frame.program.tile_vectors
        chunk_bytes = arithmetic.chunk * matrix.lanes * BYTES[matrix.stored]
        group_chunks = max(1, arithmetic.group // arithmetic.chunk)
        tile_count = ceil_div(rows, frame.tile_rows)
        # Blocks keep the inputs of many tiles in cache. For few tiles, whole strips stream better.
        depth = select(tile_count > 2, frame.knob(Knob.BLOCK_DEPTH), MAX_BLOCK_DEPTH)
        block_chunks = even_share(source.chunks, div(depth, arithmetic.chunk), group_chunks)
        panel_bytes = let(tile_count * frame.tile_rows * self.panel_row_bytes)
        line_stride = let(frame.tile_rows * LINE)
        prefetching = frame.knob(Knob.PREFETCH)
        # When the sum is one block, a band's sums are finished at once, and the next band takes their place.
        kept_panels = select(block_chunks < source.chunks, stop - start, self.band)

        def strip_of(panel: Expr) -> Expr:
            return (panel + expert * self.panels) * strips

        def weights_at(panel: Expr, chunk: Expr) -> Expr:
            return let(
                frame.weights + matrix.offset + strip_of(panel) * matrix.strip_bytes + chunk * chunk_bytes
            )

        with steps(0, source.chunks, block_chunks) as chunk:
            chunks = minimum(block_chunks, source.chunks - chunk)
            last_block = let(chunk + chunks >= source.chunks)
            group = div(chunk, group_chunks)
            # Between them the tiles fetch all of the next panel, as slowly as they can.
            lines = tiles.prefetches(chunks, rows)
            stream_bytes = let(chunks * (chunk_bytes * strips // STREAMS))
            pace = minimum(ceil_div(stream_bytes, lines * tile_count), LINE)
            with steps(start, stop, self.band) as band:
                sums = let(frame.sums + mod(band - start, kept_panels) * panel_bytes)
                with steps(band, minimum(band + self.band, stop), 1) as panel:
                    weights = weights_at(panel, chunk)
                    wrapped = select(last_block, weights, weights_at(start, chunk + chunks))
                    following = select(panel + 1 < stop, weights_at(panel + 1, chunk), wrapped)
                    ahead = select(prefetching > 0, following, weights)
                    scales = frame.weights + matrix.scales_offset + strip_of(panel) * matrix.strip_scale_bytes
                    with loop(tile_count) as index:
                        row = let(index * frame.tile_rows)
                        inputs = frame.job + source.offset + (first + row) * source.row_bytes
                        tile = Tile(
                            inputs=let(inputs + chunk * arithmetic.input_pieces * line_stride),
                            line_stride=line_stride,
                            input_scales=let(frame.scales_address(source, first + row) + group * 8),
                            row_scale_bytes=source.row_scale_bytes,
                            weights=weights,
                            strip_bytes=matrix.strip_bytes,
                            weight_scales=let(scales + group * (4 * matrix.lanes)),
                            strip_scale_bytes=matrix.strip_scale_bytes,
                            sums=let(sums + (panel - band) * panel_bytes + row * self.panel_row_bytes),
                            chunks=chunks,
                            resume=chunk,
                            ahead=let(ahead + index * lines * pace),
                            stream_bytes=stream_bytes,
                            pace=pace,
                            staging=frame.staging,
                            spare=frame.spare,
                        )
                        tiles.run(tile, minimum(frame.tile_rows, rows - row), index, tile_count)
                with when(last_block), loop(rows) as row:
                    place = Row(None, let(first + row), expert) if self.route else Row(let(first + row))
                    self._finish(place, let(sums + row * self.panel_row_bytes), panel_bytes, band)

    def _finish(self, row: Row, sums: Expr, panel_bytes: Expr, band: Expr) -> None:
        frame, stage, v = self.frame, self.stage, self.frame.vectors
        start = let(band * self.panel_columns)

        def product(matmul: ir.MatMul, column: Expr) -> Expr:
            panel, inside = div(column - start, self.panel_columns), mod(column - start, self.panel_columns)
            at = inside * (4 * len(stage.matmuls)) + stage.matmuls.index(matmul) * v.bytes
            return frame.module.load(v.floats, sums, panel * panel_bytes + at)

        write_row(frame, stage.root, stage.sink, row, start, start + self.band * self.panel_columns, product)
