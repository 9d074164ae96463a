"""Asynchronous copies of a matmul's operands into shared memory.

Sizes are powers of two, so each address is a thread's own base plus a constant. A copy of 0 bytes reads
nothing and writes zeros, which masks every edge without a branch.
"""

from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.thread_block import ThreadBlock
from ffncc_backends.tvm.cuda.codegen.tir import Expr
from ffncc_backends.tvm.cuda.plan import DTYPES
from ffncc_backends.tvm.cuda.tiles import LINE_BYTES, weight_line_bytes

CHUNK = 16  # bytes that a thread copies or loads at once


def swizzle(row: Expr, chunk: Expr, line_bytes: int) -> Expr:
    """Places a chunk in its line, so that no two of eight rows share a bank, nor of four with two chunks."""
    return (chunk ^ (row % 4 * 2 + row // 4 % 2 if line_bytes == LINE_BYTES else row // 2 % 4)) * CHUNK


class Copier:
    """Copies `count` rows into a stage, from `target` on. A thread takes its `row` plus each of `offsets`."""

    def __init__(self, block: ThreadBlock, count: int, line_bytes: int, row_bytes: int, target: int) -> None:
        self.lines, self.count = block.tile.lines, count
        self.line_bytes, self.row_bytes = line_bytes, row_bytes
        chunks = line_bytes // CHUNK
        place, chunk = block.frame.thread // chunks, block.frame.thread % chunks
        self.row, self.at_once = place % count, block.tile.threads // chunks
        self.offsets = range(0, count, self.at_once)
        self.byte = tir.let(place // count * line_bytes + chunk * CHUNK)
        self.target = tir.let(target + place * line_bytes + swizzle(place, chunk, line_bytes))
        # By offset: the address of the thread's first chunk, and how far its row is from the first.
        self.sources: dict[int, tuple[Expr, int]] = {}
        self.rows: Expr = count  # that exist, from the thread's first on

    def _address(self, source: Expr, done: Expr) -> Expr:
        return source + tir.wide(done)

    def fetch(self, step: Expr, is_wanted: Expr, stage: Expr) -> None:
        done = tir.let(step * (self.lines * self.line_bytes))
        # An instruction in each step, so that the compiler keeps no mask in a register for each row.
        rows = tir.computed("min.s32", self.rows, tir.select(is_wanted, self.count, 0), dtype="int32")
        for place in range(0, self.lines * self.count, self.at_once):
            line, offset = divmod(place, self.count)
            source, further = self.sources[offset]
            inside, size = [further < rows], CHUNK
            if self.row_bytes % (self.lines * self.line_bytes):
                left = tir.let(self.row_bytes - line * self.line_bytes - done - self.byte)
                inside.append(left > 0)
                size = tir.smaller(left, CHUNK) if self.row_bytes % CHUNK else CHUNK
            tir.ptx(
                "cp.async.cg.shared.global",
                tir.pointer("shared", stage + self.target + place * self.line_bytes),
                tir.pointer("global", self._address(source, done) + tir.wide(line * self.line_bytes)),
                CHUNK,
                tir.cast(tir.select(tir.all_of(*inside), size, 0), "uint32"),
            )


class WeightCopier(Copier):
    def __init__(self, block: ThreadBlock) -> None:
        panel, columns = block.matmul.panel, block.columns
        pitch = panel.pitch * DTYPES[panel.dtype]
        super().__init__(block, block.tile.rows, weight_line_bytes(block.matmul), pitch, 0)
        column = tir.let(block.row_tile * columns + self.row % columns)
        row = tir.wide(block.expert) * panel.rows + tir.wide(self.row // columns * panel.width + column)
        first = tir.let(block.frame.addresses[panel] + row * pitch + tir.wide(self.byte))
        if panel.width % columns:
            self.rows = tir.let(panel.width - column)
        for offset in self.offsets:
            matrix, further = divmod(offset, columns)
            self.sources[offset] = first + tir.wide((matrix * panel.width + further) * pitch), further


class TokenCopier(Copier):
    def __init__(self, block: ThreadBlock) -> None:
        matmul, tile, operand = block.matmul, block.tile, block.matmul.operand
        size, target = DTYPES[operand.dtype], tile.lines * tile.rows * weight_line_bytes(matmul)
        super().__init__(block, tile.tokens, LINE_BYTES, operand.width * size, target)
        start, pitch = block.frame.addresses[operand] + tir.wide(self.byte), operand.pitch * size
        self.rows = tir.let(block.live - self.row)
        self._gathered = (tir.let(start), pitch) if matmul.router else None
        first = tir.let(start + tir.wide(block.first_token + self.row) * pitch)
        for offset in self.offsets:
            source = first + tir.wide(offset * pitch)
            if matmul.router:
                repeats = matmul.router.route.width // operand.copies
                source, _ = tir.divide(block.row(self.row + offset), repeats)
            self.sources[offset] = source, offset

    def _address(self, source: Expr, done: Expr) -> Expr:
        """Among experts, a source is a row's number: its address would take a register more, and spill."""
        if not self._gathered:
            return super()._address(source, done)
        start, pitch = self._gathered
        return tir.computed(
            "mad.wide.s32", source, tir.constant(pitch, "int32"), start + tir.wide(done), dtype="int64"
        )
