"""The accuracy contract: how far an output is from the graph as written, computed in float64."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ffncc.ir import Array, Graph, Node, Pointwise, Quantize, Route
from ffncc.ir.probes import probes
from ffncc.ir.reference import evaluate, outputs_of, trace
from ffncc.support.arrays import side_by_side

Run = Callable[..., Sequence[Array]]

ULP = float(np.finfo(np.float32).eps)
# Where the maths cancels, a token may be this many times as wrong as the unfused float32 graph.
CANCELLATION_FACTOR = 4
# That graph's error on one token is partly luck, so it is the worst of this many runs.
ROUNDING_DRAWS = 8
# Kernels may flush values under 2^-125 to zero, and weights then scale the loss a little.
_FLUSHED = 2.0**-115
# A float32 dot product is within this many ulp of the row's largest logit, at any real depth.
_LOGIT_ULPS = 32
_TIE_DRAWS = 64
# In a graph that rounds or compares, a value near a tie may go either way. This nudge is sure to flip a few.
_FLIPPING_ULPS = 512
_TOKENS_AT_ONCE = 512  # Bounds the memory for float64 values.


def token_errors(y: Array, exact: Array) -> Array:
    """Each token's ‖y − exact‖ / ‖exact‖. NaN in place of a number, or the reverse, is infinitely wrong."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        holds = np.isfinite(rounded)
        distance = np.linalg.norm(np.where(holds, y - exact, 0), axis=-1)
        errors = np.where(distance == 0, 0, distance / np.linalg.norm(np.where(holds, exact, 0), axis=-1))
    # Whether an infinity meets a zero or another infinity depends on the order of a sum.
    broken = ~holds.all(axis=-1)
    errors[broken] = np.where((np.isfinite(y) & ~holds)[broken].any(axis=-1), np.inf, 0)
    return np.where(np.isnan(errors), np.inf, errors)


def tolerance_for(error: float) -> float:
    """A round number a little above `error`, to suggest to a user."""
    return float(f"{1.15 * error:.2g}")


@dataclass(frozen=True)
class Measurement:
    """The result of a check. `token` is the worst that fails or, if none does, the worst of all."""

    error: float
    token: int
    ok: bool
    excused: int = 0  # tokens past the tolerance that pass because the maths cancels


