"""Turns a fused graph into steps, one for each kernel launch, and the buffers between them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ffncc.ir import (
    Combine,
    Concat,
    Dispatch,
    Format,
    Fused,
    Graph,
    Input,
    MatMul,
    Node,
    Norm,
    Quantize,
    Reduce,
    Rotate,
    Route,
    Weight,
)
from ffncc.ir.record import from_record, placeholder_weights, to_record
from ffncc.ir.walk import walk
from ffncc.support.errors import UnsupportedError
from ffncc.support.integers import round_up
from ffncc_backends.tvm.stages import OperandLayouts, Stage, plan_stages

# The dtypes of tensors, with their sizes. A kernel knows one by its place here.
DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
ROUNDED = Format("bfloat16")
ROW_ALIGNMENT = 8  # numbers. Rows then start on multiples of 16 bytes, which asynchronous copies need.
MAX_LAUNCHES = 3  # for a dense block
MAX_EXPERTS = 1024  # The router gives each expert a thread of one block.
MAX_WIDTH = 1 << 20  # Offsets within a row, and within a tile of weights, are 32-bit.
MAX_POINTERS = 240  # A kernel's arguments fit in 4 KB.


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations in GPU memory: `copies` rows for each token, `pitch` numbers apart.

    With a `port` it is the caller's tensor, of the caller's dtype. Ports count the inputs, then the outputs.
    """

    width: int
    pitch: int
    dtype: str = "float32"
    copies: int = 1
    port: int | None = None

    @classmethod
    def scratch(cls, width: int, dtype: str = "float32", copies: int = 1) -> "Buffer":
        return cls(width, round_up(width, ROW_ALIGNMENT), dtype, copies)


@dataclass(frozen=True)
class Panel:
    """A matmul's weights in GPU memory: a matrix, or a gate above its up, by expert, padded to `pitch`."""

    weights: tuple[Weight, ...]

    @cached_property
    def dtype(self) -> str:
        return str(self.weights[0].values.dtype)

    @property
    def width(self) -> int:
        return self.weights[0].shape[-2]

    @property
    def depth(self) -> int:
        return self.weights[0].shape[-1]

    @property
    def pitch(self) -> int:
        return round_up(self.depth, ROW_ALIGNMENT)

    @property
    def rows(self) -> int:
        """The rows of one expert."""
        return len(self.weights) * self.width

    @property
    def nbytes(self) -> int:
        return math.prod(self.weights[0].shape[:-2]) * self.rows * self.pitch * DTYPES[self.dtype]


Memory = Buffer | Panel | Weight


@dataclass(frozen=True, eq=False)
class Formula:
    """Row-wise work that computes `root` from `sources` in memory, and in an epilogue from `matmuls` too.

    A route's source holds its experts' shares. A row kernel among experts reads `expert_ids` for each row.
    """

    root: Node
    sources: dict[Node, Buffer]
    writes: tuple[Buffer, ...]
    matmuls: tuple[Node, ...] = ()
    expert_ids: Buffer | None = None

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return walk(self.root, {*self.sources, *self.matmuls})

    @cached_property
    def span(self) -> int:
        """The most columns that one sweep covers."""
        gathers = self.nodes and isinstance(self.root, Reduce | Concat)
        return max(source.width for source in self.root.inputs) if gathers else self.root.width

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        weights = (weight for node in self.nodes for weight in node.weights)
        return (*self.sources.values(), *filter(None, [self.expert_ids]), *weights)


@dataclass(frozen=True, eq=False)
class RouterStep:
    """A step that chooses each token's experts. Row `token * top_k + rank` is one token at one expert.

    `shares` has each such row's weight, `expert_ids` its expert, and `expert_rows` each expert's rows.
    """

    route: Route
    logits: Buffer
    shares: Buffer
    expert_ids: Buffer
    expert_rows: Buffer

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        return (self.logits, *self.route.weights)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.shares, self.expert_ids, self.expert_rows)


