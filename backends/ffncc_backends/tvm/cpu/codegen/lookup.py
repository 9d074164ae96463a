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
        self.v, self.code, self.start = v, code, let(table + index * code.row_bytes)
        self.scale = None
        if code.scales_offset is not None:
            self.scale = v.splat(v.module.load("float32", table + code.scales_offset, index * 4))

    def __call__(self, column: Expr) -> Expr:
        v, number = self.v, NUMBERS[self.code.number]

        def load(kind: str, size: int) -> Expr:
            return v.module.load(f"{kind}x{v.lanes}", self.start, column * size)

        if number.name in ("bfloat16", "float16"):
            bits = let(T.Cast(v.ints, load("uint16", 2)))
            return v.from_bits(
                bits << v.integer(16) if number.name == "bfloat16" else v.widened_float16(bits)
            )
        if number.bits == 12:
            stored = T.Cast(v.ints, load("int8", 1)) << v.integer(4) | self._low_bits(column)
        else:
            stored = load(number.dtype.name, number.dtype.itemsize)
        return stored if self.scale is None else let(T.Cast(v.floats, stored) * self.scale)

    def _low_bits(self, column: Expr) -> Expr:
        v = self.v
        pairs = v.module.load(f"uint8x{v.lanes // 2}", self.start + self.code.width, column >> 1)
        each = T.Cast(v.ints, T.Shuffle([pairs, pairs], [lane // 2 for lane in range(v.lanes)]))
        return each >> v.joined([T.int32(lane % 2 * 4) for lane in range(v.lanes)]) & v.integer(15)
