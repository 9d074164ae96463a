"""Works out which part of a matmul a thread block computes."""

from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.memory import KernelFrame
from ffncc_backends.tvm.cuda.codegen.tir import Expr
from ffncc_backends.tvm.cuda.plan import MatmulStep
from ffncc_backends.tvm.cuda.tiles import TileShape


class ThreadBlock:
    """A thread block's tile, with its expert or its part of a split sum. With no `live` tokens, it exits."""

    def __init__(self, frame: KernelFrame, matmul: MatmulStep, tile: TileShape) -> None:
        self.frame, self.matmul, self.tile = frame, matmul, tile
        self.row_tiles = ceil_div(matmul.panel.rows, tile.rows)
        self.columns = tile.rows // len(matmul.panel.weights)  # of the result, in one tile
        self.row_tile, in_band = tir.divide(frame.block_index[0], frame.common.band)
        self.token_tile = tir.let(frame.block_index[1] * frame.common.band + in_band)
        self.first_token = tir.let(self.token_tile * tile.tokens)
        self.expert: Expr = frame.block_index[2] if matmul.router else 0
        self.split: Expr = 0 if matmul.router else frame.block_index[2]
        tokens = frame.common.tokens
        if matmul.router:
            tokens = tir.loaded("global", frame.counter(self.expert), "int32")
        self.live = tir.let(tir.smaller(tokens - self.first_token, tile.tokens))
        tir.leave_if(self.live <= 0)

    def row(self, token: Expr) -> Expr:
        """Returns the output row of the tile's `token`; past the live ones, that of the last."""
        place = tir.let(self.first_token + tir.smaller(token, self.live - 1))
        if not self.matmul.router:
            return place
        entry = tir.wide(self.expert * self.frame.common.tokens + place) * 4
        return tir.loaded("global", self.frame.addresses[self.matmul.router.expert_rows] + entry, "int32")
