"""Splitting a block over ranks, so that one sum joins their parts (Shoeybi et al. 2019, arXiv:1909.08053)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from ffncc import ir
from ffncc.ir import Array, Combine, Graph, Input, MatMul, Node, Routing, Weight
from ffncc.ir.walk import substitute
from ffncc.passes.fuse import ELEMENTWISE
from ffncc.passes.split import split_matmuls
from ffncc.support.errors import InputError, UnsupportedError

Split = Literal["hidden", "experts"]
Region = tuple[slice, ...]
# A part of a weight. It may come from a file that has not been read, of which the graph has the shapes only.
Read = Callable[[Weight, Region], Weight]
Function = Callable[..., Array]
Piece = TypeVar("Piece")
Other = TypeVar("Other")
_ALL = slice(None)


@dataclass(frozen=True)
class LocalExperts(Generic[Piece]):
    """The experts that one rank holds, each as a block of its own, and what chooses among them all."""

    router: Piece
    held: Mapping[int, Piece]
    rule: Routing
    bias: Weight | None


@dataclass(frozen=True)
class Shard(Generic[Piece]):
    """One rank's part of a block, as graphs or as the functions that compute them.

    `partial` and `experts` give this rank's term of a sum that is `width` wide. The `tail` finishes the
    block: its x is that sum, and its residual is the block's input named `skip`.
    """

    width: int
    partial: Piece | None
    experts: LocalExperts[Piece] | None
    tail: Piece | None
    skip: str | None

    def map(self, heavy: Callable[[Piece], Other], light: Callable[[Piece], Other]) -> "Shard[Other]":
        """`heavy` converts the FFNs, which read the block's x; `light` converts the router and the tail."""
        experts = None
        if old := self.experts:
            held = {number: heavy(expert) for number, expert in old.held.items()}
            experts = LocalExperts(light(old.router), held, old.rule, old.bias)
        partial, tail = heavy(self.partial) if self.partial else None, light(self.tail) if self.tail else None
        return Shard(self.width, partial, experts, tail, self.skip)


def cut(weight: Weight, region: Region) -> Weight:
    return Weight(weight.name, np.array(weight.values[region], order="C"))


def shard(graph: Graph, rank: int, ranks: int, split: Split = "hidden", read: Read = cut) -> Shard[Graph]:
    """Returns a rank's part: some of each FFN's hidden units or, split by `experts`, some whole experts."""
    if not 0 <= rank < ranks:
        raise InputError(f"rank is {rank}; set it between 0 and {ranks - 1}")
    if split not in ("hidden", "experts"):
        raise InputError(f"split is {split!r}; set it to hidden or experts")
    graph, _ = split_matmuls(graph.expanded())
    if list(graph.inputs) not in (["x"], ["x", "residual"]) or len(graph.outputs) > 1:
        raise UnsupportedError(
            f"{graph.name}: only a block from x, and a residual, to one output can be sharded"
        )
    if any(weight.format for weight in graph.weights):
        raise UnsupportedError(f"{graph.name}: has rounded weights; shard it first, and compile each part")
    combine = next((node for node in graph.nodes if isinstance(node, Combine)), None)
    if split == "experts" and not combine:
        raise InputError(f"{graph.name}: has no experts to split; set split to hidden")
    splitter = _Splitter(graph.name, rank, ranks, read, combine if split == "experts" else None)
    total, skip = _last_sum(graph.output)
    partial = splitter.partial(total)
    ends: dict[Node, Node] = {total: Input("x", total.width)}
    ends |= {skip: Input("residual", skip.width)} if skip else {}
    tail = None if total is graph.output else splitter.whole(substitute(graph.output, ends))
    return Shard(
        total.width,
        Graph(partial, f"{graph.name}, rank {rank}") if partial else None,
        splitter.experts(),
        Graph(tail, f"{graph.name}, after the sum") if tail else None,
        skip.name if skip else None,
    )


def contribution(part: Shard[Function], x: Array, chosen: Array | None = None) -> Array:
    """This rank's term of the sum, for rows `x`. `chosen` overrules the router of whole experts."""
    term = part.partial(x) if part.partial else np.zeros((len(x), part.width), x.dtype)
    if experts := part.experts:
        logits = experts.router(x)
        with np.errstate(all="ignore"):
            if chosen is None:
                chosen = experts.rule.choose(logits, experts.bias.dense(x.dtype) if experts.bias else None)
            shares = experts.rule.weigh(logits, chosen)
            for number in sorted(experts.held.keys() & set(chosen.flat)):
                tokens, places = np.nonzero(chosen == number)
                term[tokens] += shares[tokens, places, None] * experts.held[number](x[tokens])
    return term


