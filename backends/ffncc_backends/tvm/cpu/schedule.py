"""Makes default schedules from the cache and register sizes, and checks and encodes any schedule.

A schedule has `threads` and `chunk_tokens`, and for operand N the knobs `N.tile_rows` and so on.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ffncc.backend import Schedule
from ffncc.ir.numbers import Int8
from ffncc.runtime.abi import LINE
from ffncc.support.integers import ceil_div, round_up
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.forms import AMX_ROWS, AMX_VECTORS, FMA, MatMulForm, TileShape, fits_registers
from ffncc_backends.tvm.cpu.program import Knob, Order, PackedOperand, Program

ALL_THREADS = 1 << 16
FEW_TOKENS = 16  # Up to here a kernel waits for memory.
_L2_SHARE = 0.7  # The rest is for sums and outputs on their way through.

# Handing work to another thread costs a few microseconds. It pays for this many multiplications, of
# which an elementwise value counts as ten, or for this many bytes of weights that come from memory.
_WORK_WORTH_A_THREAD = 400_000
_BYTES_WORTH_A_THREAD = 256 << 10


@dataclass(frozen=True)
class Knobs:
    """The schedule of one operand and its matmuls. The first seven are compiled into the tile."""

    tile_rows: int
    tile_vectors: int
    unroll: int
    packed: int
    prefetch: int
    distance: int
    hint: int
    block_rows: int
    block_depth: int
    tasks_per_thread: int
    band: int  # strips whose sums are finished together
    order: int

    @property
    def shape(self) -> TileShape:
        knobs = (*dataclasses.astuple(self)[:6], self.hint if self.distance else 0)
        return TileShape(*knobs)


KNOBS = [field.name for field in dataclasses.fields(Knobs)]


def knobs_of(schedule: Schedule, operand: PackedOperand) -> Knobs:
    return Knobs(*(schedule[f"{operand.number}.{name}"] for name in KNOBS))


def wants_many_rows(program: Program) -> bool:
    """Whether it has experts or runs on AMX, where few rows at a time would wait for the weights."""
    return bool(program.sections[0].tables) or any(operand.form.amx for operand in program.operands)


def default_schedule(program: Program, l2_bytes: int, cores: int, tokens: int) -> dict[str, int]:
    section = program.sections[0]
    work = sum(
        matmul.flops_per_token // 2 for tasks in section.matmul_tasks for matmul in tasks.stage.matmuls
    )
    rows = (tasks for phase in section.phases for tasks in phase if isinstance(tasks, p.RowTasks))
    work += 10 * sum(
        member.width for tasks in rows for stage in tasks.stages for member in (stage.root, *stage.members)
    )
    threads = max(1, tokens * work // _WORK_WORTH_A_THREAD, program.weight_bytes // _BYTES_WORTH_A_THREAD)
    # Short chunks keep values in cache from one phase to the next.
    chunk = program.capacity if wants_many_rows(program) else min(program.capacity, max(256, 128 * cores))
    schedule = {"threads": min(ALL_THREADS, threads), "chunk_tokens": chunk}
    for operand in program.operands:
        knobs = _default_knobs(program, operand, l2_bytes, tokens)
        schedule |= {f"{operand.number}.{name}": value for name, value in dataclasses.asdict(knobs).items()}
    return schedule


def _is_routed(program: Program, operand: PackedOperand) -> bool:
    return program.readers(operand)[0].stage.matmuls[0].route is not None


def _least_unroll(form: MatMulForm) -> int:
    return Int8.SPAN // 4 if form.short_sums else max(1, form.stored.run // form.operand.terms)


def _default_tile(program: Program, form: MatMulForm, tokens: int) -> tuple[int, int]:
    if form.amx:
        return AMX_ROWS, AMX_VECTORS
    target = program.target
    vectors = 4 if tokens == 1 else target.tile_vectors
    # AVX2's 4 × 3 loads less for each multiply-add than 6 × 2, but leaves no register to convert weights in.
    few_tokens = FEW_TOKENS if form.converts_weights else 1
    if target.lanes == 8 and form.instruction == FMA and tokens > few_tokens:
        vectors = 3
    rows = max(n for n in range(1, target.tile_rows + 1) if fits_registers(target, form, n, vectors))
    return min(tokens, rows), vectors


def _default_knobs(program: Program, operand: PackedOperand, l2_bytes: int, tokens: int) -> Knobs:
    form, lanes, routed = operand.form, program.target.lanes, _is_routed(program, operand)
    tile_rows, vectors = _default_tile(program, form, tokens)
    # Weights must arrive faster than they are used. With one AMX product each, that takes more tokens.
    # An expert's share of the tokens varies, and a second block would read its weights again.
    rows = min(256 if routed or form.time < 0.3 else 128, program.capacity)
    staged = form.operand.bits * form.weight_pieces * form.converts_weights
    # What each term of a block keeps in cache: its inputs, and this panel's and the next one's weights.
    term_bits = min(rows, tokens) * form.operand.bits * form.input_pieces
    term_bits += vectors * lanes * (2 * form.stored.bits + staged)
    depth = round(_L2_SHARE * l2_bytes * 8 / term_bits / 256) * 256
    unroll = max(4, _least_unroll(form))
    turn_lines = ceil_div(form.chunk_bytes(lanes) * unroll // 16, LINE)
    streams = tokens == 1 and not form.amx
    return Knobs(
        tile_rows=tile_rows,
        tile_vectors=vectors,
        unroll=unroll,
        packed=int(not routed and not streams),
        prefetch=0 if streams else turn_lines if tokens <= FEW_TOKENS or routed else 1,
        distance=512 if streams else 0,
        hint=3,
        block_rows=rows,
        # Vector units are slow enough for inputs to come from L3, which costs less than more blocks do.
        block_depth=min(max(depth, 256 if form.amx else 1024), p.MAX_BLOCK_DEPTH),
        tasks_per_thread=1 if tokens <= FEW_TOKENS else 2,
        band=4096 if streams else vectors if form.amx else 12,
        order=int(Order.STREAMS if streams else Order.PANELS),
    )


def allowed_values(program: Program, operand: PackedOperand) -> dict[str, Sequence[int]]:
    """Returns each knob's values with which the generated code stays inside its memory."""
    form = operand.form
    strips = math.gcd(*(tasks.matrix.strips * tasks.matrix.members for tasks in program.readers(operand)))
    vectors = [n for n in range(1, p.MAX_VECTORS + 1) if strips % n == 0 or n == p.OVERHANGING_VECTORS]
    return {
        "tile_rows": [AMX_ROWS] if form.amx else range(1, 15),
        "tile_vectors": [AMX_VECTORS] if form.amx else vectors,
        "unroll": [unroll for unroll in (1, 2, 4, 8, 16) if unroll >= _least_unroll(form)],
        "packed": [0] if _is_routed(program, operand) else [0, 1],
        "prefetch": range(17),
        "distance": range(0, 8193, LINE),
        "hint": [0, 2, 3],
        "block_rows": range(1, p.MAX_BLOCK_ROWS + 1),
        "block_depth": range(64, p.MAX_BLOCK_DEPTH + 1),
        "tasks_per_thread": range(1, 65),
        "band": range(1, 4097),
        "order": list(Order),
    }


