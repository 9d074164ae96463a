"""The data that describes how the CPU runs a block: phases of tasks, over a chunk of tokens at a time."""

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

# A thread's own scratch holds a task's sums, converted weights, and spare bytes. The first two
# bound the schedules: a task never has more sums, and a block is never deeper.
MAX_BLOCK_ROWS, MAX_BLOCK_DEPTH, MAX_VECTORS = 1024, 4096, 8
SUMS_BYTES = 4 << 20
STAGING_BYTES = (MAX_BLOCK_DEPTH + 64) * 64 * MAX_VECTORS
STRIPS_MULTIPLE = 4  # Matrices are padded to this, so tiles of 1, 2 and 4 vectors fit any.
OVERHANGING_VECTORS = 3  # A tile of so many fits too: it reads past the end, and those sums are ignored.
HEADER_BYTES = 16  # An integer row's float32 step, its int32 correction, and its float32 sum of squares.


class RangeSetting(IntEnum):
    """Indexes the settings of one token range. The `Knob` words of each operand follow them."""

    THREADS = 0
    CHUNK_TOKENS = 1


class Knob(IntEnum):
    """Indexes the settings of one operand, and of the matmuls that read it."""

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
    """The order in which a band's tiles are computed."""

    PANELS = 0  # All rows pass one panel of weights, which stays in L1.
    ROWS = 1  # One tile's inputs stay in L1, and pass all panels.
    STREAMS = 2  # As ROWS, but a tile's strips lie far apart, and each goes on where the last ended.


class JobField(IntEnum):
    """Indexes the words of one launch, at the start of the scratch. Each counter has its own cache line."""

    BLOCK = 0
    PORTS = 1
    FIRST = 2  # token
    TOKENS = 3
    SECTION = 4
    THREADS = 5
    JOINED = 16
    CLAIMED = 32
    FINISHED = 48
    SETTINGS = 64


@dataclass(frozen=True)
class RowBuffer:
    """A buffer of float32 rows, `stride` bytes apart. For a port, `offset` is the port's number.

    Rows in scratch are padded to whole lines. A value that never leaves its thread has one row, its own.
    """

    memory: Literal["port", "scratch", "thread", "risk"]
    stride: int
    offset: int = 0


@dataclass(frozen=True)
class PackedOperand:
    """A matmul's input in scratch, as [row tile][chunk][piece][row in the tile][line], or row by row.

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


def span_of(buffer: Buffer, lanes: int) -> int:
    """Returns how many columns of a row must be written together."""
    return lanes if isinstance(buffer, RowBuffer) else buffer.form.chunk


@dataclass(frozen=True)
class RowTasks:
    """Tasks that each take a few rows through all of `stages`, one row at a time."""

    stages: tuple[Stage, ...]
    route: Route | None


@dataclass(frozen=True)
class MatMulTasks:
    """Tasks that multiply, and compute the stage's epilogue while the products are in cache."""

    stage: Stage
    source: PackedOperand
    matrix: MatrixPlace
    skips_zeros: bool


@dataclass(frozen=True)
class SortTask:
    """The task that groups the pairs of token and expert by expert."""

    route: Route


Tasks = RowTasks | MatMulTasks | SortTask


@dataclass(frozen=True)
class RouteTables:
    """The scratch offsets of a route's tables. A slot is a dispatched row; an expert's are consecutive."""

    experts: int  # int64 [token][choice]
    shares: int  # float32 [token][choice]
    slots: int  # int64 [token][choice]
    blocks: int  # int64 count, then that many [expert, first slot, rows]


@dataclass(frozen=True)
class Section:
    """The phases of the graph or, with `redoes`, of its guard's exact graph."""

    phases: tuple[tuple[Tasks, ...], ...]  # The tasks of one phase are independent.
    buffers: dict[Value, Buffer]
    tables: dict[Route, RouteTables]
    redoes: bool

    @property
    def matmul_tasks(self) -> list[MatMulTasks]:
        return [tasks for phase in self.phases for tasks in phase if isinstance(tasks, MatMulTasks)]

    def first_operand(self, route: Route) -> PackedOperand | None:
        """Returns the operand whose knobs cut the experts' rows into blocks."""
        return next(
            (tasks.source for tasks in self.matmul_tasks if tasks.stage.matmuls[0].route is route), None
        )


@dataclass(frozen=True)
class Program:
    """A lowered graph: its sections, and the layout of its weights and scratch memory."""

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
    """Returns the number of setting words for one token range."""
    return len(RangeSetting) + operands * len(Knob)


def job_bytes(operands: int) -> int:
    return (JobField.SETTINGS + settings_words(operands)) * WORD
