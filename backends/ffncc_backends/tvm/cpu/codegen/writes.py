"""Emits code that computes a stage's row and writes it to a row buffer or to the next matmul's operand."""

import math

from ffncc import ir
from ffncc.ir.fused import members_of
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu.codegen.context import RowIndex, TaskContext
from ffncc_backends.tvm.cpu.codegen.integers import pack_integers
from ffncc_backends.tvm.cpu.codegen.routing import choose_experts
from ffncc_backends.tvm.cpu.codegen.rows import ProductReader, RowValues
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, div, let, minimum, steps
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm
from ffncc_backends.tvm.cpu.program import PackedOperand, RowBuffer, span_of
from ffncc_backends.tvm.stages import Stage


def run_row_stage(context: TaskContext, stage: Stage, row: RowIndex) -> None:
    root, v = members_of(stage.root)[-1] if stage.nodes else None, context.vectors
    if isinstance(root, ir.Route):
        return choose_experts(context, root, row.token)
    buffer = context.section.buffers[stage.writes]
    if isinstance(buffer, PackedOperand) and buffer.form.integer:
        return pack_integers(context, stage, buffer, row)
    if not isinstance(root, ir.Concat | ir.Reduce | ir.Noise):
        return write_columns(context, stage, row, 0, round_up(stage.root.width, span_of(buffer, v.lanes)))
    assert isinstance(buffer, RowBuffer)
    values, address = (
        RowValues(context, stage, row, v.lanes),
        context.row_address(buffer, row.index(root.route)),
    )
    if isinstance(root, ir.Concat):
        for part in root.parts:
            with steps(0, part.width, v.lanes) as column:
                v.store_row(values(part, column), address, column, part.width)
            address = let(address + 4 * part.width)
    elif isinstance(root, ir.Reduce):
        start, combine = (0, T.Add) if root.kind == "sum" else (-math.inf, v.maximum)
        total = values.fold(root.x.width, lambda column: values(root.x, column), v.constant(start), combine)
        context.module.store(total, address)
    else:
        context.module.store(_noise(context, stage, root, row), address)
    return None


def _noise(context: TaskContext, stage: Stage, node: ir.Noise, row: RowIndex) -> Expr:
    operand, load = context.section.buffers[stage.operand] if stage.operand else None, context.module.load
    assert isinstance(operand, PackedOperand)
    header = context.header_address(operand, row.index(node.route))
    ratio = load("float32", context.vector_address(node.ratio), row.expert * 4 if node.route else 0)
    step = load("float32", header)
    return step * step * T.float32(1 / 12) + ratio * load("float32", header, 8)


def write_columns(
    context: TaskContext,
    stage: Stage,
    row: RowIndex,
    start: Expr,
    stop: Expr,
    product: ProductReader | None = None,
) -> None:
    """Computes and writes columns `start` to `stop`. `start` is a multiple of the buffer's span."""
    root, buffer, v = stage.root, context.section.buffers[stage.writes], context.vectors
    span, index = span_of(buffer, v.lanes), row.index(root.route)
    values = RowValues(context, stage, row, span, product)
    rounding = root if isinstance(root, ir.Quantize) and stage.nodes else None
    stop = minimum(stop, round_up(root.width, span))

    def value(column: Expr) -> Expr:
        return values.rounded(rounding, column) if rounding else values(root, column)

    if isinstance(buffer, RowBuffer):
        address = context.row_address(buffer, index)
        with steps(start, stop, span) as column:
            if root.width == 1:
                context.module.store(T.Shuffle([value(column)], [0]), address)
            elif buffer.memory == "port":
                v.store_row(value(column), address, column, root.width)
            else:
                context.module.store(value(column), address, column * 4)
        return
    lines, form = context.lines(buffer, index), buffer.form
    with steps(start, stop, span) as first:
        line = let(lines.first + div(first, span) * form.input_pieces * lines.stride)
        if form.operand.name == "float32":
            with steps(first, first + span, v.lanes) as column:
                masked = values.masked(value(column), column, root.width, v.constant(0))
                context.module.store(masked, line, (column - first) * 4)
        else:
            columns = [let(first + half * v.lanes) for half in (0, 1)]
            x = rounding.x if rounding else root  # Splitting it into pieces does the rounding.
            halves = [values.masked(values(x, at), at, root.width, v.constant(0)) for at in columns]
            _write_bfloat16_pieces(v, form, halves, line, lines.stride)


def _write_bfloat16_pieces(v: Vectors, form: MatMulForm, halves: list[Expr], line: Expr, step: Expr) -> None:
    """Splits two vectors into bfloat16 pieces, and writes one line for each piece, `step` bytes apart."""
    rests = [let(half * v.constant(form.input_gain)) for half in halves]
    for piece in range(form.input_pieces - 1):
        leads = list(map(v.leading_bfloat16 if form.input_pieces == 3 else v.nearest_bfloat16, rests))
        v.module.store(v.two_bfloat16(*leads), line, piece * step)
        # An infinity leaves nothing over, though subtracting it from itself gives NaN.
        pairs = zip(rests, leads, strict=True)
        rests = [let(T.Select(T.EQ(rest, lead), v.constant(0), rest - lead)) for rest, lead in pairs]
    v.module.store(v.two_bfloat16(*rests), line, (form.input_pieces - 1) * step)