def is_valid(program: Program, schedule: Schedule, operands: Sequence[PackedOperand] = ()) -> bool:
    """Whether a schedule can run with no tile spilling its sums, for `operands` or by default for all."""
    if not (1 <= schedule["threads"] <= ALL_THREADS and 1 <= schedule["chunk_tokens"] <= program.capacity):
        return False
    for operand in operands or program.operands:
        knobs = knobs_of(schedule, operand)
        allowed = allowed_values(program, operand)
        fits = operand.form.amx or fits_registers(
            program.target, operand.form, knobs.tile_rows, knobs.tile_vectors
        )
        if not fits or any(value not in allowed[name] for name, value in vars(knobs).items()):
            return False
    return True


def encode(
    program: Program, schedule: Schedule, tile_at: Callable[[MatMulForm, TileShape], int]
) -> list[int]:
    """Returns a schedule as the words that the generated code reads."""
    row = [schedule["threads"], schedule["chunk_tokens"]]
    for operand in program.operands:
        knobs, unit = knobs_of(schedule, operand), 1
        for tasks in program.readers(operand):
            buffer = next(s.buffers[tasks.stage.writes] for s in program.sections if tasks in s.matmul_tasks)
            span = p.span_of(buffer, program.target.lanes) // program.target.lanes * tasks.matrix.members
            # Skipping zeros needs wider units, which would share many tokens' work less evenly.
            skips = tasks.skips_zeros and knobs.tile_rows == 1
            unit = math.lcm(unit, knobs.tile_vectors, span, p.STRIPS_MULTIPLE if skips else 1)
        tile, band = tile_at(operand.form, knobs.shape), round_up(knobs.band, unit)
        values = vars(knobs) | {"tile": tile, "unit": unit, "band": band}
        row += [values[knob.name.lower()] for knob in Knob]
    return row
