"""Chooses who does each matmul in each range of token counts: cuBLASLt, or one of our tiles."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence

from ffncc.backend import Schedule
from ffncc_backends.tvm.cuda import tiles
from ffncc_backends.tvm.cuda.driver import Gpu
from ffncc_backends.tvm.cuda.launch import KernelSpec
from ffncc_backends.tvm.cuda.plan import LaunchPlan, MatmulStep
from ffncc_backends.tvm.cuda.sequence import Tiling

# Tiles that stand for cuBLASLt, and for the estimate's pick. As neighbours, they are the tuner's first duel.
CUBLAS, ESTIMATED_TILE = -2, -1
ESTIMATED_SPLITS = 0  # whichever number the estimate prefers for the very count of tokens
# cuBLASLt takes no 16-bit weights with float32 tokens, so each call widens them for it. That moves five
# times the bytes that our kernels read, which up to about here takes as long as the product itself.
_WIDENING_DOMINATES = 256
# Measured on an H100: our tiles beat cuBLASLt at float32 accuracy at any count, and in 16 bits up to this.
# The other names are the same chip. An H20 is sm_90 too, but its tensor cores are far slower.
_MEASURED_GPUS, _FASTER_IN_16_BITS = re.compile("H100|H200|H800"), 64
_FASTER_WITH_A_TAIL = 8  # One multiprocessor normalises a whole tile of tokens, which soon loses the lead.


def _beats_cublas(step: MatmulStep, tokens: int, gpu: Gpu) -> bool:
    """Says whether our tiles are the better choice before any tuning."""
    if _MEASURED_GPUS.search(gpu.name):
        return step.is_float32 or tokens <= (_FASTER_WITH_A_TAIL if step.tail else _FASTER_IN_16_BITS)
    return step.is_widened and tokens <= _WIDENING_DOMINATES


class Schedules:
    """A plan's schedule for each range. Each has `tile_N` and `splits_N` for the matmul that is step N."""

    def __init__(self, plan: LaunchPlan, ranges: Sequence[int], kernels: Container[str], gpu: Gpu) -> None:
        """`kernels` are the names of those that have a source. They may lack the larger tiles."""
        self._plan, self._ranges, self._processors = plan, ranges, gpu.processors
        self._tiles = {
            place: {
                number: tile
                for number, tile in tiles.candidates(step, gpu.shared_limit).items()
                if KernelSpec.of(plan, place, tile).name in kernels
            }
            for place, step in plan.matmuls.items()
        }
        self.chosen: dict[int, dict[str, int]] = {tokens: {} for tokens in ranges}
        for tokens, schedule in self.chosen.items():
            for place, step in plan.matmuls.items():
                is_ours = place not in plan.cublas_steps or _beats_cublas(step, tokens, gpu)
                schedule[f"tile_{place}"] = ESTIMATED_TILE if is_ours else CUBLAS
                schedule[f"splits_{place}"] = ESTIMATED_SPLITS

    def range_of(self, tokens: int) -> int:
        return next((most for most in self._ranges if tokens <= most), self._ranges[-1])

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        choices: dict[str, Sequence[int]] = {}
        for place, step in self._plan.matmuls.items():
            splits = tiles.split_choices(step, self.range_of(tokens), self._processors)
            cublas = [CUBLAS] * (place in self._plan.cublas_steps)
            choices[f"tile_{place}"] = (*cublas, ESTIMATED_TILE, *self._tiles[place])
            choices[f"splits_{place}"] = (ESTIMATED_SPLITS, *(splits if len(splits) > 1 else ()))
        return choices

    def offers(self, tokens: int, schedule: Schedule) -> bool:
        choices = self.choices(tokens)
        return schedule.keys() == choices.keys() and all(
            type(value) is int and value in choices[knob] for knob, value in schedule.items()
        )

    def take(self, stored: Mapping[int, Schedule]) -> None:
        """Adopts those of the stored schedules that are on offer."""
        for tokens, schedule in stored.items():
            if tokens in self._ranges and self.offers(tokens, schedule):
                self.chosen[tokens] = dict(schedule)

    def tiling(self, tokens: int, schedule: Schedule | None = None) -> Tiling:
        """Resolves a schedule, by default the present one, to tiles and splits."""
        most, tiling = self.range_of(tokens), {}
        schedule = schedule or self.chosen[most]
        for place, step in self._plan.matmuls.items():
            number, splits = schedule[f"tile_{place}"], schedule[f"splits_{place}"]
            if number == ESTIMATED_TILE:  # One for the whole range, so that no call needs a new kernel.
                number = tiles.best_tile(step, self._tiles[place], most, self._processors)
            if number != CUBLAS:
                tile = self._tiles[place][number]
                tiling[place] = tile, splits or tiles.best_splits(step, tile, tokens, self._processors)
        return tiling

    def specs(self, tokens: int, schedule: Schedule | None = None) -> Iterator[KernelSpec]:
        """Yields every kernel that calls in a range may launch."""
        plan, tiling = self._plan, self.tiling(tokens, schedule)
        places = iter(range(len(plan.steps)))
        for place in places:
            if place in plan.cublas_steps and place not in tiling:
                yield from KernelSpec.around_cublas(plan, place)
                if plan.cublas_steps[place].includes_next:
                    next(places)
            else:
                yield KernelSpec.of(plan, place, tiling[place][0] if place in tiling else None)

    def describe(self) -> dict[str, str]:
        """Returns lines for the report. Ranges that are done alike share one."""
        lines: dict[int, str] = {}
        for tokens in reversed(self._ranges):
            tiling = self.tiling(tokens)
            ours = {
                at: f"{tile} in {parts} parts" if parts > 1 else str(tile)
                for at, (tile, parts) in tiling.items()
            }
            line = ", ".join(ours.get(place, "cuBLASLt") for place in self._plan.matmuls)
            if line and line not in list(lines.values())[-1:]:
                lines[tokens] = line
        return {
            f"matmuls up to {tokens} tokens" if tokens < self._ranges[-1] else "matmuls": lines[tokens]
            for tokens in sorted(lines)
        }