class Reference:
    """The float64 answers for `rows` (one array for each input, by default the probes), to check against.

    Outputs lie side by side in one array, and each is judged by itself. `label` names the rows.
    """

    def __init__(self, graph: Graph, *rows: Array, label: str = "probe") -> None:
        self.graph = graph.expanded()
        self.rows = rows or probes(graph.ports)
        self.tokens = len(self.rows[0])
        self.label = f"{self.tokens} {label} token{'s' * (self.tokens != 1)}"
        self._allowances: dict[int, Array] = {}

    def inputs(self, tokens: Array | slice) -> list[Array]:
        return [rows[tokens] for rows in self.rows]

    @cached_property
    def exact(self) -> Array:
        pieces = (slice(start, start + _TOKENS_AT_ONCE) for start in range(0, self.tokens, _TOKENS_AT_ONCE))
        return np.concatenate([evaluate(self.graph, *self.inputs(piece)) for piece in pieces])

    def errors(self, y: Array, exact: Array) -> Array:
        """Returns the error of each token and output."""
        split = self.graph.ports.split
        return np.stack(list(map(token_errors, split(y), split(exact))), axis=-1)

    def sizes(self, y: Array) -> Array:
        """The norm of each token's outputs."""
        return np.stack([np.linalg.norm(part, axis=-1) for part in self.graph.ports.split(y)], axis=-1)

    def check(self, kernel: Run, tolerance: float, counts: Sequence[int] = ()) -> Measurement:
        """Returns the worst result of one batch with all the rows, and of batches of `counts` tokens."""
        results = [self.check_batch(kernel, tolerance, count) for count in (self.tokens, *counts)]
        return max(results, key=lambda result: (not result.ok, result.error))

    def check_batch(self, kernel: Run, tolerance: float, count: int) -> Measurement:
        """Run `kernel` on `count` tokens, repeating the rows as needed."""
        tokens = np.arange(count) % self.tokens
        return self.measure(side_by_side(kernel(*self.inputs(tokens))), tolerance, tokens)

    def measure(self, y: Array, tolerance: float, tokens: Array | None = None) -> Measurement:
        """Judge `y`, whose rows are the outputs for `tokens`; by default for all, in order."""
        tokens = np.arange(self.tokens) if tokens is None else tokens
        exact = self.exact[tokens]
        if y.shape != exact.shape:
            return Measurement(math.inf, 0, False)
        errors = self.errors(y, exact)
        worst = errors.max(axis=-1)
        excused = 0
        for row in np.argsort(-worst)[: np.count_nonzero(worst > tolerance)]:
            token = int(tokens[row])
            for answer in self._tied_answers(token):
                worst[row] = min(worst[row], self.errors(y[row, None], answer).max())
            if worst[row] > tolerance:
                near = self.sizes(y[row] - exact[row]) <= self.allowance(token)
                if not (near | (errors[row] <= tolerance)).all():
                    return Measurement(float(worst[row]), token, False)
                excused += 1
        row = int(np.argmax(worst))
        return Measurement(float(worst[row]), int(tokens[row]), True, excused)

    def _tied_answers(self, token: int) -> Iterator[Array]:
        """The exact output for each other choice of experts that float32 rounding could lead to."""
        inputs, rng = self.inputs(slice(token, token + 1)), np.random.default_rng(0)
        for route in (node for node in self.graph.nodes if isinstance(node, Route)):
            values = trace(self.graph, *inputs)
            logits, bias = values[route.logits], route.bias.dense(np.float64) if route.bias else np.zeros(1)
            nudges = ULP * rng.uniform(-1, 1, (2, _TIE_DRAWS, route.experts))
            with np.errstate(all="ignore"):
                # Scores round too: a sigmoid is exactly 1 for every logit above 17.
                merit = route.rule.scores(logits) + np.abs(bias)
                moved = logits + _LOGIT_ULPS * np.abs(logits).max() * nudges[0]
                choices = np.sort(route.rule.choose(moved, bias + 2 * merit * nudges[1]))
            for choice in np.unique(choices, axis=0):
                if set(choice) != set(values[route][0]):
                    yield side_by_side(outputs_of(self.graph, *inputs, given={route: choice[None]}))

    def allowance(self, token: int) -> Array:
        """How far from exact each of a token's outputs may be, however small exact is."""
        if token not in self._allowances:
            with np.errstate(all="ignore"):
                distances = self.sizes(self._float32_outputs(token) - self.exact[token])
            worst = np.where(np.isfinite(distances), distances, 0).max(axis=0)
            self._allowances[token] = CANCELLATION_FACTOR * worst + _FLUSHED
        return self._allowances[token]

    def _float32_outputs(self, token: int) -> Array:
        """Runs the unfused float32 graph on one token: as it is, then with last bits rounded other ways."""
        inputs, rng = self.inputs(np.full(ROUNDING_DRAWS, token)), np.random.default_rng(0)
        # The experts stay those of float64, so that a tie does not pass for rounding error.
        routes = [node for node in self.graph.nodes if isinstance(node, Route)]
        given: dict[Node, Array] = {route: trace(self.graph, *inputs)[route] for route in routes}

        def disturb(node: Node, value: Array) -> Array:
            if _jumps(node):
                return value
            nudge = ULP * rng.uniform(-1, 1, value.shape)
            nudge[0] = 0
            flips = any(map(_jumps, self.graph.readers[node]))
            return np.asarray(value * (1 + nudge * (_FLIPPING_ULPS if flips else 1)), np.float32)

        return side_by_side(outputs_of(self.graph, *inputs, dtype=np.float32, given=given, disturb=disturb))


def _jumps(node: Node) -> bool:
    return isinstance(node, Quantize) or (isinstance(node, Pointwise) and node.jumps)
