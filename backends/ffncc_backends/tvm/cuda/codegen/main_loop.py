"""The matmul's main loop: asynchronous copies into a ring of stages, and loads from it for `mma`.

A stage holds weights, [line][row], and then tokens, [line][token]. A gate's rows come before the up's.
"""

from functools import partial

from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.copies import CHUNK, TokenCopier, WeightCopier, swizzle
from ffncc_backends.tvm.cuda.codegen.mma import GROUP, WarpMatmul
from ffncc_backends.tvm.cuda.codegen.thread_block import ThreadBlock
from ffncc_backends.tvm.cuda.codegen.tir import Expr
from ffncc_backends.tvm.cuda.tiles import LINE_BYTES, SLAB_ROWS, WARP, count_lines, weight_line_bytes


def _await_all_but(newest: int) -> None:
    """Waits for this thread's copies, and then for every other thread's."""
    tir.ptx("cp.async.wait_group", newest)
    tir.barrier()


class MainLoop:
    """Multiplies one thread block's tile, while later stages are being copied."""

    def __init__(self, block: ThreadBlock) -> None:
        self.block, tile = block, block.tile
        warp, lane = block.frame.thread // WARP, block.frame.thread % WARP
        across, down, deep = tile.warps
        self.sums = WarpMatmul(block.matmul, tile.rows // SLAB_ROWS // across, tile.tokens // down // GROUP)
        self.lines = tile.lines // deep
        self.slab = tir.let(warp % across * self.sums.slabs)
        self.token = tir.let(warp // across % down * self.sums.groups * GROUP)
        self.layer = tir.let(warp // (across * down))
        line, self.weight_line = self.layer * self.lines, weight_line_bytes(block.matmul)
        row = line * tile.rows + self.slab * SLAB_ROWS + lane % SLAB_ROWS
        swizzled = swizzle(lane % GROUP, lane // SLAB_ROWS, self.weight_line)
        self.weights = tir.let(row * self.weight_line + swizzled)
        # A word of widened weights has two neighbouring columns, so the lane takes those of its token.
        if block.matmul.is_widened:
            token, chunk, byte = lane // 4, lane % 4 // 2, lane % 2 * 8
        else:
            token, chunk, byte = lane % GROUP, lane // GROUP, 0
        token_row = line * tile.tokens + self.token + token
        start = tile.lines * tile.rows * self.weight_line + token_row * LINE_BYTES
        self.tokens = tir.let(start + swizzle(token, chunk, LINE_BYTES) + byte)

    def run(self) -> None:
        """Computes the block's sums, and leaves them in shared memory as [layer of warps][token][row]."""
        block, tile, shared = self.block, self.block.tile, self.block.frame.shared
        start, stop = 0, ceil_div(count_lines(block.matmul), tile.lines)
        if block.matmul.can_split_k:
            start, stop = (
                tir.divide((block.split + end) * stop, block.frame.common.splits)[0] for end in (0, 1)
            )
        copiers, size = (WeightCopier(block), TokenCopier(block)), tile.stage_bytes(block.matmul)

        def fetch(step: Expr, stage: Expr) -> None:
            for copier in copiers:
                copier.fetch(step, step < stop, stage)
            tir.ptx("cp.async.commit_group")

        with tir.loop(0, tile.stages) as ahead:
            fetch(start + ahead, shared + ahead * size)
        _await_all_but(tile.stages - 1)
        stage = tir.registers(1, "int32", shared)

        def next_stage(step: Expr) -> None:
            _await_all_but(tile.stages - 2)
            fetch(step + tile.stages, stage[0])
            is_last = stage[0] == shared + (tile.stages - 1) * size
            tir.assign(stage, 0, tir.select(is_last, shared, stage[0] + size))

        halves = 2 * self.lines
        if self.sums.is_crowded and block.matmul.is_float32:
            # No registers are left to load ahead into, and a stage is so much work that little is lost.
            with tir.loop(start, stop) as step:
                with tir.loop(0, halves) as half_line:
                    self._load_tokens(stage[0], half_line)
                    self.sums.accumulate_split(partial(self._load_slab, stage[0], half_line))
                next_stage(step)
        else:
            self._load(stage[0], tir.constant(0, "int32"))
            each_half = tir.loop(0, halves) if self.sums.is_crowded else tir.unrolled(halves)
            with tir.loop(start, stop) as step, each_half as half_line:
                # A stage's last half line is in registers, so the tensor cores have work after the barrier.
                with tir.when(half_line == halves - 1):
                    next_stage(step)
                self.sums.accumulate()
                self._load(stage[0], (half_line + 1) % halves)
        _await_all_but(0)
        self._leave_sums()
        tir.barrier()

    def _load(self, stage: Expr, half_line: Expr) -> None:
        self._load_tokens(stage, half_line)
        with tir.unrolled(self.sums.slabs) as slab:
            self._load_slab(stage, half_line, slab)

    def _load_tokens(self, stage: Expr, half_line: Expr) -> None:
        # The swizzle is an exclusive or, and so is a step along a line: stages start on whole lines.
        sums, tile, line, half = self.sums, self.block.tile, half_line // 2, half_line % 2
        tokens = tir.let(stage + self.tokens)
        with tir.unrolled(sums.groups) as group:
            offset, byte = (line * tile.tokens + group * GROUP) * LINE_BYTES, half * (LINE_BYTES // 2)
            if self.block.matmul.is_widened:
                with tir.unrolled(2) as turn:
                    words = tir.span(sums.tokens, 4 * group + 2 * turn, 2)
                    tir.load("shared", words, (tokens ^ (byte + turn * 2 * CHUNK)) + offset)
            else:
                tir.load_fragments(tir.span(sums.tokens, 4 * group), (tokens ^ byte) + offset)

    def _load_slab(self, stage: Expr, half_line: Expr, slab: Expr) -> None:
        sums, tile, line, half = self.sums, self.block.tile, half_line // 2, half_line % 2
        weights = tir.let(stage + self.weights)
        with tir.unrolled(sums.loads_per_slab) as turn:
            offset = (line * tile.rows + slab * SLAB_ROWS) * self.weight_line
            byte = half * (self.weight_line // 2) + turn * 2 * CHUNK
            words = tir.span(sums.weights, 4 * (slab * sums.loads_per_slab + turn))
            tir.load_fragments(words, (weights ^ byte) + offset)

    def _leave_sums(self) -> None:
        sums, tile, lane = self.sums, self.block.tile, self.block.frame.thread % WARP
        token = self.layer * tile.tokens + self.token + lane % 4 * 2
        word = token * tile.sums_pitch + self.slab * SLAB_ROWS + lane // 4
        own = tir.let(self.block.frame.shared + 4 * word)
        with (
            tir.unrolled(sums.slabs) as slab,
            tir.unrolled(sums.groups) as group,
            tir.unrolled(4) as register,
        ):
            row = slab * SLAB_ROWS + register // 2 * 8
            offset = (group * GROUP + register % 2) * tile.sums_pitch + row
            tir.store("shared", own + 4 * offset, [sums.result(slab, group, register)])