def finish(part: Shard[Function], total: Array, x: Array, residual: Array | None = None) -> Array:
    """The block's output, from the sum of every rank's term."""
    skips = [x if part.skip == "x" else residual] if part.skip else []
    return part.tail(total, *skips) if part.tail else total


def _last_sum(node: Node) -> tuple[Node, Input | None]:
    """The last value that is a sum over hidden units or experts, and the input that is added after it."""
    skip = None
    while True:
        if isinstance(node, ir.Residual) and isinstance(node.skip, Input) and skip is None:
            skip = node.skip
        elif not isinstance(node, ir.Norm | ir.Scale | ir.Bias | ir.Pointwise) or len(node.inputs) > 1:
            return node, skip
        node = node.inputs[0]


class _Splitter:
    """Rebuilds a block's nodes on one rank's part of the weights."""

    def __init__(self, name: str, rank: int, ranks: int, read: Read, by_expert: Combine | None) -> None:
        self.name, self.rank, self.ranks, self.read, self.by_expert = name, rank, ranks, read, by_expert
        self.done: dict[Node, Node] = {}
        self.cut: dict[Node, Node] = {}

    def span(self, size: int, noun: str) -> slice:
        if size < self.ranks:
            raise InputError(f"{self.name}: has {size} {noun}, too few for {self.ranks} ranks")
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def whole(self, node: Node) -> Node:
        """A value that every rank computes in full."""
        if node not in self.done:
            self.done[node] = node.rebuilt(self.whole, lambda weight: self.read(weight, ()))
        return self.done[node]

    def partial(self, node: Node) -> Node | None:
        """This rank's term of a value that is a sum over ranks, without the experts that it holds whole."""
        lead = (_ALL,) if node.route else ()
        match node:
            case Combine() if node is self.by_expert:
                return None
            case MatMul(x, w):
                span = self.span(x.width, "hidden units")
                return MatMul(self.hidden(x, (*lead, span)), self.read(w, (*lead, _ALL, span)))
            case ir.Residual(x, skip):
                first, second = self.partial(x), self.partial(skip)
                return ir.Residual(first, second) if first and second else first or second
            case ir.Bias(x, b) if term := self.partial(x):
                # A bias that a router's weight multiplies cannot wait for the sum, so one rank adds it.
                return ir.Bias(term, self.read(b, ())) if self.rank == 0 else term
            case Combine(x) if term := self.partial(x):
                return Combine(term)
            case ir.Multiply(x, by) if by.width == 1 and (term := self.partial(x)):
                return ir.Multiply(term, self.whole(by))
        raise self._unsupported(node)

    def hidden(self, node: Node, region: Region) -> Node:
        if node in self.cut:
            return self.cut[node]
        if isinstance(node, MatMul):
            self.cut[node] = MatMul(self.whole(node.x), self.read(node.w, region))
        elif isinstance(node, ELEMENTWISE) and all(source.width == node.width for source in node.inputs):
            self.cut[node] = node.rebuilt(
                lambda source: self.hidden(source, region), lambda weight: self.read(weight, region)
            )
        else:
            raise self._unsupported(node)
        return self.cut[node]

    def experts(self) -> LocalExperts[Graph] | None:
        if not self.by_expert:
            return None
        route, rows = self.by_expert.choice, self.by_expert.x
        span = self.span(route.experts, "experts")
        held = {
            number: Graph(self.expert(rows, number), f"{self.name}, expert {number}")
            for number in range(span.start, span.stop)
        }
        router = Graph(self.whole(route.logits), f"{self.name}, router")
        return LocalExperts(router, held, route.rule, route.bias and self.read(route.bias, ()))

    def expert(self, node: Node, number: int) -> Node:
        def own(weight: Weight) -> Weight:
            return Weight(weight.name, self.read(weight, (slice(number, number + 1),)).values[0])

        if isinstance(node, ir.Dispatch):
            return self.whole(node.x)
        return node.rebuilt(lambda source: self.expert(source, number), own)

    def _unsupported(self, node: Node) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name}: has no hidden width that can be split: its {node.op} is in the way"
        )
