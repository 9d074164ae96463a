"""Finds buffers, weights and settings for the code of a task."""

from dataclasses import dataclass
from typing import NamedTuple

from ffncc.ir import Route, Weight
from ffncc.ir.packing import Place
from ffncc.runtime.abi import BlockField
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.codegen.tir import Expr, Module, div, let, mod, select
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.program import (
    JobField,
    Knob,
    PackedOperand,
    Program,
    RangeSetting,
    RowBuffer,
    Section,
)


@dataclass(frozen=True)
class RowIndex:
    """The position of a row. `token` counts within the chunk; `slot` and `expert` are for dispatched rows."""

    token: Expr
    slot: Expr = None
    expert: Expr = None

    def index(self, route: Route | None) -> Expr:
        return self.slot if route else self.token


class LineLayout(NamedTuple):
    """The address of the first cache line of an operand's row, and the distance between its lines."""

    first: Expr
    stride: Expr


@dataclass
class TaskContext:
    """Computes the addresses and settings that one task's code reads."""

    module: Module
    program: Program
    section: Section
    job: Expr  # the address of the job's fields, which start the shared scratch
    own: Expr  # the address of this thread's scratch
    first: Expr  # The task works within a chunk of `count` tokens from token `first`.
    count: Expr

    def __post_init__(self) -> None:
        self.vectors = Vectors(self.module, self.program.target)
        self.sums, self.staging = self.own, self.own + p.SUMS_BYTES
        self.spare = self.own + (p.SUMS_BYTES + p.STAGING_BYTES)
        self.block = self.module.word(self.job, JobField.BLOCK)
        self.weights = self.module.word(self.block, BlockField.WEIGHTS)

    def setting(self, setting: RangeSetting) -> Expr:
        return self.module.word(self.job, JobField.SETTINGS + setting)

    def knob(self, operand: PackedOperand, knob: Knob) -> Expr:
        return self.module.word(self.job, JobField.SETTINGS + p.settings_words(operand.number) + knob)

    def weights_of(self, place: Place) -> Expr:
        return self.module.word(self.block, BlockField.COLD_WEIGHTS) if place.cold else self.weights

    def vector_address(self, weight: Weight) -> Expr:
        return self.weights + self.program.vectors[weight].offset

    def row_address(self, rows: RowBuffer, index: Expr) -> Expr:
        module = self.module
        match rows.memory:
            case "scratch":
                return let(self.job + rows.offset + index * rows.stride)
            case "thread":
                return self.spare + (self.program.spare_bytes + rows.offset)
            case "risk":
                return let(self.job + self.program.risks_offset + (self.first + index) * rows.stride)
        token = self.first + index
        if self.section.redoes:
            token = module.word(self.job + self.program.list_offset, token)
        array = module.word(module.word(self.job, JobField.PORTS), rows.offset)
        return let(array + (module.word(self.job, JobField.FIRST) + token) * rows.stride)

    def lines(self, operand: PackedOperand, index: Expr) -> LineLayout:
        line, start = operand.form.line_bytes, self.job + operand.offset
        together = select(self.knob(operand, Knob.PACKED) > 0, self.knob(operand, Knob.TILE_ROWS), 1)
        inside = mod(index, together)
        return LineLayout(
            let(start + (index - inside) * operand.row_bytes + inside * line), let(together * line)
        )

    def header_address(self, operand: PackedOperand, index: Expr) -> Expr:
        return let(self.job + operand.headers_offset + index * p.HEADER_BYTES)

    def row(self, route: Route | None, index: Expr) -> RowIndex:
        """Returns the position of row `index`. Dispatched rows are numbered by token, then by choice."""
        if route is None:
            return RowIndex(index)
        tables = self.section.tables[route]
        slot, expert = (self.module.word(self.job + table, index) for table in (tables.slots, tables.experts))
        return RowIndex(div(index, route.width), slot, expert)
