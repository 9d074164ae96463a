"""Emits the register tile for Intel's AMX, which multiplies bfloat16 or int8 16 times as fast as FMA.

A float32 is exactly the sum of three bfloat16 pieces, so six tile products give float32 accuracy.
Weights stay float32 in memory. The first tile to use them splits them, a chunk ahead of its products.
"""

from collections.abc import Iterator

from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.tile import (
    INTO_L1,
    READ_ONCE,
    Tile,
    integer_weights,
    prefetch,
    widened_weights,
)
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    branch,
    call,
    ceil_div,
    i64,
    instruction,
    let,
    minimum,
    pointer,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import AMX_HALF, AMX_VECTORS, MatMulForm, TileShape

# A core gets half as much again from memory through four streams as through one, so a strip is two.
_STREAMS = 4
_TILE_BYTES = AMX_HALF * LINE
_SUMS, _INPUTS, _WEIGHTS = 0, 4, 6  # the first tile register of each

# A lone tile has no use for weights once it has multiplied them, so it keeps this few chunks, in L1.
_RING_CHUNKS = 2
_LINES_AHEAD = 16


def configure(module: Module, spare: Expr, tokens: Expr) -> None:
    """Loads tile palette 1 (Intel SDM vol. 1, chapter 19). With few tokens, tiles have as few rows."""
    module.store(T.Broadcast(T.int32(0), 16), spare)
    module.store(T.int8(1), spare)
    rows = T.Cast("int8", minimum(tokens, AMX_HALF))
    for register in range(8):
        module.store(T.int16(LINE), spare, 16 + 2 * register)
        module.store(rows if register < _WEIGHTS else T.int8(AMX_HALF), spare, 48 + register)
    instruction("x86.ldtilecfg", pointer(spare))


def release() -> None:
    instruction("x86.tilerelease")


def _move(name: str, register: int, base: Expr, offset: Expr, stride: Expr) -> None:
    instruction(f"x86.{name}", T.int8(register), pointer(base, offset), i64(stride))


def emit_amx_tile(target: Target, form: MatMulForm, shape: TileShape) -> Module:
    module = Module()
    emitter = _AmxTile(Vectors(module, target), form, shape)
    for halves in (1, 2):
        with module.function(f"halves{halves}", len(Tile._fields)) as arguments:
            emitter.multiply(Tile(*arguments), halves)
    with module.function("tile", len(Tile._fields)) as arguments:
        rows = Tile(*arguments).rows
        branch(ceil_div(rows, AMX_HALF), (1, 2), lambda halves: call(f"halves{halves}", *arguments))
    return module


