"""Lowers a fused graph to a program: which tasks run when, and where each value and weight lies."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from ffncc import ir
from ffncc.ir import Fused, Graph, MatMul, Node, Route, Weight
from ffncc.ir.fused import members_of
from ffncc.ir.packing import MatrixPlace, VectorPlace
from ffncc.runtime.abi import LINE, WORD
from ffncc.runtime.targets import Target
from ffncc.support.errors import UnsupportedError
from ffncc.support.integers import ceil_div, round_up
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.forms import AMX_ROWS, MatMulForm, choose_form
from ffncc_backends.tvm.stages import (
    Operand,
    OperandLayouts,
    Stage,
    Value,
    assign_scratch,
    output_places,
    plan_stages,
)

_PAGE = 4096
_SPARE_BYTES = 16 << 10  # A thread's room for one tile of sums.
_OVERREAD = 1024  # A vector may be read past a row's end, and its extra lanes ignored.

# Chunks are as long as fits in this much scratch, or in half the weights' bytes if that is more.
_SCRATCH_BUDGET = 32 << 20
_CAPACITIES = (1024, 512, 256, 128)
_MOST_MEMBERS = 256  # in one function of row stages. LLVM's time grows faster than a function's length.


def lower(graph: Graph, target: Target) -> p.Program:
    layouts = OperandLayouts(lambda g: choose_form(target, g.matmuls[0]), lambda o: not _form(o).integer)
    graphs = [graph, graph.guard.exact] if graph.guard else [graph]
    staged = [(each, _phases(plan_stages(each, layouts))) for each in graphs]
    for capacity in _CAPACITIES:
        program = _Lowering(target, capacity, staged).program()
        if program.shared_scratch <= max(_SCRATCH_BUDGET, program.weight_bytes // 2):
            break
    return program


def _form(operand: Operand) -> MatMulForm:
    assert isinstance(operand.layout, MatMulForm)
    return operand.layout


def _route_of(stage: Stage) -> Route | None:
    return stage.root.route


def _phases(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Puts each stage in the earliest phase. Row stages can follow one another in a task, with no barrier."""
    phases: list[list[Stage]] = []
    written: dict[Value, tuple[int, Stage]] = {}
    members: dict[int, int] = defaultdict(int)
    for stage in stages:
        number = 0
        for earlier, writer in (written[value] for value in stage.reads if value in written):
            same_task = not stage.matmuls and not writer.matmuls and _route_of(stage) is _route_of(writer)
            # A route is sorted in the phase after the one that chooses it.
            number = max(number, earlier + (2 if isinstance(writer.root, Route) else not same_task))
        while not stage.matmuls and members[number] > _MOST_MEMBERS:
            number += 1
        members[number] += 0 if stage.matmuls else 1 + len(stage.members)
        phases += [[] for _ in range(number + 2 - len(phases))]
        phases[number].append(stage)
        written[stage.writes] = number, stage
    return phases


def _follows_relu(node: Node) -> bool:
    while isinstance(node := members_of(node)[-1], ir.Multiply | ir.Scale | ir.Quantize):
        node = node.inputs[0]
    return isinstance(node, ir.Activation) and node.function in ("relu", "relu2")


def _odd_lines(size: int) -> int:
    """Rounds up to an odd number of cache lines, so that rows that far apart spread over a cache's sets."""
    return round_up(size, LINE) | LINE


class _Arena:
    def __init__(self) -> None:
        self.size = self.reach = 0

    def take(self, size: int, overread: int = 0) -> int:
        offset, self.size = self.size, self.size + round_up(size, LINE)
        self.reach = max(self.reach, self.size + overread)
        return offset


