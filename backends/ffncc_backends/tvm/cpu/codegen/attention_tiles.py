"""Attention's two products, on the register tile that every matmul uses."""

from ffncc.runtime.abi import LINE
from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cpu.attention_layout import UNROLL
from ffncc_backends.tvm.cpu.codegen.tile import Tile
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, call, let, when
from ffncc_backends.tvm.cpu.codegen.vector_tile import VectorTile
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm, TileShape, fits_registers

_HEIGHTS = (8, 6, 4, 3)  # of a tall tile: the first that fits the registers
# A short tile serves so many, such as the heads that share their keys in one step of generation.
_FEW_ROWS = 3
_FIELDS = ("inputs", "row_bytes", "weights", "strip_bytes", "sums", "sums_row_bytes", "chunks", "resume")


class AttentionTiles:
    """The functions of one module that multiply a few rows by some strips. Each form is defined once."""

    def __init__(self, v: Vectors, tile_vectors: int = 0) -> None:
        self.v, self._widest = v, tile_vectors or v.target.tile_vectors
        self._names: dict[MatMulForm, str] = {}

    def define(self, form: MatMulForm) -> None:
        if form in self._names:
            return
        name = self._names[form] = f"product{len(self._names)}"
        target, module = self.v.target, self.v.module
        turn_lines = ceil_div(form.chunk_bytes(target.lanes) * UNROLL // 16, LINE)
        widths = self._widest, 2, 1
        heights = {w: next(h for h in _HEIGHTS if fits_registers(target, form, h, w)) for w in widths}
        for vectors, tall in heights.items():
            for rows in dict.fromkeys([tall, _FEW_ROWS, 1]):
                with module.function(f"{name}_{rows}x{vectors}", len(_FIELDS)) as arguments:
                    given = dict.fromkeys(Tile._fields, 0) | dict(zip(_FIELDS, arguments, strict=True))
                    tile = Tile(**given)
                    # A cache's keys and values come from memory, so each tile asks for the next panel.
                    ahead = tile.weights + vectors * tile.strip_bytes
                    tile = tile._replace(sums_strip_bytes=self.v.bytes, ahead=ahead, tiles=1)
                    shape = TileShape(
                        rows, vectors, UNROLL, packed=0, prefetch=turn_lines, distance=0, hint=0
                    )
                    VectorTile(self.v, form, shape, tile).multiply(rows, turns=tile.chunks)
        with module.function(name, 2 + len(_FIELDS)) as [rows, strips, *fields]:
            strip = Variable(0)
            for vectors, tall in heights.items():
                with T.While(strip.get() + vectors <= strips):
                    self._panel(name, rows, let(strip.get()), vectors, tall, fields)
                    strip.add(vectors)

    def _panel(self, name: str, rows: Expr, strip: Expr, vectors: int, tall: int, fields: list[Expr]) -> None:
        """A last tile may be taller than the rows that are left. Their buffers have room for that."""
        inputs, row_bytes, weights, strip_bytes, sums, sums_row_bytes, turns, resume = fields
        row = Variable(0)

        def tile(height: int) -> None:
            panel = weights + strip * strip_bytes, strip_bytes
            to = sums + row.get() * sums_row_bytes + strip * self.v.bytes, sums_row_bytes
            call(
                f"{name}_{height}x{vectors}",
                inputs + row.get() * row_bytes,
                row_bytes,
                *panel,
                *to,
                turns,
                resume,
            )
            row.add(height)

        with T.While(row.get() + _FEW_ROWS < rows):
            tile(tall)
        with when(row.get() + 1 < rows):
            tile(_FEW_ROWS)
        with when(row.get() < rows):
            tile(1)

    def multiply(self, form: MatMulForm, rows: Expr, strips: Expr, *fields: Expr) -> None:
        """Computes sums (+)= inputs × weights.

        `fields` are the inputs, the weights and the sums, each with its stride; the turns of the sum; and
        whether the sums hold an earlier part of it.
        """
        call(self._names[form], rows, strips, *fields)
