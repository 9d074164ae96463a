"""A fused graph's stages as kernel launches, and the buffers between them."""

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
    """`copies` rows for each token, `pitch` numbers apart.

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
    """A matrix, or a gate above its up, for each expert in turn. Zeros pad each row to `pitch`."""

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
        """Of one expert."""
        return len(self.weights) * self.width

    @property
    def nbytes(self) -> int:
        return math.prod(self.weights[0].shape[:-2]) * self.rows * self.pitch * DTYPES[self.dtype]


Memory = Buffer | Panel | Weight


@dataclass(frozen=True, eq=False)
class Formula:
    """`root`, computed from values that are in memory, and in a matmul kernel from its `products` too.

    The source of a route holds its experts' shares. Among experts, and apart from a matmul, `picks`
    says whose each row is.
    """

    root: Node
    sources: dict[Node, Buffer]
    writes: tuple[Buffer, ...]
    products: tuple[Node, ...] = ()
    picks: Buffer | None = None

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return walk(self.root, {*self.sources, *self.products})

    @cached_property
    def span(self) -> int:
        """The most columns that one sweep covers."""
        gathers = self.nodes and isinstance(self.root, Reduce | Concat)
        return max(source.width for source in self.root.inputs) if gathers else self.root.width

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        weights = (weight for node in self.nodes for weight in node.weights)
        return (*self.sources.values(), *filter(None, [self.picks]), *weights)


@dataclass(frozen=True, eq=False)
class Choice:
    """The router. Row `token * top_k + rank` stands for a token's visit to an expert.

    `shares` has each visit's weight, `picks` its expert, and `visits` a list of rows for each expert.
    """

    route: Route
    logits: Buffer
    shares: Buffer
    picks: Buffer
    visits: Buffer

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        return (self.logits, *self.route.weights)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.shares, self.picks, self.visits)


@dataclass(frozen=True, eq=False)
class Product:
    """Matmuls with their epilogue. The last thread block of a tile of tokens can also run `tail`."""

    operand: Buffer
    panel: Panel
    epilogue: Formula
    choice: Choice | None = None
    tail: Formula | None = None
    tail_is_usual: bool = False  # If not, the tail has a launch of its own whenever x needs no copy.
    # Blocks that share a sum meet at a counter, which an earlier launch must have cleared.
    can_split: bool = False

    @property
    def is_split(self) -> bool:
        """Whether it has float32 accuracy, for which our kernels split each operand in two."""
        return self.operand.dtype == "float32"

    @property
    def is_widened(self) -> bool:
        """Whether 16-bit weights meet float32 tokens."""
        return self.panel.dtype != self.operand.dtype

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        return (
            self.operand,
            self.panel,
            *([self.choice.visits] if self.choice else []),
            *self.epilogue.reads,
        )

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.epilogue.writes


@dataclass(frozen=True, eq=False)
class ByLibrary:
    """A product as cuBLASLt does it: that writes `sums`, side by side, and `finish` makes the result of them.

    With `takes_next`, `finish` also does the next step. `widen` first copies the matrix to float32.
    """

    product: Product
    sums: tuple[Buffer, ...]
    finish: Formula
    takes_next: bool
    widen: Formula | None

    @cached_property
    def reads(self) -> tuple[Memory, ...]:
        return (self.product.operand, *self.finish.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.finish.writes


Step = Formula | Choice | Product


def pointers(step: Step) -> tuple[Memory, ...]:
    """What a step's kernel takes the addresses of, in order."""
    tail = pointers(step.tail) if isinstance(step, Product) and step.tail else ()
    return tuple(dict.fromkeys((*step.writes, *step.reads, *tail)))


def skeleton(graph: Graph) -> Graph:
    """With stand-ins for the weights, in the same order, which keep neither their names nor their values."""
    _refuse_unsupported(graph)
    record = to_record(graph)
    return from_record(record, placeholder_weights(record))


def plans_for(graph: Graph) -> "list[Plan]":
    """That with float32 accuracy, and one for each 16-bit dtype whose tensors can do with less work."""
    exact = Plan(skeleton(graph))
    dtypes = dict.fromkeys(step.panel.dtype for step in exact.products.values() if step.is_widened)
    return [exact, *(Plan(exact.graph, dtype) for dtype in dtypes)]


