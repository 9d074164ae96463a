"""The CPU kernel that the compiler gets from this backend."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from ffncc.backend import Limits, Schedule
from ffncc.cache import digest
from ffncc.ir import Graph, Weight
from ffncc.ir.packing import pack_weights, unpack_weights
from ffncc.ir.record import from_record, placeholder_weights, to_record
from ffncc.runtime.block import Build, Floats, NativeBlock
from ffncc.runtime.image import Image
from ffncc.runtime.memory import allocate, spilled
from ffncc.runtime.targets import Target
from ffncc.support import machine
from ffncc.support.errors import UnsupportedError
from ffncc_backends.tvm.cpu import moves
from ffncc_backends.tvm.cpu import schedule as schedules
from ffncc_backends.tvm.cpu.builder import block_image, build_together, tile_image
from ffncc_backends.tvm.cpu.forms import MatMulForm, TileShape
from ffncc_backends.tvm.cpu.lower import lower
from ffncc_backends.tvm.cpu.program import TOKEN_RANGES
from ffncc_backends.tvm.migrations import released_cpu_schedules

_PAGE = 4096  # Arm's code finds its constants by page.
_Tile = tuple[MatMulForm, TileShape, Target]
# All kernels in a process share their tiles, a few kilobytes each, so that each layer does not reread them.
_TILES: dict[_Tile, Image] = {}
_SHORT_SECONDS = 5e-3
_TIMED_ROWS = 64


class CpuKernel(NativeBlock):
    """A graph as native code with packed weights. It can be called, tuned, and asked for its weights."""

    token_ranges: Sequence[int] = TOKEN_RANGES

    def __init__(
        self,
        graph: Graph,
        target: Target,
        threads: int,
        l2_bytes: int = machine.COMMON_L2_BYTES,
        packs: bool = True,
    ) -> None:
        """Without `packs`, the memory for the weights is left empty."""
        self.record, self.l2_bytes = to_record(graph), l2_bytes
        self.names = [weight.name for weight in graph.all_weights]
        # Lowered over placeholders, so that keeping the program does not keep the weights.
        placeholders = placeholder_weights(self.record)
        self.program = program = lower(from_record(self.record, placeholders), target)
        numbers = {weight: number for number, weight in enumerate(placeholders)}
        hot, cold = allocate(program.weight_bytes), allocate(program.cold_weight_bytes)
        self.places = [(numbers[weight], place) for weight, place in program.places]
        if packs:
            pack_weights(graph.all_weights, self.places, hot, cold)
            cold = spilled(cold)
        self._schedules = {most: self._default(most, threads) for most in TOKEN_RANGES}
        [self._block] = self._build_tiles(self._schedules.values(), partial(block_image, self.record, target))
        scratch = program.shared_scratch, program.thread_scratch
        bare = Build(target, self._block, graph.ports, hot, cold, *scratch, (), {})
        super().__init__(self._scheduled(bare), threads)
        self._code_digest = hashlib.sha256(self.build.image.code).hexdigest()
        self._timed_rows: Sequence[Floats] = ()
        device, knobs = (self.threads, self.machine()), list(self._schedules[1])
        for tokens, schedule in released_cpu_schedules(graph, target, device, knobs):
            if tokens in TOKEN_RANGES:
                with contextlib.suppress(UnsupportedError):
                    self.set_schedule(tokens, schedule)

    def _default(self, tokens: int, threads: int) -> dict[str, int]:
        return schedules.default_schedule(self.program, self.l2_bytes, threads, tokens)

    def _missing_tiles(self, wanted: Iterable[Schedule]) -> list[_Tile]:
        operands, target = self.program.operands, self.program.target
        tiles = [(o.form, schedules.knobs_of(each, o).shape, target) for each in wanted for o in operands]
        return [tile for tile in dict.fromkeys(tiles) if tile not in _TILES]

    def _build_tiles(self, wanted: Iterable[Schedule], *others: Callable[[], Image]) -> list[Image]:
        """Builds the missing tiles in parallel with `others`, and returns the images of `others`."""
        missing = self._missing_tiles(wanted)
        images = build_together([*others, *(partial(tile_image, *tile) for tile in missing)])
        _TILES.update(zip(missing, images[len(others) :], strict=True))
        return images[: len(others)]

    def _scheduled(self, build: Build) -> Build:
        """Returns `build` with the present schedules, and their tiles' code appended to the block's."""
        code, starts = bytearray(self._block.code), {}

        def tile_at(form: MatMulForm, shape: TileShape) -> int:
            if (form, shape) not in starts:
                image = _TILES[form, shape, build.target]
                code.extend(bytes(-len(code) % _PAGE))
                starts[form, shape] = len(code) + image.symbols["tile"] - self._block.symbols["ffncc_work"]
                code.extend(image.code)
            return starts[form, shape]

        rows = [schedules.encode(self.program, schedule, tile_at) for schedule in self._schedules.values()]
        return dataclasses.replace(
            build,
            image=Image(bytes(code), self._block.symbols),
            settings=tuple(word for row in rows for word in row),
            description=self._description(),
        )

    def _description(self) -> dict[str, str]:
        products = self.program.sections[0].matmul_tasks
        operands = dict.fromkeys(tasks.source for tasks in products)
        lines = {"arithmetic": "; ".join(dict.fromkeys(str(operand.form) for operand in operands))}
        for tokens, schedule in self._schedules.items():
            reach = f"up to {tokens} tokens" if tokens < TOKEN_RANGES[-1] else "more tokens"
            knobs = [schedules.knobs_of(schedule, operand) for operand in operands]
            tiles = (f"{each.tile_rows}×{each.tile_vectors * self.program.target.lanes}" for each in knobs)
            threads = "" if schedule["threads"] >= 8 else f", on at most {schedule['threads']} threads"
            lines[reach] = f"tiles of {', '.join(dict.fromkeys(tiles)) or 'none'}{threads}"
        return lines

    def unpack(self) -> list[Weight]:
        return unpack_weights(
            self.record, self.names, self.places, self.build.weights, self.build.cold_weights
        )

    def peak_flops(self, limits: Limits, tokens: int) -> float:
        useful = seconds = 0.0
        for tasks in self.program.sections[0].matmul_tasks:
            form = tasks.source.form
            flops = sum(matmul.flops_per_token for matmul in tasks.stage.matmuls)
            if form.amx and limits.matrix_flops:
                rate = limits.matrix_flops * form.chunk / 32 / len(form.products) * min(1, tokens / 16)
            else:
                rate = limits.fma_flops / form.instruction.time
            useful, seconds = useful + flops, seconds + flops / rate
        return useful / seconds if seconds else limits.fma_flops

    @property
    def tuning_key(self) -> str:
        return digest(self._code_digest, self.program.target.name, self.threads, self.machine())

    def machine(self) -> object:
        """Returns what tells this CPU from others with the same instructions."""
        return machine.identity()

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        return moves.choices(self.program, self.schedule(tokens), tokens, self.threads)

    def schedule(self, tokens: int) -> Schedule:
        schedule = self._schedules[tokens]
        return schedule | {"threads": min(self.threads, schedule["threads"])}

    def set_schedule(self, tokens: int, schedule: Schedule) -> None:
        present = self._schedules[tokens]
        wanted = present | dict(schedule)
        if wanted.keys() != present.keys() or not schedules.is_valid(self.program, wanted):
            raise UnsupportedError(f"the schedule {dict(schedule)} is outside this kernel's limits")
        if wanted["threads"] == self.threads:  # A saved block may run where there are more cores.
            wanted["threads"] = max(self.threads, self._default(tokens, self.threads)["threads"])
        self._build_tiles([wanted])
        self._schedules[tokens] = wanted
        self.use(self._scheduled(self.build))

    @property
    def local_threads(self) -> int:
        return self.threads

    @property
    def similarity(self) -> tuple[str, list[int]]:
        program, operands = self.program, self.program.operands
        forms = [str(operand.form) for operand in operands]
        sizes = [size for o in operands for size in (o.depth, program.readers(o)[0].matrix.all_strips)]
        return digest(forms, self.program.target.name, self.threads, self.machine()), sizes

    def moves(self, tokens: int, schedule: Schedule) -> Sequence[Schedule]:
        usual = self._default(tokens, self.threads)
        usual["threads"] = min(usual["threads"], self.threads)
        return [usual, *moves.moves(self.program, schedule, tokens, self.threads, self.l2_bytes)]

    def prepare(self, wanted: Sequence[Schedule]) -> None:
        valid = [each for each in wanted if schedules.is_valid(self.program, each)]
        if self._missing_tiles(valid[:1]):
            self._build_tiles(valid)

    def time_on(self, rows: Sequence[Floats]) -> None:
        """Keeps some `rows` for timing, but none that the guard redoes: those would time the exact graph."""
        kept = []
        for token in range(min(_TIMED_ROWS, len(rows[0]))):
            before = self.redone
            self(*(each[token : token + 1] for each in rows))
            kept += [token] * (self.redone == before)
        self._timed_rows = [each[kept or [0]] for each in rows]

    def time(self, tokens: int) -> float:
        if not self._timed_rows:
            rng, widths = np.random.default_rng(0), self.build.ports.inputs.values()
            self.time_on([rng.standard_normal((_TIMED_ROWS, width), np.float32) for width in widths])
        inputs = [np.resize(rows, (tokens, rows.shape[1])) for rows in self._timed_rows]
        # A new schedule's code is cold, which in a short call would favour schedules that hide a late thread.
        seconds = self.time_cold(*inputs)
        return self.time_cold(*inputs) if seconds < _SHORT_SECONDS else seconds
