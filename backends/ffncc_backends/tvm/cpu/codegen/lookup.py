"""Emits the steps that make a model's first rows: lookups in a table, and each token's position."""

from ffncc.ir.numbers import NUMBERS
from ffncc.runtime.abi import BlockField
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.texts import Texts
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    equal,
    let,
    loop,
    maximum,
    minimum,
    select,
    steps,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.model_program import GroupField, LookupCode, TableCode


def emit_positions(target: Target) -> Module:
    module = Module()
    with module.function("ffncc_run", 5) as [_, ports, *_]:
        output = module.word(ports, 0)
        with Texts(module, ports).each() as text, loop(text.count) as token:
            module.store(T.Cast("float32", text.known + token), output, (text.first + token) * 4)
    return module


def emit_lookup(target: Target, code: LookupCode) -> Module:
    module = Module()
    v, width = Vectors(module, target), code.table.width
    with module.function("ffncc_run", 5) as [block, ports, *_]:
        texts, table, output = (
            Texts(module, ports),
            module.word(block, BlockField.COLD_WEIGHTS if code.table.cold else BlockField.WEIGHTS),
            module.word(ports, 0),
        )
        with texts.each() as text:
            position = Variable(text.known)
            with steps(text.first, text.first + text.count, 1) as row:
                # Callers refuse an id outside the table. Should one not, nothing outside is read.
                index = minimum(
                    maximum(code.first_row + _index(code, texts, row, position), 0), code.table.rows - 1
                )
                entry, to = TableRow(v, code.table, table, index), let(output + row * (4 * width))
                with steps(0, width, v.lanes) as column:
                    v.store_row(entry(column), to, column, width)
    return module


def _index(code: LookupCode, texts: Texts, row: Expr, position: Variable) -> Expr:
    if code.by != "position":
        return texts.token(GroupField.IDS if code.by == "id" else GroupField.TYPES, row)
    counted = (
        1
        if code.padding_id is None
        else select(equal(texts.token(GroupField.IDS, row), code.padding_id), 0, 1)
    )
    position.add(counted)
    return position.get() * counted - 1


class TableRow:
    """Reads one row of a table as float32, a vector at a time. Lanes past its width hold anything."""

    def __init__(self, v: Vectors, code: TableCode, table: Expr, index: Expr) -> None:
        self.v, self.dtype, self.size = v, code.dtype, NUMBERS[code.dtype].bits // 8
        self.start = let(table + index * (code.width * self.size))
        scaled = code.scales_offset is not None
        self.scale = (
            v.splat(v.module.load("float32", table + code.scales_offset, index * 4)) if scaled else None
        )

    def __call__(self, column: Expr) -> Expr:
        v, halves = self.v, self.dtype in ("bfloat16", "float16")
        stored = v.module.load(
            f"{'uint16' if halves else self.dtype}x{v.lanes}", self.start, column * self.size
        )
        if halves:
            bits = let(T.Cast(v.ints, stored))
            return v.from_bits(bits << v.integer(16) if self.dtype == "bfloat16" else v.widened_float16(bits))
        return stored if self.scale is None else let(T.Cast(v.floats, stored) * self.scale)