class _Lowering:
    def __init__(self, target: Target, capacity: int, staged: list[tuple[Graph, list[list[Stage]]]]) -> None:
        self.target, self.capacity, self.staged = target, capacity, staged
        self.stages = [stage for _, phases in staged for phase in phases for stage in phase]
        self.operands: list[p.PackedOperand] = []
        self.risks_offset = round_up(
            p.job_bytes(sum(isinstance(s.writes, Operand) for s in self.stages)), LINE
        )
        self.scratch_start = self.risks_offset + (4 + WORD) * p.GUARDED_TOKENS * (len(staged) > 1)
        roots = [stage.root for stage in self.stages]
        experts = max((root.experts for root in roots if isinstance(root, Route)), default=0)
        rounded = max((root.width for root in roots if isinstance(root, ir.Quantize)), default=0)
        self.spare_bytes = round_up(_SPARE_BYTES + 4 * WORD * experts + 4 * rounded, LINE)
        self.scratch_bytes = self.own_bytes = 0
        self.arenas = _Arena(), _Arena()
        self.matrices: dict[tuple[tuple[Weight, ...], MatMulForm], MatrixPlace] = {}
        self.vectors: dict[Weight, VectorPlace] = {}

    def program(self) -> p.Program:
        sections = [self._section(*each, redoes=place > 0) for place, each in enumerate(self.staged)]
        for member in (member for stage in self.stages for member in stage.members):
            for weight in () if isinstance(member, MatMul) else member.weights:
                if weight not in self.vectors:
                    self.vectors[weight] = VectorPlace(self.arenas[0].take(4 * math.prod(weight.shape)))
        shared = round_up(self.scratch_start + self.scratch_bytes + _OVERREAD, _PAGE)
        own = round_up(p.SUMS_BYTES + p.STAGING_BYTES + self.spare_bytes + self.own_bytes + _OVERREAD, _PAGE)
        return p.Program(
            self.target,
            self.capacity,
            tuple(sections),
            tuple(self.operands),
            tuple(
                (weight, dataclasses.replace(place, member=member))
                for (weights, _), place in self.matrices.items()
                for member, weight in enumerate(weights)
            ),
            self.vectors,
            self.arenas[0].reach + _OVERREAD,
            self.arenas[1].reach,
            self.risks_offset,
            self.spare_bytes,
            shared,
            own,
        )

    def _section(self, graph: Graph, phases: list[list[Stage]], redoes: bool) -> p.Section:
        buffers = self._ports(graph)
        self._keep_in_threads(phases, buffers)
        offsets, size = assign_scratch(
            phases, lambda value: 0 if value in buffers else sum(self._sizes(value))
        )
        self.scratch_bytes = max(self.scratch_bytes, size)
        tables: dict[Route, p.RouteTables] = {}
        for value, offset in offsets.items():
            sizes = self._sizes(value)
            starts = [self.scratch_start + offset + sum(sizes[:part]) for part in range(len(sizes))]
            if isinstance(value, Route):
                tables[value] = p.RouteTables(*starts)
            elif isinstance(value, Operand):
                buffers[value] = packed = p.PackedOperand(
                    len(self.operands), _form(value), *self._layout(value), *starts
                )
                self.operands.append(packed)
            else:
                assert isinstance(value, Node)
                buffers[value] = p.RowBuffer("scratch", _odd_lines(4 * value.width), *starts)
        all_tasks = []
        for number, phase in enumerate(phases):
            tasks: list[p.Tasks] = [
                self._matmul_tasks(stage, buffers, redoes) for stage in phase if stage.matmuls
            ]
            rows = [stage for stage in phase if not stage.matmuls]
            for route in dict.fromkeys(map(_route_of, rows)):
                tasks.append(p.RowTasks(tuple(stage for stage in rows if _route_of(stage) is route), route))
            tasks += [p.SortTask(s.root) for s in phases[number - 1] if isinstance(s.root, Route)]
            all_tasks.append(tuple(tasks))
        return p.Section(tuple(filter(None, all_tasks)), buffers, tables, redoes)

    def _ports(self, graph: Graph) -> dict[Value, p.Buffer]:
        buffers: dict[Value, p.Buffer] = {
            node: p.RowBuffer("port", 4 * node.width, place)
            for place, node in enumerate(graph.inputs.values())
        }
        for value, place in output_places(graph).items():
            buffers[value] = p.RowBuffer("port", 4 * graph.outputs[place].width, len(graph.inputs) + place)
        if graph.guard:
            buffers[graph.guard.risk] = p.RowBuffer("risk", 4)
        return buffers

    def _keep_in_threads(self, phases: list[list[Stage]], buffers: dict[Value, p.Buffer]) -> None:
        """Gives a per-thread buffer to each value that only its own phase reads, which then stays in L1."""
        last_read = {value: number for number, phase in enumerate(phases) for s in phase for value in s.reads}
        for number, phase in enumerate(phases):
            sizes: dict[Value, int] = defaultdict(int)
            for value in (stage.writes for stage in phase):
                if isinstance(value, Node) and value not in buffers and last_read[value] == number:
                    sizes[value] = round_up(4 * value.width, LINE)
            offsets, total = assign_scratch([[stage] for stage in phase], sizes.__getitem__)
            buffers |= {value: p.RowBuffer("thread", 0, offset) for value, offset in offsets.items()}
            self.own_bytes = max(self.own_bytes, total)

    def _layout(self, operand: Operand) -> tuple[int, int]:
        """Returns an operand's number of chunks, and the bytes of one of its rows."""
        form = _form(operand)
        chunks = ceil_div(operand.node.width, form.chunk)
        return chunks, _odd_lines(chunks * form.input_pieces * form.line_bytes)

    def _sizes(self, value: Value) -> list[int]:
        """Returns the bytes of each part of a value in scratch."""
        if isinstance(value, Route):
            pairs = self.capacity * value.width
            sizes = [WORD * pairs, 4 * pairs, WORD * pairs, WORD * (1 + 3 * (pairs + value.experts))]
            return [round_up(size, LINE) for size in sizes]
        node = value.node if isinstance(value, Operand) else value
        assert isinstance(node, Node)
        # Rows are padded to whole tiles, and AMX may read one tile past the last.
        rows = self.capacity * (node.route.width if node.route else 1) + 2 * AMX_ROWS
        if isinstance(value, Operand):
            return [rows * self._layout(value)[1], rows * p.HEADER_BYTES * _form(value).integer]
        if isinstance(node, ir.Rotate) or (isinstance(node, ir.Quantize) and node.format.is_integer):
            raise UnsupportedError("only matmuls can read a value that is rotated or rounded to integers")
        return [rows * _odd_lines(4 * node.width)]

    def _matmul_tasks(self, stage: Stage, buffers: dict[Value, p.Buffer], redoes: bool) -> p.MatMulTasks:
        group, source = stage.nodes[0], buffers[stage.operand] if stage.operand else None
        assert isinstance(group, Fused) and isinstance(source, p.PackedOperand)
        key = tuple(matmul.w for matmul in stage.matmuls), source.form
        if key not in self.matrices:
            self.matrices[key] = self._matrix(stage.matmuls, source, cold=redoes)
        skips_zeros = source.form.can_skip_zeros and _follows_relu(group.source)
        return p.MatMulTasks(stage, source, self.matrices[key], skips_zeros)

    def _matrix(self, matmuls: Sequence[MatMul], source: p.PackedOperand, cold: bool) -> MatrixPlace:
        form, first, lanes = source.form, matmuls[0], self.target.lanes
        sized = MatrixPlace(
            offset=0,
            scales_offset=0,
            stored=form.stored.name,
            zero=form.zero,
            lanes=lanes,
            experts=first.route.experts if first.route else 1,
            strips=round_up(ceil_div(first.width, lanes), p.STRIPS_MULTIPLE // len(matmuls)),
            depth=source.depth,
            groups=int(form.integer),
            members=len(matmuls),
            cold=cold,
        )
        overread = -(sized.strips * sized.members) % p.OVERHANGING_VECTORS * sized.strip_bytes
        offset = self.arenas[cold].take(sized.all_strips * sized.strip_bytes, overread)
        scales = self.arenas[cold].take(sized.all_strips * sized.groups * lanes * 4)
        return dataclasses.replace(sized, offset=offset, scales_offset=scales)
