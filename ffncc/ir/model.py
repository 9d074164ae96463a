"""The second level of the IR: a whole model, as a list of steps over packed rows.

A value has a name, and one row for each token or for each text. A `Graph` stays a function of one row, so
only `Attend` and `Pool` let the tokens of a text meet, and nothing lets two texts meet.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ffncc.ir.graph import Graph
from ffncc.ir.record import from_record, to_record
from ffncc.ir.weights import Weight
from ffncc.support.errors import ShapeError
from ffncc.support.interface import Interface


class ValueType(NamedTuple):
    """The shape of a model's value."""

    width: int
    per_text: bool = False


Types = Mapping[str, ValueType]


@dataclass(frozen=True, eq=False)
class Step:
    """One operation of a model. It reads the values named `inputs`, and defines those named `outputs`."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Weight))

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        """Raises ShapeError if the step cannot take such inputs."""
        raise NotImplementedError

    def _require(self, holds: object, need: str) -> None:
        if not holds:
            raise ShapeError(f"{type(self).__name__.lower()} of {', '.join(self.outputs)}: needs {need}")

    def __str__(self) -> str:
        settings = [
            f"{field.name}={value.name if isinstance(value, Weight | Graph) else value}"
            for field in dataclasses.fields(self)[2:]
            if (value := getattr(self, field.name)) != field.default
        ]
        arguments = ", ".join([*self.inputs, *settings])
        return f"{', '.join(self.outputs)} = {type(self).__name__.lower()}({arguments})"


@dataclass(frozen=True, eq=False)
class Lookup(Step):
    """Each token's row of `table`, found by its id, its type, or its position plus `first_row`.

    With `padding_id`, positions are RoBERTa's: a token with that id is not counted, and takes the row
    before `first_row`.
    """

    table: Weight
    by: Literal["id", "type", "position"]
    first_row: int = 0
    padding_id: int | None = None

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        counts = {"id": interface.vocabulary, "type": interface.token_types, "position": interface.max_length}
        rows = self.first_row + max(1, counts[self.by])
        self._require(len(self.table.shape) == 2 and self.table.shape[0] >= rows, f"a table of {rows} rows")
        self._require(self.first_row >= (self.padding_id is not None), "a row for padding")
        return [ValueType(self.table.shape[1])]


@dataclass(frozen=True, eq=False)
class Positions(Step):
    """Each token's place in its text, from 0, as a row of one number."""

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        return [ValueType(1)]


@dataclass(frozen=True, eq=False)
class Call(Step):
    """A graph, applied to each row. Graphs that differ only in their weights' values share their code."""

    graph: Graph

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.graph.weights

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        ports = self.graph.ports
        self._require([each.width for each in inputs] == list(ports.inputs.values()), f"inputs for {ports}")
        self._require(len({each.per_text for each in inputs}) == 1, "inputs that have the same rows")
        return [ValueType(width, inputs[0].per_text) for width in ports.outputs]


@dataclass(frozen=True, eq=False)
class Attend(Step):
    """softmax(scale × q kᵀ + bias) v, for each head, within each text.

    The inputs are q, k and v, with their heads side by side, and optionally a rotary embedding's cosines
    followed by its sines. Consecutive query heads share a head of keys and values.

    Each head of q and k is first RMS-normalised, if there is a weight for that, and then rotated: of its
    first 2n channels, channel i turns with channel n + i, where n is the number of cosines.
    """

    heads: int
    kv_heads: int
    scale: float
    causal: bool = False
    window: int | None = None  # A query sees only the keys at most this far away.
    cap: float | None = None  # Scaled scores become cap × tanh(score / cap).
    bias: Weight | None = None  # (heads, 2 max_length − 1), by key − query + max_length − 1
    q_norm: Weight | None = None  # (head_dim,)
    k_norm: Weight | None = None
    norm_eps: float = 0
    only: Literal["first", "last"] | None = None  # q has just this token of each text, and so has the result.
    # The narrowest numbers that a backend may round q, k, v and the softmax to. It may also keep float32.
    precision: Literal["float32", "bfloat16", "int8"] = "float32"

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        self._require(len(inputs) in (3, 4), "q, k and v, and perhaps rotary angles")
        q, k, v, *angles = inputs
        self._require(
            0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0, "whole groups of heads"
        )
        head_dim = q.width // self.heads
        widths = [head_dim * count for count in (self.heads, self.kv_heads, self.kv_heads)]
        self._require([q.width, k.width, v.width] == widths, "heads of one width in q, k and v")
        self._require(all(a.width % 2 == 0 and a.width <= head_dim for a in angles), "angles that fit a head")
        self._require(not any(each.per_text for each in inputs[1:]), "keys and values for every token")
        self._require(q.per_text == bool(self.only), "a query for each token, or with `only` for each text")
        self._require(self.window is None or self.window >= 0, "a window of 0 or more")
        self._require(
            all(w.shape == (head_dim,) for w in (self.q_norm, self.k_norm) if w), "norms of one head"
        )
        distances = (self.heads, 2 * interface.max_length - 1)
        self._require(not self.bias or self.bias.shape == distances, f"a bias of shape {distances}")
        return [q]


