"""Works out the launches of one call, and where each buffer lies in its scratch memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ffncc.support.integers import ceil_div, round_up
from ffncc_backends.tvm.cuda.launch import (
    CONSTANT,
    SCRATCH,
    Argument,
    CommonArguments,
    CublasLaunch,
    KernelLaunch,
    KernelSpec,
    MatmulShape,
)
from ffncc_backends.tvm.cuda.plan import (
    DTYPES,
    MAX_LAUNCHES,
    Buffer,
    CublasStep,
    LaunchPlan,
    MatmulStep,
    Memory,
    PlanStep,
    RouterStep,
    pointers,
)
from ffncc_backends.tvm.cuda.tiles import TileShape, count_tiles
from ffncc_backends.tvm.stages import assign_scratch

# Blocks start in bands of this many tiles of tokens, so that those which run together share L2 lines.
_BAND = 16
_ALIGNMENT = 256

# By its place, each matmul's tile and splits. Those that are left out go to cuBLASLt.
Tiling = Mapping[int, tuple[TileShape, int]]


class _Write(NamedTuple):
    reads: tuple[Memory, ...]
    writes: Memory


class LaunchSequence:
    """A plan's launches for one token count and the ports' dtypes. `weights` are addresses on the GPU."""

    def __init__(
        self,
        plan: LaunchPlan,
        tiling: Tiling,
        weights: Mapping[Memory, int],
        tokens: int,
        dtypes: Sequence[str],
    ) -> None:
        self._plan, self._tiling, self._tokens = plan, tiling, tokens
        self._dtypes = dict(zip(plan.ports, dtypes, strict=True))
        self._addresses: dict[Memory, Argument] = {key: (CONSTANT, at) for key, at in weights.items()}
        self._addresses |= {buffer: (port, 0) for port, buffer in enumerate(plan.ports)}
        work = self._divide_work()

        # Scratch memory holds the counters, then the buffers, then what lasts for only one step.
        self._first_counters: dict[object, int] = {}
        self._counters = 0
        for place, (step, *_) in work.items():
            self._first_counters[step] = self._counters
            self._counters += self._count_counters(place, step)
        start = round_up(4 * self._counters, _ALIGNMENT)
        writes = [
            [_Write(step.reads, out) for step in steps for out in step.writes] for steps in work.values()
        ]
        offsets, size = assign_scratch(
            writes, lambda out: 0 if out in self._addresses else self._bytes(out, tokens)
        )
        self._addresses |= {buffer: (SCRATCH, start + offset) for buffer, offset in offsets.items()}
        self.scratch_bytes = self._temporary = start + size

        self.launches: list[KernelLaunch | CublasLaunch] = []
        self.specs: list[KernelSpec] = []
        for place, (step, *tail) in work.items():
            if isinstance(step, CublasStep):
                self._add_cublas(place, step)
            elif isinstance(step, MatmulStep):
                self._add_matmul(place, step, bool(tail))
            else:
                rows = tokens * (1 if isinstance(step, RouterStep) else step.writes[0].copies)
                self._add(KernelSpec.of(plan, place), (rows, 1, 1), self._first_counters[step])

    def _divide_work(self) -> dict[int, list[PlanStep | CublasStep]]:
        """Returns the steps that are done together, by the place of the first."""
        plan = self._plan
        work: dict[int, list[PlanStep | CublasStep]] = {
            place: [step] for place, step in enumerate(plan.steps)
        }
        for place, (port, copy) in plan.optional_copies.items():
            if copy.dtype == self._dtypes[port]:
                del work[place]
                self._addresses[copy] = self._addresses[port]
        for place in plan.cublas_steps.keys() - self._tiling.keys():
            work[place] = [plan.cublas_steps[place]]
            if plan.cublas_steps[place].includes_next:
                del work[place + 1]
        if len(work) > MAX_LAUNCHES and any(step.tail for step in plan.matmuls.values()):
            _, tail = work.popitem()
            work[max(work)] += tail
        return work

    def _bytes(self, buffer: Memory, rows: int) -> int:
        assert isinstance(buffer, Buffer)
        return round_up(rows * buffer.copies * buffer.pitch * DTYPES[buffer.dtype], _ALIGNMENT)

    def _need_temporary(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, self._temporary + round_up(size, _ALIGNMENT))

    def _count_counters(self, place: int, step: PlanStep | CublasStep) -> int:
        if isinstance(step, MatmulStep) and step.can_split_k:
            tile, splits = self._tiling[place]
            row_tiles, token_tiles = count_tiles(step, tile, self._tokens)
            return token_tiles * (1 + (row_tiles if splits > 1 else 0))
        return step.route.experts if isinstance(step, RouterStep) else 0

    def _add_matmul(self, place: int, step: MatmulStep, run_tail: bool) -> None:
        tile, splits = self._tiling[place]
        row_tiles, token_tiles = count_tiles(step, tile, self._tokens)
        bands = ceil_div(token_tiles, _BAND)
        band = ceil_div(token_tiles, bands)
        grid = (band * row_tiles, bands, step.router.route.experts if step.router else splits)
        self._need_temporary((splits > 1) * 4 * splits * self._tokens * row_tiles * tile.rows)
        first_counter = self._first_counters[step.router or step]
        self._add(KernelSpec.of(self._plan, place, tile), grid, first_counter, band, splits, run_tail)

    def _add_cublas(self, place: int, step: CublasStep) -> None:
        operand, panel, tokens = step.matmul.operand, step.matmul.panel, self._tokens
        *before, finish = KernelSpec.around_cublas(self._plan, place)
        weights, temporary = self._addresses[panel], 0
        if step.widen:
            [stored], [wide] = step.widen.sources.values(), step.widen.writes
            self._addresses |= {stored: weights, wide: (SCRATCH, self._temporary)}
            weights, temporary = self._addresses[wide], self._bytes(wide, panel.rows)
            self._add(before[0], (panel.rows, 1, 1))

        out, *others = step.writes
        out_dtype = self._dtypes.get(out, out.dtype)
        is_plain = not (step.finish.nodes or others) and out_dtype in ("float32", operand.dtype)
        # Sums that need no more work go straight to their place, unless `finish` has counters to clear.
        needs_finish = not is_plain or (self._counters and not self.specs)
        if needs_finish:
            for matrix, sums in enumerate(step.sums):
                self._addresses[sums] = SCRATCH, self._temporary + temporary + 4 * matrix * panel.width
            out, out_dtype, temporary = step.sums[0], "float32", temporary + self._bytes(step.sums[0], tokens)
        self._need_temporary(temporary)
        pitches = panel.pitch, operand.pitch, out.pitch
        shape = MatmulShape(panel.rows, tokens, panel.depth, *pitches, operand.dtype, out_dtype)
        self.launches.append(CublasLaunch(shape, (weights, self._addresses[operand], self._addresses[out])))
        if needs_finish:
            self._add(finish, (tokens, 1, 1))

    def _add(
        self,
        spec: KernelSpec,
        grid: tuple[int, int, int],
        first_counter: int = 0,
        band: int = 1,
        splits: int = 1,
        run_tail: bool = False,
    ) -> None:
        common = CommonArguments(
            tokens=(CONSTANT, self._tokens),
            counters=(SCRATCH, 0),
            to_clear=(CONSTANT, 0 if self.specs else self._counters),
            first_counter=(CONSTANT, first_counter),
            band=(CONSTANT, band),
            splits=(CONSTANT, splits),
            partial_sums=(SCRATCH, self._temporary),
            run_tail=(CONSTANT, int(run_tail)),
        )
        addresses = (self._addresses[memory] for memory in pointers(spec.step))
        dtypes = ((CONSTANT, list(DTYPES).index(self._dtypes[port])) for port in spec.ports)
        shape = (*grid, spec.threads, 1, 1, spec.shared_bytes)
        self.launches.append(KernelLaunch(spec, shape, (*common, *addresses, *dtypes)))
        self.specs.append(spec)