class _Prefetcher:
    """Fetches this tile's share of the next weights, a line from each stream in turn, as slowly as it can."""

    def __init__(self, tile: Tile, chunk_bytes: int, fetches: int) -> None:
        stream_bytes, turns = let(tile.chunks * (chunk_bytes * AMX_VECTORS // _STREAMS)), fetches // _STREAMS
        places = (divmod(stream, AMX_VECTORS) for stream in range(_STREAMS))
        self._starts = [let(tile.ahead + tile.strip_bytes * i + stream_bytes * part) for part, i in places]
        self._pace = minimum(ceil_div(chunk_bytes * AMX_VECTORS // _STREAMS, tile.tiles * turns), LINE)
        self._offset, self._next = Variable(tile.index * tile.chunks * turns * self._pace), 0

    def fetch(self) -> None:
        prefetch(self._starts[self._next], self._offset.get())
        self._next = (self._next + 1) % _STREAMS
        if self._next == 0:
            self._offset.add(self._pace)


class _AmxTile:
    def __init__(self, v: Vectors, form: MatMulForm, shape: TileShape) -> None:
        self.v, self.module, self.form, self.shape = v, v.module, form, shape
        self.chunk_bytes = form.chunk_bytes(v.lanes)  # of one strip
        self.staged_bytes = form.weight_pieces * AMX_VECTORS * _TILE_BYTES  # of one chunk

    def _fetches(self, halves: int) -> int:
        """Counts a chunk's prefetches: all of the next weights, or half for a whole tile with one product."""
        sharers = halves if len(self.form.products) == 1 else 1
        return AMX_VECTORS * self.chunk_bytes // LINE // sharers // _STREAMS * _STREAMS

    def _stage(self, tile: Tile, chunk: Expr, ring: Expr) -> Iterator[None]:
        """Converts one chunk of weights, and pauses after each row of a tile."""
        v, form = self.v, self.form
        target = let(tile.staging + (chunk & ring) * self.staged_bytes)
        sources = [let(tile.weights + tile.strip_bytes * strip) for strip in range(AMX_VECTORS)]
        offset, lines = let(chunk * self.chunk_bytes), self.chunk_bytes // LINE
        pair = None if form.integer else v.leading_halves()
        for row in range(AMX_HALF):
            for strip, source in enumerate(sources):
                for line in range(row * lines // AMX_HALF, (row + 1) * lines // AMX_HALF):
                    # Read once, these should not push the pieces out of L1.
                    prefetch(source, offset + (line + _LINES_AHEAD) * LINE, READ_ONCE)
                at = strip * _TILE_BYTES + row * LINE
                if pair:
                    rests = [widened_weights(v, form.stored, source, offset, 2 * row + i) for i in (0, 1)]
                    for piece in range(form.weight_pieces):
                        earlier, rests = rests, [let(rest - v.leading_bfloat16(rest)) for rest in rests]
                        self.module.store(pair(*earlier), target, at + piece * AMX_VECTORS * _TILE_BYTES)
                else:
                    self.module.store(integer_weights(v, form, source, offset, row), target, at)
                yield

    def multiply(self, tile: Tile, halves: int) -> None:
        registers = [(half, strip) for half in range(halves) for strip in range(AMX_VECTORS)]
        ahead = _Prefetcher(tile, self.chunk_bytes, self._fetches(halves))
        ring = select(tile.tiles * tile.in_turn > 1, -1, _RING_CHUNKS - 1)
        converts = let(tile.index * tile.in_turn < 1)

        def move_sums(name: str) -> None:
            for half, strip in registers:
                address = tile.sum_at(half * AMX_HALF, strip)
                _move(name, _SUMS + 2 * half + strip, address, 0, tile.sums_row_bytes)

        if self.form.converts_weights:
            with when(converts):
                list(self._stage(tile, i64(0), ring))
        for half, strip in registers:
            instruction("x86.tilezero", T.int8(_SUMS + 2 * half + strip))
        with when(tile.resume > 0):
            move_sums("tileloadd64")
        with steps(0, tile.chunks, 1) as chunk:
            stages = self.form.converts_weights
            staging = let(T.And(converts, chunk + 1 < tile.chunks) if stages else T.bool(False))
            with when(T.Not(staging)):
                self._multiply_chunk(tile, halves, chunk, ring, ahead, iter(()))
            if stages:
                with when(staging):
                    next_chunk = self._stage(tile, let(chunk + 1), ring)
                    self._multiply_chunk(tile, halves, chunk, ring, ahead, next_chunk)
        move_sums("tilestored64")

    def _multiply_chunk(
        self, tile: Tile, halves: int, chunk: Expr, ring: Expr, ahead: _Prefetcher, staging: Iterator[None]
    ) -> None:
        """Multiplies one chunk, with prefetches and `staging` in between so that all units work at once."""
        form = self.form
        dot = "x86.tdpbssd" if form.integer else "x86.tdpbf16ps"
        held: dict[int, int] = {}
        # Several products leave time to bring the next chunk into L1. That gains a fifth or more when the
        # core's other hardware thread is busy, and nothing when it is idle.
        near = self._next_chunk_lines(tile, chunk) if halves == 2 and len(form.products) > 1 else []
        row_bytes = LINE if self.shape.packed else tile.row_bytes

        def load_inputs(half: int, piece: int) -> None:
            at = (chunk * form.input_pieces + piece) * tile.line_stride + half * AMX_HALF * row_bytes
            _move("tileloadd64" if near else "tileloaddt164", _INPUTS + half, tile.inputs, at, row_bytes)

        def load_weights(strip: int, piece: int) -> None:
            if form.converts_weights:
                at = (chunk & ring) * self.staged_bytes + (piece * AMX_VECTORS + strip) * _TILE_BYTES
                _move("tileloadd64", _WEIGHTS + strip, tile.staging, at, LINE)
            else:
                source, at = tile.weights + tile.strip_bytes * strip, chunk * self.chunk_bytes + piece * LINE
                _move("tileloadd64", _WEIGHTS + strip, source, at, form.weight_pieces * LINE)

        pairs = [(half, strip) for half in range(halves) for strip in range(AMX_VECTORS)]
        work = [(*pair, *pieces) for pieces in form.products for pair in pairs]
        fetches, parts = self._fetches(halves) * bool(self.shape.prefetch), AMX_HALF * AMX_VECTORS
        for step, (half, strip, input_piece, weight_piece) in enumerate(work):
            if held.get(_INPUTS + half) != input_piece:
                load_inputs(half, input_piece)
            if held.get(_WEIGHTS + strip) != weight_piece:
                load_weights(strip, weight_piece)
            held |= {_INPUTS + half: input_piece, _WEIGHTS + strip: weight_piece}
            instruction(dot, *map(T.int8, (_SUMS + 2 * half + strip, _INPUTS + half, _WEIGHTS + strip)))
            for base, offset in near[step * len(near) // len(work) : (step + 1) * len(near) // len(work)]:
                prefetch(base, offset, INTO_L1)
            for part in range(step * parts // len(work), (step + 1) * parts // len(work)):
                next(staging, None)
                for _ in range(part * fetches // parts, (part + 1) * fetches // parts):
                    ahead.fetch()

    def _next_chunk_lines(self, tile: Tile, chunk: Expr) -> list[tuple[Expr, int]]:
        regions = [(tile.inputs, self.form.input_pieces * 2 * _TILE_BYTES)] * bool(self.shape.packed)
        if self.form.converts_weights:
            regions += [(tile.staging, self.staged_bytes)]
        else:
            regions += [
                (tile.weights + tile.strip_bytes * strip, self.chunk_bytes) for strip in range(AMX_VECTORS)
            ]
        starts = [(let(base + (chunk + 1) * size), size) for base, size in regions]
        return [(start, offset) for start, size in starts for offset in range(0, size, LINE)]
