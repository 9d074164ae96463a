"""The end of a matmul kernel, from the sums in shared memory to the outputs in global memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ffncc.ir import Combine
from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.formula import FormulaEvaluator
from ffncc_backends.tvm.cuda.codegen.memory import GlobalMatrix, Quads
from ffncc_backends.tvm.cuda.codegen.rows import run_row
from ffncc_backends.tvm.cuda.codegen.thread_block import ThreadBlock
from ffncc_backends.tvm.cuda.codegen.tir import Expr, Registers
from ffncc_backends.tvm.cuda.launch import QUAD
from ffncc_backends.tvm.cuda.tiles import WARP

_QUADS_IN_FLIGHT = 8  # for each thread, so that a residual costs few round trips
_QUADS_HELD = 24  # of all the values that it reads, in registers at once


class Epilogue:
    """Adds split sums, applies the fused nodes and stores. A thread keeps to one quad of columns."""

    def __init__(self, block: ThreadBlock) -> None:
        self.block, self.frame, tile = block, block.frame, block.tile
        self.matrices = len(block.matmul.panel.weights)
        self.columns = block.columns
        quads = self.columns // QUAD
        self.column = self.frame.thread % quads * QUAD
        self.token = token = self.frame.thread // quads
        if quads < 8:  # Eight lanes read several tokens at once: pick those that lie in different banks.
            self.token = tir.let(token // 8 * 8 + token % (8 // quads) * quads + token % 8 // (8 // quads))
        self.stride = tile.threads // quads
        passes = ceil_div(tile.tokens, self.stride)
        # A sum over experts holds two rows and their shares. The count stays a power of two.
        epilogue = block.matmul.epilogue
        held = self.matrices + len(epilogue.sources) + 3 * sum(isinstance(n, Combine) for n in epilogue.nodes)
        affordable = 1 << max(1, _QUADS_HELD // held).bit_length() - 1
        self.count = min(passes, _QUADS_IN_FLIGHT // self.matrices, affordable)
        self.turns = passes // self.count

    def run(self) -> None:
        block, frame, matmul = self.block, self.frame, self.block.matmul
        splits = frame.common.splits
        # A tile of tokens has a counter for its tail, and one for each tile of rows if sums are split.
        counters = block.token_tile * tir.select(splits > 1, 1 + block.row_tiles, 1)
        if matmul.can_split_k:
            with tir.when(splits > 1):
                with self._turns() as (token, quads):
                    for matrix in range(self.matrices):
                        sums = self._zeros()
                        self._add_own(sums, token, matrix)
                        part = self._part(quads, block.split, matrix)
                        self._partial_sums.write(part, sums, self._live(token))
                self._leave_unless_last(counters + 1 + block.row_tile, splits)

        with self._turns() as (token, quads):
            known = {node: self._total(token, quads, at) for at, node in enumerate(matmul.epilogue.matmuls)}
            evaluator = FormulaEvaluator(frame, matmul.epilogue, quads, known, {}, block.expert)
            values = evaluator.compute(matmul.epilogue.root)
            for out in matmul.writes:
                frame.matrix(out).write(quads, values, self._live(token))

        if matmul.tail:
            tir.leave_if(frame.common.run_tail == 0)
            self._leave_unless_last(counters, block.row_tiles)
            warps, warp = frame.threads // WARP, frame.thread // WARP
            with tir.loop(0, (block.live + warps - 1 - warp) // warps) as turn:
                token = tir.let(block.first_token + turn * warps + warp)
                run_row(frame, matmul.tail, token, WARP, _QUADS_IN_FLIGHT)

    @contextmanager
    def _turns(self) -> Iterator[tuple[Expr, Quads]]:
        with tir.loop(0, self.turns) as turn:
            token = tir.let(self.token + turn * self.count * self.stride)
            with tir.when(token < self.block.live):
                rows = tir.registers(self.count, "int32")
                with tir.unrolled(self.count) as quad:
                    tir.assign(rows, quad, self.block.row(token + quad * self.stride))
                column = self.block.row_tile * self.columns + self.column
                yield token, Quads(self.count, lambda quad: rows[quad], lambda _: column, one_column=True)

    def _live(self, token: Expr) -> Callable[[Expr], Expr]:
        return lambda quad: token + quad * self.stride < self.block.live

    def _zeros(self) -> Registers:
        return tir.registers(self.count * QUAD, fill=tir.constant(0))

    def _total(self, token: Expr, quads: Quads, matrix: int) -> Registers:
        """Returns the whole sums. Split parts are added in one order, whichever block came last."""
        sums, splits = self._zeros(), self.frame.common.splits
        if not self.block.matmul.can_split_k:
            self._add_own(sums, token, matrix)
            return sums
        with tir.when(splits == 1):
            self._add_own(sums, token, matrix)
        with tir.when(splits > 1), tir.loop(0, splits, unroll=_QUADS_IN_FLIGHT // self.count) as split:
            _add(sums, self._partial_sums.read(self._part(quads, split, matrix)), self.count)
        return sums

    def _add_own(self, sums: Registers, token: Expr, matrix: int) -> None:
        tile = self.block.tile
        with tir.unrolled(tile.warps[2]) as layer:
            values = tir.registers(self.count * QUAD)
            with tir.unrolled(self.count) as quad:
                row = layer * tile.tokens + token + quad * self.stride
                word = row * tile.sums_pitch + matrix * self.columns + self.column
                tir.load("shared", tir.span(values, quad * QUAD), self.frame.shared + 4 * word)
            _add(sums, values, self.count)

    @property
    def _partial_sums(self) -> GlobalMatrix:
        width = self.block.row_tiles * self.block.tile.rows
        return GlobalMatrix(self.frame.common.partial_sums, width, width)

    def _part(self, quads: Quads, split: Expr, matrix: int) -> Quads:
        first, tokens = matrix * self.block.row_tiles * self.columns, self.frame.common.tokens
        rows = replace(quads, row=lambda quad: split * tokens + quads.row(quad))
        return replace(rows, column=lambda quad: first + quads.column(quad))

    def _leave_unless_last(self, counter: Expr, arrivals: Expr) -> None:
        """Only the block that arrives last goes on, and it sees all that the others stored. None waits."""
        tir.barrier()
        with tir.when(self.frame.thread == 0):
            tir.store("shared", self.frame.shared, [tir.take_ticket(self.frame.counter(counter))])
        tir.barrier()
        tir.leave_if(tir.loaded("shared", self.frame.shared, "int32") != arrivals - 1)


def _add(sums: Registers, values: Registers, quads: int) -> None:
    with tir.unrolled(quads * QUAD) as place:
        tir.assign(sums, place, sums[place] + values[place])
