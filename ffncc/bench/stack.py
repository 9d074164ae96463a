"""The stack that a contender runs: enough layers of one block that their weights come from memory."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ffncc.bench.suite import BlockSource
from ffncc.bench.variants import variant
from ffncc.ir import Array, Graph
from ffncc.support.machine import cache_bytes

Layer = Callable[..., Any]

_LEAST_STACK_BYTES = 128 << 20
_CACHE_MULTIPLE = 3  # Caches do not evict strictly by age, so a stack only a little larger would often hit.
_MOST_LAYERS = 1024
# A pass stops short of the stack's end after this much arithmetic, and the next goes on from there.
_PASS_FLOPS = 8e9
_LEAST_PASS_FLOPS = 1e5  # Below this, a pass repeats its calls, or the clock's own cost would show.


def default_stack_bytes() -> int:
    return max(_LEAST_STACK_BYTES, _CACHE_MULTIPLE * max(cache_bytes().values(), default=0))


@dataclass(frozen=True)
class Setup:
    """A runner's settings: its `Contender`'s choices, and for a stack its size and its block's source."""

    threads: int
    stack_bytes: int = 0
    form: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)
    checkout: Path | None = None
    block: BlockSource | None = None

    def import_ffncc(self) -> tuple[ModuleType, str]:
        """The ffncc to race, and its version. A checkout replaces this one for all later imports.

        The modules that are running, such as this one, keep what they have imported.
        """
        if self.checkout:
            for name in [name for name in sys.modules if name.startswith("ffncc")]:
                del sys.modules[name]
            sys.path[:0] = str(self.checkout), str(self.checkout / "backends")
        ffncc = import_module("ffncc")
        return ffncc, ffncc.__version__ + (f" in {self.checkout}" if self.checkout else "")

    def layer_count(self, layer_bytes: float) -> int:
        return min(max(1, math.ceil(self.stack_bytes / layer_bytes)), _MOST_LAYERS)

    def variants(self, graph: Graph, layer_bytes: float) -> Iterator[Graph]:
        return (variant(graph, number) for number in range(self.layer_count(layer_bytes)))


class Stack:
    """The layers that one runtime is timed on. A subclass fills `layers`, and converts arrays."""

    version: str
    layers: Sequence[Layer]
    # Whether each layer has work of its own to do on first seeing a token count.
    prepares_each_layer = False
    predicted: float | None = None  # by ffncc's cost model: the time, as a share of float32's

    def __init__(self, graph: Graph, setup: Setup) -> None:
        self.flops_per_token = graph.flops_per_token
        self._touched = False

    def to_runtime(self, rows: Array) -> Any:
        return rows

    def to_array(self, output: Any) -> Array:
        return np.asarray(output)

    def specialize(self, inputs: Sequence[Any]) -> None:
        """Builds `layers` for this token count, in a runtime that needs that."""

    def warm_up(self, batches: Sequence[Sequence[Array]], rows: slice) -> tuple[list[Array], dict[str, Any]]:
        """Get ready to time `batches`. Gives those `rows` of the first and last layers' first outputs."""
        inputs = [[self.to_runtime(array) for array in batch] for batch in batches]
        self._calls: Iterator[Layer] = iter(())
        self.specialize(inputs[0])
        calls = [partial(layer, *batch) for batch in inputs for layer in self.layers]
        tokens = len(batches[0][0])
        flops = tokens * self.flops_per_token
        whole = max(len(calls), math.ceil(_LEAST_PASS_FLOPS / flops))
        self._pass_length = min(whole, math.ceil(_PASS_FLOPS / flops))
        outputs = []
        for place, call in enumerate(calls[: len(self.layers)]):
            if place in (0, len(self.layers) - 1):
                outputs.append(self.to_array(call()).reshape(tokens, -1)[rows].copy())
            elif self.prepares_each_layer or not self._touched:
                call()
        self._calls, self._touched = itertools.cycle(calls), True
        facts = {"version": self.version, "layers": len(self.layers), "calls": self._pass_length}
        return outputs, facts | {"predicted": self.predicted}

    def run(self) -> None:
        for call in itertools.islice(self._calls, self._pass_length):
            call()
