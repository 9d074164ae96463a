"""The primitive nodes. Each is frozen, checks itself, and has one row of `width` numbers per token.

The token count is symbolic: no node knows it. Between `Dispatch` and `Combine` a token has one row
for each expert that it chose, and a node's `route` says whose choice that was.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ffncc.ir.activations import FUNCTIONS, SLOPES, find_form
from ffncc.ir.numbers import PackedInteger
from ffncc.ir.precision import Format
from ffncc.ir.rotation import LEAST_SIZE, MOST_SIZE
from ffncc.ir.routing import Routing
from ffncc.ir.scalars import SCALARS
from ffncc.ir.weights import Weight
from ffncc.support.errors import InputError, ShapeError
from ffncc.support.integers import round_up


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation and its value. Nodes compare by identity: two that look equal are two values."""

    def __post_init__(self) -> None:
        self._check()
        _ = self.width, self.route  # Known from the start, they never recurse through a long chain.

    def _check(self) -> None:
        """Raise if the arguments do not fit together."""

    def __repr__(self) -> str:
        return f"<{self.op} of width {self.width}>"

    def arguments(self) -> Iterator[tuple[str, object]]:
        return ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))

    def _items(self) -> Iterator[object]:
        for _, value in self.arguments():
            yield from value if isinstance(value, tuple) else (value,)

    @property
    def op(self) -> str:
        return type(self).__name__.lower()

    @cached_property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(item for item in self._items() if isinstance(item, Node))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(item for item in self._items() if isinstance(item, Weight))

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def route(self) -> "Route | None":
        return self.inputs[0].route if self.inputs else None

    def with_inputs(self, replacement: Callable[["Node"], "Node"]) -> "Node":
        """This node reading `replacement(input)` for each input; itself if none changes."""
        return self.rebuilt(replacement, lambda weight: weight)

    def rebuilt(self, source: Callable[["Node"], "Node"], weight: Callable[[Weight], Weight]) -> "Node":
        """Replaces inputs and weights in one step, since a node checks that their sizes agree."""

        def changed(value: object) -> object:
            match value:
                case tuple():
                    return tuple(map(changed, value))
                case Node():
                    return source(value)
                case Weight():
                    return weight(value)
            return value

        changes = {name: new for name, old in self.arguments() if (new := changed(old)) != old}
        return dataclasses.replace(self, **changes) if changes else self


def _check_shape(weight: Weight, shape: tuple[int, ...], route: "Route | None", role: str) -> None:
    expected = (route.experts, *shape) if route else shape
    if weight.shape != expected:
        raise ShapeError(f"{weight.name}: has shape {weight.shape}; expected {expected} for {role}")


def _check_rows(op: str, a: Node, b: Node, widths: tuple[int, ...]) -> None:
    if b.width not in widths:
        raise ShapeError(f"{op}: the operands have widths {a.width} and {b.width}; they must agree")
    if a.route is not b.route:
        raise ShapeError(f"{op}: the operands belong to different experts")


def _check_per_token(op: str, x: Node) -> None:
    if x.route:
        raise ShapeError(f"{op}: cannot stand between a dispatch and its combine")


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """A named input of a graph."""

    name: str
    size: int

    def _check(self) -> None:
        if not self.name.isidentifier() or self.size < 1:
            raise ShapeError(f"input {self.name!r}: needs a Python name, and a width of at least 1")

    @cached_property
    def width(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(Node):
    """x @ wᵀ, with each row's own expert's matrix where x is dispatched."""

    x: Node
    w: Weight

    def _check(self) -> None:
        axes = ("experts", "out", "in") if self.route else ("out", "in")
        role = f"a matrix stored as ({', '.join(axes)})"
        if len(self.w.shape) != len(axes):
            raise ShapeError(f"{self.w.name}: has shape {self.w.shape}; expected {role}")
        transposed = self.w.shape[-2] == self.x.width
        out = self.w.shape[-1] if transposed and self.w.shape[-1] != self.x.width else self.w.shape[-2]
        _check_shape(self.w, (out, self.x.width), self.route, role + ("; transpose it" if transposed else ""))

    @cached_property
    def width(self) -> int:
        return self.w.shape[-2]

    @property
    def flops_per_token(self) -> int:
        return 2 * self.x.width * self.width * (self.route.width if self.route else 1)


@dataclass(frozen=True, eq=False, repr=False)
class Bias(Node):
    """x + b, with one constant for each channel."""

    x: Node
    b: Weight

    def _check(self) -> None:
        _check_shape(self.b, (self.width,), self.route, "a bias")


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Node):
    """x * s, with one constant for each channel."""

    x: Node
    s: Weight

    def _check(self) -> None:
        _check_shape(self.s, (self.width,), self.route, "a scale")


