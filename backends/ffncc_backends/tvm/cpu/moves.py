"""Lists the changes of schedule that the tuner tries on a CPU kernel, likeliest first."""

from collections.abc import Iterator, Sequence

from ffncc.backend import Schedule
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.forms import fits_registers
from ffncc_backends.tvm.cpu.program import Order, PackedOperand, Program
from ffncc_backends.tvm.cpu.schedule import FEW_TOKENS, allowed_values, is_valid, knobs_of

_TILES_TRIED = 4
Move = dict[str, int]


def _tuned_operands(program: Program) -> list[PackedOperand]:
    """Returns the operands that every token uses. Those of the guard's exact graph keep their defaults."""
    return list(dict.fromkeys(tasks.source for tasks in program.sections[0].matmul_tasks))


def _sizes(program: Program, tokens: int) -> list[int]:
    return [n for n in (48, 64, 96, 128, 192, 256, 512, 1024) if n < 2 * tokens and n <= program.capacity]


def _values(program: Program, operand: PackedOperand, tokens: int) -> dict[str, list[int]]:
    depths = (256, 512, 1024, 2048, 4096) if tokens > FEW_TOKENS else ()
    wanted: dict[str, Sequence[int]] = {
        "tile_rows": range(2, min(tokens, 14) + 1),
        "tile_vectors": range(1, p.MAX_VECTORS + 1),
        "unroll": (2, 4, 8, 16),
        "packed": (0, 1) if tokens > 1 else (),
        "prefetch": (0, 1, 2, 4),
        "distance": (0, 256, 512, 1024, 2048),
        "hint": (0, 2, 3),
        "block_rows": _sizes(program, tokens),
        "block_depth": [depth for depth in depths if depth < 2 * operand.depth],
        "tasks_per_thread": (1, 2, 4, 8),
        "band": (4, 8, 12, 24, 48, 4096),
        "order": list(map(int, Order)),
    }
    allowed = allowed_values(program, operand)
    return {name: [value for value in wanted[name] if value in allowed[name]] for name in allowed}


def choices(program: Program, schedule: Schedule, tokens: int, threads: int) -> dict[str, Sequence[int]]:
    wanted: dict[str, Sequence[int]] = {"threads": [1, max(1, threads // 2), threads]}
    wanted["chunk_tokens"] = _sizes(program, tokens)
    for operand in _tuned_operands(program):
        wanted |= {
            f"{operand.number}.{name}": each for name, each in _values(program, operand, tokens).items()
        }
    return {name: sorted({*wanted.get(name, ()), value}) for name, value in schedule.items()}


def _tiles(program: Program, operand: PackedOperand, tokens: int) -> list[Move]:
    """Returns the tile shapes that fit in registers and do the most multiply-adds for each load."""
    values = _values(program, operand, tokens)
    shapes = [
        (rows, vectors)
        for rows in values["tile_rows"] or [1]
        for vectors in values["tile_vectors"]
        if fits_registers(program.target, operand.form, rows, vectors)
        and (rows >= min(tokens, 14) or not fits_registers(program.target, operand.form, rows + 1, vectors))
    ]
    shapes.sort(key=lambda shape: (shape[0] + shape[1]) / (shape[0] * shape[1]))
    return [{"tile_rows": rows, "tile_vectors": vectors} for rows, vectors in shapes[:_TILES_TRIED]]


def _operand_moves(
    program: Program, operand: PackedOperand, schedule: Schedule, tokens: int, l2_bytes: int
) -> Iterator[tuple[int, Move]]:
    """Yields one operand's moves, each with a rank: higher for long moves and kinds that seldom pay."""
    values, present = _values(program, operand, tokens), vars(knobs_of(schedule, operand))
    yield from enumerate(_tiles(program, operand, tokens))
    yield 0, {"order": int(Order.ROWS), "band": 12}
    yield 0, {"order": int(Order.PANELS), "band": 12, "prefetch": max(1, present["prefetch"]), "distance": 0}
    if tokens <= FEW_TOKENS:
        yield 0, {"order": int(Order.STREAMS), "band": 4096, "prefetch": 0, "distance": 512}
    ranks = dict.fromkeys(["tasks_per_thread", "prefetch", "block_rows", "block_depth"], 0)
    ranks |= {"band": 1, "unroll": 1, "packed": 2}
    ranks |= {"distance": 0, "hint": 1} if tokens <= FEW_TOKENS else {"distance": 3, "hint": 4}
    term_bytes = operand.form.operand.bits // 8 * operand.form.input_pieces
    for name, rank in ranks.items():
        ordered = sorted({*values[name], present[name]})
        for place, value in enumerate(ordered):
            moved = present | {name: value}
            block_terms = min(tokens, moved["block_rows"]) * min(operand.depth, moved["block_depth"])
            too_large = "block" in name and block_terms * term_bytes > 4 * l2_bytes
            if not too_large and (name != "hint" or present["distance"]):
                yield rank + abs(place - ordered.index(present[name])) - 1, {name: value}


def moves(program: Program, schedule: Schedule, tokens: int, threads: int, l2_bytes: int) -> list[Move]:
    """Returns all moves. Each is first made to all matmuls at once, which shows a small gain sooner."""
    operands = _tuned_operands(program)
    ranked: list[tuple[int, Move]] = [(1, {"threads": count}) for count in (threads, max(1, threads // 2), 1)]
    ranked += [(1 + (n < 128), {"chunk_tokens": n}) for n in _sizes(program, tokens) if n <= tokens]
    shared: dict[tuple[tuple[str, int], ...], tuple[int, Move]] = {}
    for operand in operands:
        for rank, move in _operand_moves(program, operand, schedule, tokens, l2_bytes):
            own = {f"{operand.number}.{name}": value for name, value in move.items()}
            if own.items() - schedule.items() and is_valid(program, {**schedule, **own}, [operand]):
                ranked.append((rank + 2, own))
                shared.setdefault(tuple(move.items()), (rank, {}))[1].update(own)
    return [move for _, move in sorted([*shared.values(), *ranked], key=lambda pair: pair[0])]