@dataclass(frozen=True, eq=False)
class MatmulStep:
    """A step for a matmul, or a gate's two, with the epilogue. `tail` is a norm that it can also run."""

    operand: Buffer
    panel: Panel
    epilogue: Formula
    router: RouterStep | None = None
    tail: Formula | None = None  # The last thread block of each tile of tokens runs it.
    tail_always_runs: bool = False  # If not, the tail has a launch of its own whenever x needs no copy.
    # Blocks that share a sum meet at a counter, which an earlier launch must have cleared.
    can_split_k: bool = False

    @property
    def is_float32(self) -> bool:
        """Whether it has float32 accuracy, for which our kernels split each operand in two."""
        return self.operand.dtype == "float32"

    @property
    def is_widened(self) -> bool:
        """Whether 16-bit weights meet float32 tokens."""
        return self.panel.dtype != self.operand.dtype

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        routed = [self.router.expert_rows] if self.router else []
        return (self.operand, self.panel, *routed, *self.epilogue.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.epilogue.writes


@dataclass(frozen=True, eq=False)
class CublasStep:
    """A matmul step as cuBLASLt does it. cuBLASLt writes `sums`, and our kernel `finish` is the epilogue.

    With `includes_next`, `finish` also does the next step. `widen` first copies the matrix to float32.
    """

    matmul: MatmulStep
    sums: tuple[Buffer, ...]
    finish: Formula
    includes_next: bool
    widen: Formula | None

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        return (self.matmul.operand, *self.finish.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.finish.writes


PlanStep = Formula | RouterStep | MatmulStep


def pointers(step: PlanStep) -> tuple[Memory, ...]:
    """Returns the memory whose addresses a step's kernel takes, in order."""
    tail = pointers(step.tail) if isinstance(step, MatmulStep) and step.tail else ()
    return tuple(dict.fromkeys((*step.writes, *step.reads, *tail)))


def without_weights(graph: Graph) -> Graph:
    """Returns the graph with placeholder weights, which keep their order but not their names or values."""
    _refuse_unsupported(graph)
    record = to_record(graph)
    return from_record(record, placeholder_weights(record))


def plans_for(graph: Graph) -> "list[LaunchPlan]":
    """Returns the plan with float32 accuracy, and then one for each 16-bit dtype among the matrices."""
    exact = LaunchPlan(without_weights(graph))
    dtypes = dict.fromkeys(step.panel.dtype for step in exact.matmuls.values() if step.is_widened)
    return [exact, *(LaunchPlan(exact.graph, dtype) for dtype in dtypes)]


class LaunchPlan:
    """The steps that compute a graph, in order.

    A kernel can store its result several times and in any dtype, so only an input is ever copied.
    With a 16-bit `dtype`, each matmul whose weights have it reads tokens that are rounded to it.
    """

    def __init__(self, graph: Graph, dtype: str = "float32") -> None:
        self.graph, self.dtype = graph, dtype
        routes = [node for node in graph.nodes if isinstance(node, Route)]
        self._feeds_router = set(walk(route.logits for route in routes))
        self.ports = [
            Buffer(node.width, node.width, port=port)
            for port, node in enumerate((*graph.inputs.values(), *graph.outputs))
        ]
        self._inputs: dict[Node, Buffer] = dict(zip(graph.inputs.values(), self.ports, strict=False))
        self._routers: dict[Route, RouterStep] = {}
        # What later steps read of each node, by dtype, and the outputs that it is, by port. Those steps
        # never read an output, which the caller may want in 16 bits.
        self._wanted: dict[Node, dict[str | int, Buffer]] = {}
        for port, output in enumerate(graph.outputs, len(graph.inputs)):
            self._wanted.setdefault(graph.expansion[output], {})[port] = self.ports[port]

        stages = plan_stages(graph, OperandLayouts(lambda group: self._operand(group)[1], lambda _: True))
        later = [step for stage in reversed(stages) if (step := self._step(stage))][::-1]
        copies = [
            Formula(node, {node: port}, (out,))
            for node, port in self._inputs.items()
            for out in self._wanted.get(node, {}).values()
        ]
        self.steps: list[PlanStep] = [*copies, *later]
        # A copy is skipped when the caller's tensor is already what the matmul needs.
        self.optional_copies = {
            place: (copy.sources[copy.root], out)
            for place, copy in enumerate(copies)
            if (out := copy.writes[0]).port is None and out.pitch == out.width
        }
        first_certain = min(place for place in range(len(self.steps)) if place not in self.optional_copies)
        for place, step in self.matmuls.items():
            self.steps[place] = replace(step, can_split_k=not step.router and place > first_certain)
        if len(self.steps) == MAX_LAUNCHES + 1 and (tail := self.norm_after(MAX_LAUNCHES - 1)):
            last = self.matmuls[MAX_LAUNCHES - 1]
            if last.can_split_k:
                self.steps[-2] = replace(last, tail=tail, tail_always_runs=not self.optional_copies)
        if (most := max(len(pointers(step)) for step in self.steps)) > MAX_POINTERS:
            raise UnsupportedError(f"target 'cuda' joins up to {MAX_POINTERS} values at once, not {most}")

    @cached_property
    def cublas_steps(self) -> dict[int, CublasStep]:
        """The cuBLASLt form of each matmul. Experts have none, since they are chosen on the device."""
        return {
            place: self._cublas_step(place, step) for place, step in self.matmuls.items() if not step.router
        }

    @property
    def matmuls(self) -> dict[int, MatmulStep]:
        return {place: step for place, step in enumerate(self.steps) if isinstance(step, MatmulStep)}

    def norm_after(self, place: int) -> Formula | None:
        """Returns the next step, if a norm in it is all that reads the matmul at `place`."""
        match self.steps[place : place + 2]:
            case [MatmulStep(epilogue=Formula(root, _, [Buffer(port=None) as out])), Formula() as after]:
                readers = [node for node in after.nodes if root in node.inputs]
                others = any(out in step.reads for step in self.steps[place + 2 :])
                if readers and not others and all(isinstance(node, Norm) for node in readers):
                    return after
        return None

    def _operand(self, group: Fused) -> tuple[Node, str]:
        """Returns the node that a group's matmuls read, and its dtype. Loads dispatch, and stores round."""
        source, dtype = self.graph.expansion[group.source], "float32"
        stored = str(group.matmuls[0].w.values.dtype)
        while isinstance(source, Dispatch) or (stored == "bfloat16" and isinstance(source, Quantize)):
            source, dtype = source.x, stored if isinstance(source, Quantize) else dtype
        # A rounding on the way to a router would send tokens near a tie to other experts.
        may_round = source in self._inputs or group not in self._feeds_router
        return source, stored if stored == self.dtype and may_round else dtype

    def _cublas_step(self, place: int, matmul: MatmulStep) -> CublasStep:
        panel, epilogue, after = matmul.panel, matmul.epilogue, self.norm_after(place)
        sums = tuple(Buffer(panel.width, round_up(panel.rows, ROW_ALIGNMENT)) for _ in panel.weights)
        sources = epilogue.sources | dict(zip(epilogue.matmuls, sums, strict=True))
        finish, widen = Formula(epilogue.root, sources, epilogue.writes), None
        if after:
            others = {node: buffer for node, buffer in after.sources.items() if node is not epilogue.root}
            finish = Formula(after.root, others | sources, after.writes)
        if matmul.is_widened:
            row, stored = Input("row", panel.depth), Buffer.scratch(panel.depth, panel.dtype)
            widen = Formula(row, {row: stored}, (Buffer.scratch(panel.depth),))
        return CublasStep(matmul, sums, finish, bool(after), widen)

    def _step(self, stage: Stage) -> PlanStep | None:
        """Returns a stage's step, or None if no later step has asked for its result."""
        members = [self.graph.expansion[member] for member in stage.members]
        if members and isinstance(members[-1], Route):
            return self._router(members[-1])
        while members and members[-1] not in self._wanted:
            members.pop()
        if not members:
            return None
        root, matmuls = members[-1], tuple(node for node in members if isinstance(node, MatMul))
        needed = [
            source
            for node in members
            if node not in matmuls
            for source in (*node.inputs, *([node.choice] if isinstance(node, Combine) else []))
            if source not in members
        ]
        sources = {node: self._source(node) for node in needed}
        formula = Formula(root, sources, tuple(self._wanted[root].values()), matmuls)
        router = self._router(root.route) if root.route else None
        if not matmuls:
            return replace(formula, expert_ids=router.expert_ids if router else None)
        assert isinstance(stage.nodes[0], Fused)
        source, dtype = self._operand(stage.nodes[0])
        panel = Panel(tuple(matmul.w for matmul in matmuls))
        return MatmulStep(self._stored(source, dtype), panel, formula, router)

    def _source(self, node: Node) -> Buffer:
        if isinstance(node, Route):
            return self._router(node).shares
        return self._inputs.get(node) or self._stored(node)

    def _stored(self, node: Node, dtype: str = "float32") -> Buffer:
        new = Buffer.scratch(node.width, dtype, node.route.width if node.route else 1)
        return self._wanted.setdefault(node, {}).setdefault(dtype, new)

    def _router(self, route: Route) -> RouterStep:
        if route not in self._routers:
            shares, expert_ids = (Buffer(1, 1, copies=route.width) for _ in range(2))
            rows = Buffer.scratch(route.experts)
            self._routers[route] = RouterStep(route, self._stored(route.logits), shares, expert_ids, rows)
        return self._routers[route]


def _refuse_unsupported(graph: Graph) -> None:
    plain = graph.expanded()
    for node in plain.nodes:
        formats = [node.format] if isinstance(node, Quantize) else [w.format for w in node.weights]
        if other := next((format for format in formats if format not in (None, ROUNDED)), None):
            raise UnsupportedError(f"target 'cuda' has no kernels for {other}; it has float32 and bfloat16")
        if graph.guard or isinstance(node, Rotate) or (isinstance(node, Combine) and node.squares):
            raise UnsupportedError("target 'cuda' has no kernels for guards or rotations")
        if node.width > MAX_WIDTH:
            raise UnsupportedError(f"target 'cuda' takes widths up to {MAX_WIDTH}, not {node.width}")
        if isinstance(node, Route):
            if node.experts > MAX_EXPERTS:
                raise UnsupportedError(f"target 'cuda' takes up to {MAX_EXPERTS} experts, not {node.experts}")
            if node in plain.outputs or not all(isinstance(r, Dispatch) for r in plain.readers[node]):
                raise UnsupportedError("target 'cuda' lets only a dispatch read a route")
