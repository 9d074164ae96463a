"""The matmul kernel's search space, and the estimate that picks from it before any tuning."""

from dataclasses import dataclass

from ffncc.support.integers import ceil_div
from ffncc_backends.tvm.cuda.plan import DTYPES, MatmulStep

OLDEST_ARCH = 80
WARP = 32
SLAB_ROWS = 16  # of weights, in one instruction
LINE_BYTES = 128  # A line is the run of columns that so many bytes of a token cover.
SPLITS = (1, 2, 3, 4, 6, 8)  # How many thread blocks may share one tile's sum.


def line_depth(matmul: MatmulStep) -> int:
    return LINE_BYTES // DTYPES[matmul.operand.dtype]


def count_lines(matmul: MatmulStep) -> int:
    return ceil_div(matmul.panel.depth, line_depth(matmul))


def weight_line_bytes(matmul: MatmulStep) -> int:
    return line_depth(matmul) * DTYPES[matmul.panel.dtype]


@dataclass(frozen=True)
class TileShape:
    """The part of a matmul that one thread block computes: `rows` of weights times `tokens`.

    `warps` counts along rows, tokens and depth. The copy pipeline has `stages`, each `lines` deep.
    """

    rows: int
    tokens: int
    warps: tuple[int, int, int]
    lines: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}s{self.stages}"

    @property
    def threads(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.warps[2]

    @property
    def sums_pitch(self) -> int:
        """The sums' pitch in shared memory. Four more words put tokens 2 apart in banks 8 apart."""
        return self.rows + 4

    def stage_bytes(self, matmul: MatmulStep) -> int:
        return self.lines * (self.rows * weight_line_bytes(matmul) + self.tokens * LINE_BYTES)

    def shared_bytes(self, matmul: MatmulStep) -> int:
        return max(self.stages * self.stage_bytes(matmul), 4 * self.warps[2] * self.tokens * self.sums_pitch)


# Memory speed takes about 32 KB in flight for each multiprocessor, hence the streaming tiles' deep pipelines.
_SMALL = (
    TileShape(16, 8, (1, 1, 4), 4, 6),
    TileShape(64, 8, (4, 1, 1), 2, 4),
    TileShape(32, 16, (2, 1, 2), 2, 6),
    TileShape(64, 32, (2, 1, 2), 2, 4),
    TileShape(64, 64, (2, 2, 1), 1, 4),
    TileShape(128, 64, (2, 2, 1), 1, 3),
)
# Float32 accuracy keeps two sums for each output, so a warp's registers hold half as many outputs.
EXACT_TILES = (*_SMALL, TileShape(128, 128, (2, 4, 1), 1, 3))
ROUNDED_TILES = (
    *_SMALL,
    TileShape(128, 128, (2, 2, 1), 1, 3),
    TileShape(128, 128, (2, 2, 1), 1, 2),  # Two of these fit an sm_80 multiprocessor.
    TileShape(256, 128, (4, 2, 1), 1, 3),
)


def candidates(matmul: MatmulStep, shared_limit: int) -> dict[int, TileShape]:
    """Returns the tiles that fit, by their number in a schedule."""
    tiles = EXACT_TILES if matmul.is_float32 else ROUNDED_TILES
    return {number: tile for number, tile in enumerate(tiles) if tile.shared_bytes(matmul) <= shared_limit}


def count_tiles(matmul: MatmulStep, tile: TileShape, tokens: int) -> tuple[int, int]:
    """Counts the tiles along rows, and along tokens."""
    return ceil_div(matmul.panel.rows, tile.rows), ceil_div(tokens, tile.tokens)


# Rough figures for one multiprocessor, in clocks. They only have to rank tiles; the tuner measures.
_PRODUCTS_PER_CLOCK = 1024  # bfloat16 `mma` on sm_80; TF32 has half the rate
_L2_BYTES_PER_CLOCK = 32
_ROUND_TRIP_CLOCKS = 700  # to L2 and back, under load
_EPILOGUE_CLOCKS = 0.25  # for each sum
_UNHIDDEN = 0.25  # The share of the work of other units that the busiest one does not hide.
_TAIL_COLUMNS = 384  # A warp normalises about so many in one round trip, all passes counted.


def estimate(matmul: MatmulStep, tile: TileShape, splits: int, tokens: int, processors: int) -> float:
    """Estimates the clocks until the busiest multiprocessor is done."""
    experts = 1
    if matmul.router:
        visits = tokens * matmul.router.route.width
        experts = min(visits, matmul.router.route.experts)
        tokens = ceil_div(visits, experts)
    row_tiles, token_tiles = count_tiles(matmul, tile, tokens)
    live = min(tokens, tile.tokens)
    weight_bytes, token_bytes = tile.rows * weight_line_bytes(matmul), tile.tokens * LINE_BYTES
    passes = 1 if not matmul.is_float32 else 4 if matmul.is_widened else 6
    units = (
        tile.rows * tile.tokens * line_depth(matmul) * passes / _PRODUCTS_PER_CLOCK,
        (weight_bytes * (1 + tile.warps[1]) + token_bytes * (1 + tile.warps[0])) / LINE_BYTES,
        (weight_bytes + live * LINE_BYTES) / _L2_BYTES_PER_CLOCK,
    )
    lines = ceil_div(count_lines(matmul), tile.lines * splits) * tile.lines
    block = lines * (max(units) + _UNHIDDEN * (sum(units) - max(units)))
    block += _ROUND_TRIP_CLOCKS + tile.rows * live * _EPILOGUE_CLOCKS
    partial_sums = (splits > 1) * 4 * tile.rows * live / _L2_BYTES_PER_CLOCK
    block += 2 * partial_sums
    clocks = ceil_div(row_tiles * token_tiles * experts * splits, processors) * block
    if splits > 1:
        clocks += 3 * _ROUND_TRIP_CLOCKS + (splits - 1) * partial_sums
    if matmul.tail_always_runs:
        turns = ceil_div(live, tile.threads // WARP) * ceil_div(matmul.panel.width, _TAIL_COLUMNS)
        clocks += turns * _ROUND_TRIP_CLOCKS
    return clocks


def split_choices(matmul: MatmulStep, tokens: int, processors: int) -> tuple[int, ...]:
    """Returns the split-K counts to try. They help only where the largest tiles cannot fill the GPU."""
    row_tiles, token_tiles = count_tiles(matmul, ROUNDED_TILES[-1], tokens)
    return SPLITS if matmul.can_split_k and row_tiles * token_tiles < 2 * processors else (1,)


def best_splits(matmul: MatmulStep, tile: TileShape, tokens: int, processors: int) -> int:
    choices = split_choices(matmul, tokens, processors)
    return min(choices, key=lambda splits: estimate(matmul, tile, splits, tokens, processors))


def best_tile(matmul: MatmulStep, tiles: dict[int, TileShape], tokens: int, processors: int) -> int:
    def clocks(number: int) -> float:
        splits = best_splits(matmul, tiles[number], tokens, processors)
        return estimate(matmul, tiles[number], splits, tokens, processors)

    return min(tiles, key=clocks)