class Plan:
    """A kernel can store its result several times and in any dtype, so only an input is ever copied.

    With a 16-bit `dtype`, each matmul whose weights have it reads tokens that are rounded to it.
    """

    def __init__(self, graph: Graph, dtype: str = "float32") -> None:
        self.graph, self.dtype = graph, dtype
        routes = [node for node in graph.nodes if isinstance(node, Route)]
        self._choosing = set(walk(route.logits for route in routes))
        self.ports = [
            Buffer(node.width, node.width, port=port)
            for port, node in enumerate((*graph.inputs.values(), *graph.outputs))
        ]
        self._inputs: dict[Node, Buffer] = dict(zip(graph.inputs.values(), self.ports, strict=False))
        self._choices: dict[Route, Choice] = {}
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
        self.steps: list[Step] = [*copies, *later]
        # A copy is skipped when the caller's tensor is already what the matmul needs.
        self.optional_copies = {
            place: (copy.sources[copy.root], out)
            for place, copy in enumerate(copies)
            if (out := copy.writes[0]).port is None and out.pitch == out.width
        }
        first_certain = min(place for place in range(len(self.steps)) if place not in self.optional_copies)
        for place, step in self.products.items():
            self.steps[place] = replace(step, can_split=not step.choice and place > first_certain)
        if len(self.steps) == MAX_LAUNCHES + 1 and (tail := self.norm_after(MAX_LAUNCHES - 1)):
            last = self.products[MAX_LAUNCHES - 1]
            if last.can_split:
                self.steps[-2] = replace(last, tail=tail, tail_is_usual=not self.optional_copies)
        if (most := max(len(pointers(step)) for step in self.steps)) > MAX_POINTERS:
            raise UnsupportedError(f"target 'cuda' joins up to {MAX_POINTERS} values at once, not {most}")

    @cached_property
    def library(self) -> dict[int, ByLibrary]:
        """cuBLASLt cannot follow a choice of experts that is made on the device."""
        return {
            place: self._by_library(place, step) for place, step in self.products.items() if not step.choice
        }

    @property
    def products(self) -> dict[int, Product]:
        return {place: step for place, step in enumerate(self.steps) if isinstance(step, Product)}

    @property
    def has_tail(self) -> bool:
        return any(product.tail for product in self.products.values())

    @property
    def is_rounded(self) -> bool:
        return any(not product.is_split for product in self.products.values())

    def norm_after(self, place: int) -> Formula | None:
        """The next step, if a norm in it is all that reads the product at `place`."""
        match self.steps[place : place + 2]:
            case [Product(epilogue=Formula(root=root, writes=[out])), Formula() as after] if out.port is None:
                readers = [node for node in after.nodes if root in node.inputs]
                others = any(out in step.reads for step in self.steps[place + 2 :])
                if readers and not others and all(isinstance(node, Norm) for node in readers):
                    return after
        return None

    def _operand(self, group: Fused) -> tuple[Node, str]:
        """What a group's matmuls read from memory: they gather their experts' rows, and a store rounds."""
        source, dtype = self.graph.expansion[group.source], "float32"
        stored = str(group.matmuls[0].w.values.dtype)
        while isinstance(source, Dispatch) or (stored == "bfloat16" and isinstance(source, Quantize)):
            source, dtype = source.x, stored if isinstance(source, Quantize) else dtype
        # A rounding on the way to a router would send tokens near a tie to other experts.
        may_round = source in self._inputs or group not in self._choosing
        return source, stored if stored == self.dtype and may_round else dtype

    def _by_library(self, place: int, product: Product) -> ByLibrary:
        panel, epilogue, after = product.panel, product.epilogue, self.norm_after(place)
        sums = tuple(Buffer(panel.width, round_up(panel.rows, ROW_ALIGNMENT)) for _ in panel.weights)
        sources = epilogue.sources | dict(zip(epilogue.products, sums, strict=True))
        finish, widen = Formula(epilogue.root, sources, epilogue.writes), None
        if after:
            others = {node: buffer for node, buffer in after.sources.items() if node is not epilogue.root}
            finish = Formula(after.root, others | sources, after.writes)
        if product.is_widened:
            row, stored = Input("row", panel.depth), Buffer.scratch(panel.depth, panel.dtype)
            widen = Formula(row, {row: stored}, (Buffer.scratch(panel.depth),))
        return ByLibrary(product, sums, finish, bool(after), widen)

    def _step(self, stage: Stage) -> Step | None:
        """None if nothing reads the stage. Those after it have said what they want."""
        members = [self.graph.expansion[member] for member in stage.members]
        if members and isinstance(members[-1], Route):
            return self._choice(members[-1])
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
        choice = self._choice(root.route) if root.route else None
        if not matmuls:
            return replace(formula, picks=choice.picks if choice else None)
        assert isinstance(stage.nodes[0], Fused)
        source, dtype = self._operand(stage.nodes[0])
        panel = Panel(tuple(matmul.w for matmul in matmuls))
        return Product(self._stored(source, dtype), panel, formula, choice)

    def _source(self, node: Node) -> Buffer:
        if isinstance(node, Route):
            return self._choice(node).shares
        return self._inputs.get(node) or self._stored(node)

    def _stored(self, node: Node, dtype: str = "float32") -> Buffer:
        new = Buffer.scratch(node.width, dtype, node.route.width if node.route else 1)
        return self._wanted.setdefault(node, {}).setdefault(dtype, new)

    def _choice(self, route: Route) -> Choice:
        if route not in self._choices:
            shares, picks = (Buffer(1, 1, copies=route.width) for _ in range(2))
            visits = Buffer.scratch(route.experts)
            self._choices[route] = Choice(route, self._stored(route.logits), shares, picks, visits)
        return self._choices[route]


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
