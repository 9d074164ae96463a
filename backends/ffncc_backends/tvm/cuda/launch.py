"""What the generated kernels and their caller agree on: names, thread counts, grids and arguments."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from ffncc.support.integers import ceil_div, round_up
from ffncc_backends.tvm.cuda.plan import (
    Buffer,
    Formula,
    LaunchPlan,
    MatmulStep,
    PlanStep,
    RouterStep,
    pointers,
)
from ffncc_backends.tvm.cuda.tiles import WARP, TileShape, candidates

QUAD = 4  # Threads move rows four numbers at a time.
QUADS_AT_ONCE = 4  # Loads that a thread has in flight while it works along a row.
_MAX_ROW_THREADS = 512
_EXCHANGES_PER_NODE = 4  # The most that one norm passes between warps.
_ROUTER_EXCHANGES = 7

T = TypeVar("T")


class CommonArguments(NamedTuple, Generic[T]):
    """The first arguments of every kernel. The step's `pointers` follow, and then its `ports`' dtypes."""

    tokens: T
    counters: T  # an address
    to_clear: T  # how many counters this launch sets to zero, for later ones
    first_counter: T  # of this launch's own
    band: T
    splits: T
    partial_sums: T  # an address
    run_tail: T


@dataclass(frozen=True)
class KernelSpec:
    """Describes one kernel: its name, its step, and for a matmul its tile."""

    name: str
    step: PlanStep
    tile: TileShape | None = None

    @classmethod
    def of(cls, plan: LaunchPlan, place: int, tile: TileShape | None = None) -> "KernelSpec":
        step = plan.steps[place]
        kind = {Formula: "rows", RouterStep: "route", MatmulStep: f"matmul_{tile}"}[type(step)]
        return cls(_name(plan, place, kind), step, tile)

    @classmethod
    def around_cublas(cls, plan: LaunchPlan, place: int) -> "list[KernelSpec]":
        """Returns the kernel that comes before cuBLASLt, if any, and the one after it."""
        steps = {"widen": plan.cublas_steps[place].widen, "finish": plan.cublas_steps[place].finish}
        return [cls(_name(plan, place, kind), step) for kind, step in steps.items() if step]

    @classmethod
    def every(cls, plan: LaunchPlan, shared_limit: int) -> Iterator["KernelSpec"]:
        for place, step in enumerate(plan.steps):
            tiles = candidates(step, shared_limit).values() if isinstance(step, MatmulStep) else [None]
            yield from (cls.of(plan, place, tile) for tile in tiles)
            yield from cls.around_cublas(plan, place) if place in plan.cublas_steps else ()

    @cached_property
    def ports(self) -> list[Buffer]:
        return [each for each in pointers(self.step) if isinstance(each, Buffer) and each.port is not None]

    @property
    def threads(self) -> int:
        if isinstance(self.step, Formula):
            needed = ceil_div(self.step.span, QUAD * QUADS_AT_ONCE)
            return min(round_up(needed, WARP), _MAX_ROW_THREADS)
        if isinstance(self.step, RouterStep):
            return round_up(self.step.route.experts, WARP)
        assert self.tile
        return self.tile.threads

    @property
    def shared_bytes(self) -> int:
        if isinstance(self.step, Formula):
            return 4 * _EXCHANGES_PER_NODE * len(self.step.nodes) * self.threads // WARP
        if isinstance(self.step, RouterStep):
            return 4 * _ROUTER_EXCHANGES * self.threads
        assert self.tile
        return self.tile.shared_bytes(self.step)


def _name(plan: LaunchPlan, place: int, kind: str) -> str:
    return f"ffncc_{place}_{kind}" + f"_{plan.dtype}" * (plan.dtype != "float32")


# An argument is an offset from a port's tensor, from the scratch memory, or from nothing.
Argument = tuple[int, int]
SCRATCH, CONSTANT = -1, -2


class KernelLaunch(NamedTuple):
    """A launch of one of our kernels."""

    spec: KernelSpec
    shape: tuple[int, ...]  # the grid, the block, and the bytes of shared memory
    arguments: tuple[Argument, ...]


class MatmulShape(NamedTuple):
    """The sizes and dtypes of out[token, row] = sum(weights[row, :depth] * operand[token, :depth])."""

    rows: int
    tokens: int
    depth: int
    weight_pitch: int
    operand_pitch: int
    out_pitch: int
    dtype: str
    out_dtype: str


class CublasLaunch(NamedTuple):
    """A call of cuBLASLt."""

    shape: MatmulShape
    arguments: tuple[Argument, ...]  # the weights, the operand and the result