@dataclass(frozen=True, eq=False)
class Pool(Step):
    """One row for each text, from its tokens' rows.

    `root` is their sum over the square root of their count, and `weighted` their mean with each token's
    position plus 1 as its weight. With `skips_prompt`, the prompt's tokens are left out, and with
    `padding_id` so are tokens of that id at a text's end. If that leaves none, `first` is token 0, and
    so is `last` with a `padding_id`; otherwise `last` is zeros, like a sum.
    """

    kind: Literal["first", "last", "mean", "max", "root", "weighted"]
    skips_prompt: bool = False
    padding_id: int | None = None

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        self._require(len(inputs) == 1 and not inputs[0].per_text, "one input, with a row for each token")
        return [ValueType(inputs[0].width, per_text=True)]


@dataclass(frozen=True, eq=False)
class Refine(Step):
    """x @ tableᵀ, given x and an upper bound on each product.

    The caller says how many of the largest it wants. A product that cannot be among them may keep its bound.
    """

    table: Weight

    def output_types(self, inputs: list[ValueType], interface: Interface) -> list[ValueType]:
        self._require(
            [each.width for each in inputs] == list(self.table.shape[::-1]), "x, and a bound for each row"
        )
        return inputs[1:]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A whole model: steps from token ids to answers. The answers are the last step's first output.

    A language model's `shortlist` can take the place of its last step where only the largest logits matter.
    """

    name: str
    steps: tuple[Step, ...]
    interface: Interface
    shortlist: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        expected = ValueType(self.interface.width, not self.interface.answers_tokens)
        if self.types[self.output] != expected:
            raise ShapeError(
                f"{self.name}: gives {self.types[self.output]}, and a {self.interface.task} {expected}"
            )

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.interface.task}, {self.parameters:,} weights>"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.steps), f"return {self.output}"])

    @property
    def output(self) -> str:
        return self.steps[-1].outputs[0]

    @cached_property
    def types(self) -> dict[str, ValueType]:
        """The shape of every value."""
        types: dict[str, ValueType] = {}
        for step in self.steps:
            if any(name not in types for name in step.inputs) or any(name in types for name in step.outputs):
                raise ShapeError(f"{self.name}: `{step}` must read earlier values, and define new ones")
            found = step.output_types([types[name] for name in step.inputs], self.interface)
            types.update(zip(step.outputs, found, strict=True))
        return types

    @cached_property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs that the steps call. Layers that share their weights share one."""
        return tuple(dict.fromkeys(step.graph for step in self.steps if isinstance(step, Call)))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(weight for step in self.steps for weight in step.weights))

    @cached_property
    def all_weights(self) -> tuple[Weight, ...]:
        """`weights`, followed by those that only the guards' exact graphs or the shortlist read."""
        exact = (weight for graph in self.graphs for weight in graph.all_weights)
        return tuple(
            dict.fromkeys([*self.weights, *exact, *(w for step in self.shortlist for w in step.weights)])
        )

    @property
    def decodes(self) -> bool:
        """Whether it is a language model in which no token depends on a later one."""
        attentions = (step for step in self.steps if isinstance(step, Attend))
        return self.interface.task == "language model" and all(step.causal for step in attentions)

    @property
    def parameters(self) -> int:
        return sum(weight.values.size for weight in self.weights)

    def with_graphs(self, change: Callable[[Graph], Graph]) -> "Model":
        """The model with `change(graph)` in place of each of its graphs."""
        changed = {graph: change(graph) for graph in self.graphs}
        steps = (
            dataclasses.replace(s, graph=changed[s.graph]) if isinstance(s, Call) else s for s in self.steps
        )
        return dataclasses.replace(self, steps=tuple(steps))

    def without_weights(self) -> "Model":
        """The model with a placeholder for each of `all_weights`, for work that needs only its structure."""
        empty = {weight: Weight.zeros(weight.name, *weight.facts) for weight in self.all_weights}
        graphs = {
            graph: from_record(to_record(graph), [empty[weight] for weight in graph.all_weights], graph.name)
            for graph in {step.graph for step in (*self.steps, *self.shortlist) if isinstance(step, Call)}
        }

        def emptied(step: Step) -> Step:
            changes: dict[str, Any] = {k: empty[v] for k, v in vars(step).items() if isinstance(v, Weight)}
            return dataclasses.replace(
                step, **({"graph": graphs[step.graph]} if isinstance(step, Call) else changes)
            )

        return Model(
            self.name, tuple(map(emptied, self.steps)), self.interface, tuple(map(emptied, self.shortlist))
        )
