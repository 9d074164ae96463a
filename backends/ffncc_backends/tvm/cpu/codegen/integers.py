"""Emits code that computes, rotates and rounds one row of an integer operand, while it stays in L1."""

import functools
from collections.abc import Callable

from ffncc import ir
from ffncc.ir.numbers import LEAST_STEP, Int8, Int16
from ffncc.ir.rotation import LEAST_SIZE
from ffncc.runtime.abi import LINE
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu.codegen.context import RowIndex, TaskContext
from ffncc_backends.tvm.cpu.codegen.rows import RowValues
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, div, intrinsic, let, steps
from ffncc_backends.tvm.cpu.codegen.vectors import ROUNDER, Vectors
from ffncc_backends.tvm.cpu.program import PackedOperand
from ffncc_backends.tvm.stages import Stage

_SHORT_STAGE = 6  # nodes


def pack_integers(context: TaskContext, stage: Stage, operand: PackedOperand, row: RowIndex) -> None:
    assert isinstance(stage.root, ir.Quantize)
    v, module, buffer = context.vectors, context.module, let(context.spare)
    rotation = stage.root.x if isinstance(stage.root.x, ir.Rotate) else None
    source, size = (rotation.x, rotation.size) if rotation else (stage.root.x, 1)
    values = RowValues(context, stage, row, v.lanes)
    filled, width = round_up(source.width, v.lanes), round_up(operand.depth, LEAST_SIZE)

    def computed(column: Expr) -> Expr:
        return let(values.masked(values(source, column), column, source.width, v.constant(0)))

    def stored(column: Expr) -> Expr:
        return module.load(v.floats, buffer, column * 4)

    # The first pass over a row computes it, unless that would need padding or make the code long.
    read = computed
    if source.width < width or len(stage.members) > _SHORT_STAGE or not rotation:
        with steps(0, filled, v.lanes) as column:
            module.store(computed(column), buffer, column * 4)
        with steps(filled, width, v.lanes) as column:
            module.store(v.constant(0), buffer, column * 4)
        read = stored
    if size > LEAST_SIZE:
        with steps(0, width, size) as run, steps(run, run + LEAST_SIZE, v.lanes) as column:
            _transform(
                v, read, buffer, [let(column + at) for at in range(0, size, LEAST_SIZE)], within_lanes=True
            )
        read = stored

    def run_at(column: Expr) -> list[Expr]:
        columns = [let(column + at) for at in range(0, LEAST_SIZE, v.lanes)]
        if rotation:
            return _transform(v, read, buffer, columns, within_lanes=size == LEAST_SIZE)
        return list(map(read, columns))

    step, squares = _measure(v, operand, width, run_at)
    index = row.index(stage.root.route)
    total = _round(context, operand, index, buffer, v.splat(let(T.float32(1) / step)))
    header = context.header_address(operand, index)
    for place, field in enumerate((step, total * T.int32(-operand.form.zero), squares)):
        module.store(field, header, 4 * place)


def _swapped(v: Vectors, x: Expr, distance: int) -> Expr:
    return let(T.Shuffle([x], [lane ^ distance for lane in range(v.lanes)]))


def _within_lanes(v: Vectors, x: Expr) -> Expr:
    """Applies the steps of the Hadamard transform that pair lanes of one vector."""
    for distance in (1 << power for power in range(v.lanes.bit_length() - 1)):
        signs = v.joined([T.float32(-1 if lane & distance else 1) for lane in range(v.lanes)])
        x = v.fma(x, signs, _swapped(v, x, distance))
    return x


def _transform(
    v: Vectors, read: Callable[[Expr], Expr], buffer: Expr, columns: list[Expr], within_lanes: bool
) -> list[Expr]:
    """Applies the Hadamard steps that pair the vectors at `columns`, and writes them to `buffer`."""
    parts, count = list(map(read, columns)), len(columns)
    for distance in (1 << power for power in range(count.bit_length() - 1)):
        parts = [
            let(parts[place ^ distance] - part if place & distance else part + parts[place ^ distance])
            for place, part in enumerate(parts)
        ]
    parts = [_within_lanes(v, part) for part in parts] if within_lanes else parts
    for column, part in zip(columns, parts, strict=True):
        v.module.store(part, buffer, column * 4)
    return parts