@dataclass(frozen=True, eq=False, repr=False)
class Activation(Node):
    """An activation `function`, exactly or in the approximation that `form` names.

    `slope` is the one constant of the functions in `SLOPES`; by default their usual one.
    """

    x: Node
    function: str
    form: str | None = None
    slope: float | None = None

    def _check(self) -> None:
        if self.function not in FUNCTIONS:
            raise InputError(f"activation is {self.function!r}; set it to one of: {', '.join(FUNCTIONS)}")
        if self.function not in SLOPES or self.slope is None:
            object.__setattr__(self, "slope", SLOPES.get(self.function))
        if self.slope is not None and not 0 < self.slope < math.inf:
            raise InputError(f"activation slope is {self.slope}; it must be positive")
        find_form(self.function, self.form)


@dataclass(frozen=True, eq=False, repr=False)
class Clip(Node):
    """x, held between `low` and `high`."""

    x: Node
    low: float | None
    high: float

    def _check(self) -> None:
        if not -math.inf < (self.high if self.low is None else self.low) <= self.high < math.inf:
            raise InputError(f"clip: the limits {self.low} and {self.high} must be finite and in order")


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Node):
    """x * by, as in a gate. `by` has the width of `x`, or width 1 to scale a whole row."""

    x: Node
    by: Node

    def _check(self) -> None:
        _check_rows(self.op, self.x, self.by, (self.x.width, 1))


@dataclass(frozen=True, eq=False, repr=False)
class Residual(Node):
    """x + skip."""

    x: Node
    skip: Node

    def _check(self) -> None:
        _check_rows(self.op, self.x, self.skip, (self.x.width,))


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Node):
    """A function from `SCALARS` of values, weight vectors and numbers. Width 1 broadcasts to any width."""

    function: str
    operands: tuple[Node | Weight | float, ...]

    def _check(self) -> None:
        if self.function not in SCALARS:
            raise InputError(
                f"pointwise: unknown function {self.function!r}; there are: {', '.join(SCALARS)}"
            )
        if len(self.operands) != SCALARS[self.function].operands or not self.inputs:
            raise ShapeError(
                f"{self.function}: takes {SCALARS[self.function].operands} operands, one of them a value"
            )
        for source in self.inputs:
            _check_rows(self.function, self, source, (self.width, 1))
        for weight in self.weights:
            _check_shape(weight, (self.width,), self.route, f"an operand of {self.function}")

    @cached_property
    def width(self) -> int:
        return max([*(source.width for source in self.inputs), *(w.shape[-1] for w in self.weights)])

    @property
    def jumps(self) -> bool:
        return SCALARS[self.function].jumps


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Node):
    """The channels `range(start, stop, step)`."""

    x: Node
    start: int
    stop: int
    step: int = 1

    def _check(self) -> None:
        if not self.step or not self.width or not all(0 <= self.channels[i] < self.x.width for i in (0, -1)):
            raise ShapeError(
                f"slice: {self.start}:{self.stop}:{self.step} is no part of {self.x.width} channels"
            )

    @property
    def channels(self) -> range:
        return range(self.start, self.stop, self.step)

    @cached_property
    def width(self) -> int:
        return len(self.channels)


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """The channels of `parts`, side by side."""

    parts: tuple[Node, ...]

    def _check(self) -> None:
        if not self.parts:
            raise ShapeError("concat: has no parts")
        for part in self.parts:
            _check_rows(self.op, self.parts[0], part, (part.width,))

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """The sum or the largest of a row's channels. A NaN among them gives NaN."""

    x: Node
    kind: Literal["sum", "max"]

    def _check(self) -> None:
        if self.kind not in ("sum", "max"):
            raise InputError(f"reduce: kind is {self.kind!r}; use sum or max")

    @cached_property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Node):
    """x / sqrt(mean(x²) + eps) * scale + bias, after subtracting the mean if `kind` is layer.

    With `unit_offset` the factor is 1 + scale.
    """

    x: Node
    kind: Literal["layer", "rms"]
    eps: float
    scale: Weight | None = None
    bias: Weight | None = None
    unit_offset: bool = False

    def _check(self) -> None:
        _check_per_token(self.op, self.x)
        if self.kind not in ("layer", "rms") or not 0 <= self.eps < math.inf:
            raise InputError(f"norm: kind is {self.kind!r}, eps {self.eps}; use layer or rms, and eps >= 0")
        for weight in self.weights:
            _check_shape(weight, (self.width,), None, "a norm")


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Node):
    """The Hadamard transform of each run of `size` channels, for the `Quantize` that reads it."""

    x: Node
    size: int

    def _check(self) -> None:
        if not LEAST_SIZE <= self.size <= MOST_SIZE or self.size & (self.size - 1):
            raise InputError(
                f"rotate: size is {self.size}; use a power of 2 from {LEAST_SIZE} to {MOST_SIZE}"
            )

    @cached_property
    def width(self) -> int:
        return round_up(self.x.width, self.size)


