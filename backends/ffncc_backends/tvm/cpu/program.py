"""A block as the CPU runs it: phases of tasks, one after another, over a chunk of tokens at a time."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from ffncc.ir import Route, Weight
from ffncc.ir.packing import MatrixPlace, Place, VectorPlace
from ffncc.runtime.abi import WORD
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.forms import MatMulForm
from ffncc_backends.tvm.stages import Stage, Value

# Each range of token counts has a schedule. The last also serves all larger counts.
TOKEN_RANGES = (1, 16, 192, 1024)
# A guarded block runs so many tokens before it redoes the risky ones among them.
GUARDED_TOKENS = 4096

# A thread's own scratch holds a task's sums, converted weights, and odds and ends. The first two
# bound the schedules: a task never has more sums, and a block is never deeper.
MAX_BLOCK_ROWS, MAX_BLOCK_DEPTH, MAX_VECTORS = 1024, 4096, 8
SUMS_BYTES = 4 << 20
STAGING_BYTES = (MAX_BLOCK_DEPTH + 64) * 64 * MAX_VECTORS
STRIPS_MULTIPLE = 4  # Matrices are padded to this, so tiles of 1, 2 and 4 vectors fit any.
OVERHANGING_VECTORS = 3  # A tile of so many fits too: it reads past the end, and those sums are ignored.
HEADER_BYTES = 16  # An integer row's float32 step, its int32 correction, and its float32 sum of squares.


class RangeSetting(IntEnum):
    """A range's words, before those of its operands."""

    THREADS = 0
    CHUNK_TOKENS = 1


class Knob(IntEnum):
    """The words for one operand, and for the matmuls that read it."""

    TILE = 0  # where the tile's code is, from ffncc_work
    TILE_ROWS = 1
    TILE_VECTORS = 2
    PACKED = 3
    BLOCK_ROWS = 4
    BLOCK_DEPTH = 5
    TASKS_PER_THREAD = 6
    UNIT = 7  # Tasks and bands are multiples of this many strips.
    BAND = 8
    ORDER = 9


class Order(IntEnum):
    """How a band's tiles follow one another."""

    PANELS = 0  # All rows pass one panel of weights, which stays in L1.
    ROWS = 1  # One tile's inputs stay in L1, and pass all panels.
    STREAMS = 2  # As ROWS, but a tile's strips lie far apart, and each goes on where the last ended.


class JobField(IntEnum):
    """One launch. It lies at the start of the scratch memory; each counter has a cache line to itself."""

    BLOCK = 0
    PORTS = 1
    FIRST = 2  # token
    TOKENS = 3
    SECTION = 4
    JOINED = 16
    CLAIMED = 32
    FINISHED = 48
    SETTINGS = 64


@dataclass(frozen=True)
class RowBuffer:
    """float32 rows, `stride` bytes apart. The `offset` of a port is its number.

    Rows in scratch are padded to whole lines. A value that never leaves its thread has one row, its own.
    """

    memory: Literal["port", "scratch", "thread", "risk"]
    stride: int
    offset: int = 0


@dataclass(frozen=True)
class PackedOperand:
    """Operand `number` in scratch, as [row tile][chunk][piece][row in the tile][line], or else row by row.

    Integers also have a header for each row at `headers_offset`.
    """

    number: int
    form: MatMulForm
    chunks: int
    row_bytes: int
    offset: int
    headers_offset: int

    @property
    def depth(self) -> int:
        return self.chunks * self.form.chunk


Buffer = RowBuffer | PackedOperand


def span_of(sink: Buffer, lanes: int) -> int:
    """The columns of a row that must be written together."""
    return lanes if isinstance(sink, RowBuffer) else sink.form.chunk


@dataclass(frozen=True)
class RowTasks:
    """Each task takes a few rows through all the stages, one row at a time."""

    stages: tuple[Stage, ...]
    route: Route | None


@dataclass(frozen=True)
class MatMulTasks:
    """Multiplies, and computes the rest of the stage from the products while they are in cache."""

    stage: Stage
    source: PackedOperand
    matrix: MatrixPlace
    skips_zeros: bool


@dataclass(frozen=True)
class SortTask:
    """Groups the pairs of token and expert by expert."""

    route: Route


Tasks = RowTasks | MatMulTasks | SortTask


@dataclass(frozen=True)
class RouteTables:
    """Offsets in scratch. A slot is a row of a dispatched value; an expert's slots are consecutive."""

    experts: int  # int64 [token][choice]
    shares: int  # float32 [token][choice]
    slots: int  # int64 [token][choice]
    blocks: int  # int64 count, then that many [expert, first slot, rows]


@dataclass(frozen=True)
class Section:
    """The graph, or with `redoes` its guard's. Tasks of one phase do not depend on one another."""

    phases: tuple[tuple[Tasks, ...], ...]
    buffers: dict[Value, Buffer]
    tables: dict[Route, RouteTables]
    redoes: bool

    @property
    def matmul_tasks(self) -> list[MatMulTasks]:
        return [tasks for phase in self.phases for tasks in phase if isinstance(tasks, MatMulTasks)]

    def first_operand(self, route: Route) -> PackedOperand | None:
        """The operand whose knobs cut the experts' rows into blocks."""
        return next(
            (tasks.source for tasks in self.matmul_tasks if tasks.stage.matmuls[0].route is route), None
        )


@dataclass(frozen=True)
class Program:
    target: Target
    capacity: int  # the most tokens in a chunk
    sections: tuple[Section, ...]
    operands: tuple[PackedOperand, ...]
    matrices: tuple[tuple[Weight, MatrixPlace], ...]
    vectors: dict[Weight, VectorPlace]
    weight_bytes: int
    cold_weight_bytes: int
    risks_offset: int  # float32 for each token, and after them the int64 numbers of those to redo
    spare_bytes: int
    shared_scratch: int
    thread_scratch: int

    @property
    def places(self) -> list[tuple[Weight, Place]]:
        return [*self.matrices, *self.vectors.items()]

    @property
    def list_offset(self) -> int:
        return self.risks_offset + 4 * GUARDED_TOKENS

    def readers(self, operand: PackedOperand) -> list[MatMulTasks]:
        return [
            tasks for section in self.sections for tasks in section.matmul_tasks if tasks.source is operand
        ]


def settings_words(operands: int) -> int:
    """Of one range."""
    return len(RangeSetting) + operands * len(Knob)


def job_bytes(operands: int) -> int:
    return (JobField.SETTINGS + settings_words(operands)) * WORD