def _tree(parts: list[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while len(parts) > 1:
        parts = [let(combine(a, b)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _measure(
    v: Vectors, operand: PackedOperand, width: int, run_at: Callable[[Expr], list[Expr]]
) -> tuple[Expr, Expr]:
    """Returns the row's step, as its number type's `input_steps` defines it, and its sum of squares."""
    bytewise = isinstance(operand.form.operand, Int8)
    total, pair, lane = (Variable(v.constant(0)) for _ in range(3))
    with steps(0, width, LEAST_SIZE) as column:
        squares = [let(x * x) for x in run_at(column)]
        if bytewise:
            pairs, count = [let(square + _swapped(v, square, 1)) for square in squares], Int8.SPAN // v.lanes
            pair.set(T.Max(_tree(pairs, T.Max), pair.get()))
            squares = [_tree(pairs[first : first + count], T.Add) for first in range(0, len(pairs), count)]
            distances = [distance for distance in (4, 8) if distance < v.lanes]
            lanes = [functools.reduce(lambda x, d: let(x + _swapped(v, x, d)), distances, s) for s in squares]
            lane.set(T.Max(_tree(lanes, T.Max), lane.get()))
        total.add(_tree(squares, T.Add))
    energy = let(v.across(total.get(), T.Add) * T.float32(0.5 if bytewise else 1))
    if bytewise:
        limits = (pair.get() * v.constant(Int8.PAIR_NORM**-2), lane.get() * v.constant(Int8.LANE_NORM**-2))
        square = v.across(T.Max(*limits), T.Max)
    else:
        square = energy * T.float32(Int16.input_norm(operand.depth) ** -2)
    step = T.Max(T.float32(LEAST_STEP), intrinsic("float32", "sqrt", square))
    # A NaN or an infinity anywhere in the row makes the step NaN.
    return let(step + T.Mul(energy, T.float32(0))), energy


def _round(context: TaskContext, operand: PackedOperand, index: Expr, buffer: Expr, inverse: Expr) -> Expr:
    """Writes the integers, and gives their sum where the form needs that."""
    v, module, form = context.vectors, context.module, operand.form
    lines, total = context.lines(operand, index), Variable(v.integer(0))
    terms, bits = 32 * 8 // form.operand.bits, form.operand.bits  # in half a line
    with steps(0, operand.depth, form.chunk) as column:
        line = let(lines.first + div(column, form.chunk) * lines.stride)
        for half in (0, 1):
            places = ((column + half * terms + lane) * 4 for lane in range(0, terms, v.lanes))
            # The sum's low bits are the integer, in two's complement.
            parts = [
                let(v.bits(v.fma(module.load(v.floats, buffer, at), inverse, v.constant(ROUNDER))))
                for at in places
            ]
            integers = let(T.Cast(f"int{bits}x{terms}", T.Shuffle(parts, list(range(terms)))))
            module.store(integers, line, 32 * half)
            if form.short_sums:
                module.store(_span_start(v, integers, form.zero), line, LINE + 4 * half)
            elif form.zero:
                total.add(_tree([let(part - v.bits(v.constant(ROUNDER))) for part in parts], T.Add))
    return v.across(total.get(), T.Add)


def _span_start(v: Vectors, integers: Expr, zero: int) -> Expr:
    """Returns the initial values of a span's two 16-bit sums, which cancel the weights' zero point."""
    sums = intrinsic("int16x16", "x86.avx2.pmadd.ub.sw", T.Broadcast(T.int8(zero), 32), integers)
    for lanes in (8, 4, 2):
        sums = let(T.Shuffle([sums], list(range(lanes))) + T.Shuffle([sums], list(range(lanes, 2 * lanes))))
    return T.reinterpret("int32", T.Sub(T.Broadcast(T.int16(0), 2), sums))
