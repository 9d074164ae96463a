"""The blocks that are raced, with seeded weights."""

import dataclasses
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import ffncc
from ffncc.ir import Graph
from ffncc.support.errors import InputError

SUITE = {
    "transformer": "relu:512x2048",
    "minilm": "gelu:384x1536",
    "bert": "gelu:768x3072",
    "smollm2": "swiglu:576x1536:bfloat16",
    "llama-1b": "swiglu:2048x8192:bfloat16",
}
TOKENS = (1, 8, 128, 1024)


@dataclasses.dataclass(frozen=True)
class BlockSource:
    """The arguments of `ffncc.load`, with which another process or checkout makes the same block."""

    name: str
    source: str | Mapping[str, object]
    choice: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the layer, stack and revision

    def load(self, package: ModuleType = ffncc) -> Graph:
        graph: Graph = package.load(self.source, **self.choice)
        return graph

    def graph(self) -> Graph:
        """Loads the block. A spec that is a mapping gets `name`, since it has none."""
        graph = self.load()
        return graph if isinstance(self.source, str) else Graph(graph.outputs, self.name)


def shape_spec(shape: str) -> dict[str, object]:
    """A name in `SUITE`, or ACTIVATION:D_MODELxD_FF[:DTYPE]: LLaMA's form if gated, otherwise BERT's."""
    found = re.fullmatch(r"(\w+):(\d{1,9})x(\d{1,9})(?::(\w+))?", SUITE.get(shape.lower(), shape.lower()))
    if not found:
        raise InputError(
            f"shape is {shape!r}; set it to one of: {', '.join(SUITE)}, "
            "or to your own, such as gelu:1024x4096 or swiglu:896x4864:bfloat16"
        )
    activation, d_model, d_ff, dtype = found.groups()
    gated = activation.endswith("glu")
    return {
        "d_model": int(d_model),
        "d_ff": int(d_ff),
        "activation": activation,
        "bias": not gated,
        "residual": True,
        "norm": {"kind": "rms" if gated else "layer", "position": "pre" if gated else "post", "eps": 1e-5},
        "weights": "random",
        "dtype": dtype,
    }


def shape_block(shape: str) -> BlockSource:
    return BlockSource(shape, shape_spec(shape))
