"""What a task's code knows about the run that it is part of."""

from dataclasses import dataclass
from typing import NamedTuple

from ffncc.ir import Route, Weight
from ffncc.ir.packing import Place
from ffncc.runtime.abi import BlockField
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.codegen.tir import Expr, Module, div, let, mod, select
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.program import Job, Knob, Packed, Program, Rows, Section, Setting


@dataclass(frozen=True)
class Row:
    """A row of a stage's value. `token` counts within the chunk; the others are for dispatched values."""

    token: Expr
    slot: Expr = None
    expert: Expr = None

    def index(self, route: Route | None) -> Expr:
        return self.slot if route else self.token


class Lines(NamedTuple):
    """Where an operand's row has its first line, and how far apart its lines are."""

    first: Expr
    stride: Expr


class Frame:
    """`job` is also the start of the shared scratch. The chunk is `count` tokens from `first`."""

    def __init__(
        self,
        module: Module,
        program: Program,
        section: Section,
        job: Expr,
        own: Expr,
        first: Expr,
        count: Expr,
    ) -> None:
        self.module, self.program, self.section = module, program, section
        self.job, self.first, self.count = job, first, count
        self.vectors = Vectors(module, program.target)
        self.sums, self.staging = own, own + p.SUMS_BYTES
        self.spare = own + (p.SUMS_BYTES + p.STAGING_BYTES)
        self.block = module.word(job, Job.BLOCK)
        self.weights = module.word(self.block, BlockField.WEIGHTS)

    def setting(self, setting: Setting) -> Expr:
        return self.module.word(self.job, Job.SETTINGS + setting)

    def knob(self, operand: Packed, knob: Knob) -> Expr:
        return self.module.word(self.job, Job.SETTINGS + p.settings_words(operand.number) + knob)

    def weights_of(self, place: Place) -> Expr:
        return self.module.word(self.block, BlockField.COLD_WEIGHTS) if place.cold else self.weights

    def vector_address(self, weight: Weight) -> Expr:
        return self.weights + self.program.vectors[weight].offset

    def row_address(self, rows: Rows, index: Expr) -> Expr:
        module = self.module
        match rows.home:
            case "scratch":
                return let(self.job + rows.offset + index * rows.stride)
            case "own":
                return self.spare + (self.program.spare_bytes + rows.offset)
            case "risk":
                return let(self.job + self.program.risks_offset + (self.first + index) * rows.stride)
        token = self.first + index
        if self.section.redoes:
            token = module.word(self.job + self.program.list_offset, token)
        array = module.word(module.word(self.job, Job.PORTS), rows.offset)
        return let(array + (module.word(self.job, Job.FIRST) + token) * rows.stride)

    def lines(self, operand: Packed, index: Expr) -> Lines:
        line, start = operand.form.line_bytes, self.job + operand.offset
        together = select(self.knob(operand, Knob.PACKED) > 0, self.knob(operand, Knob.TILE_ROWS), 1)
        inside = mod(index, together)
        return Lines(let(start + (index - inside) * operand.row_bytes + inside * line), let(together * line))

    def header_address(self, operand: Packed, index: Expr) -> Expr:
        return let(self.job + operand.headers_offset + index * p.HEADER_BYTES)

    def row(self, route: Route | None, index: Expr) -> Row:
        """Dispatched rows are numbered by token, then by choice."""
        if route is None:
            return Row(index)
        tables = self.section.tables[route]
        slot, expert = (self.module.word(self.job + table, index) for table in (tables.slots, tables.experts))
        return Row(div(index, route.width), slot, expert)