@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Node):
    """Each row rounded to `format`, for the matmuls that read it."""

    x: Node
    format: Format

    def _check(self) -> None:
        if isinstance(self.format.number, PackedInteger):
            raise InputError(f"quantize: {self.format} is only for weights")


@dataclass(frozen=True, eq=False, repr=False)
class Noise(Node):
    """The rounding noise of a row that was rounded to integers: step² / 12 + `ratio` × its sum of squares.

    That is the variance of its product with a row of weights of norm 1, whose own rounding errors have
    the variance `ratio`.
    """

    x: Node
    ratio: Weight

    def _check(self) -> None:
        _check_shape(self.ratio, (1,), self.route, "a ratio")
        if not isinstance(self.x, Quantize) or not self.x.format.is_integer or self.x.format.group:
            raise ShapeError("noise: its operand must be rounded to integers with one scale for each row")

    @cached_property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Route(Node):
    """The numbers of the experts that each token chooses."""

    logits: Node
    rule: Routing
    bias: Weight | None = None

    def _check(self) -> None:
        _check_per_token(self.op, self.logits)
        self.rule.validate(self.experts)
        if self.bias:
            _check_shape(self.bias, (self.experts,), None, "a routing bias")

    @property
    def experts(self) -> int:
        return self.logits.width

    @cached_property
    def width(self) -> int:
        return self.rule.top_k


@dataclass(frozen=True, eq=False, repr=False)
class Dispatch(Node):
    """A copy of each token for each expert that it chose."""

    x: Node
    choice: Node

    def _check(self) -> None:
        _check_per_token(self.op, self.x)
        if not isinstance(self.choice, Route):
            raise ShapeError("dispatch: the choice must be a route")

    @cached_property
    def route(self) -> Route:
        assert isinstance(self.choice, Route)
        return self.choice


@dataclass(frozen=True, eq=False, repr=False)
class Combine(Node):
    """The sum of a token's experts' rows, weighted by the route's shares, or by their `squares`."""

    x: Node
    squares: bool = False

    def _check(self) -> None:
        if not self.x.route:
            raise ShapeError("combine: its operand must come from a dispatch")

    @property
    def choice(self) -> Route:
        assert self.x.route
        return self.x.route

    @cached_property
    def route(self) -> None:
        return None
