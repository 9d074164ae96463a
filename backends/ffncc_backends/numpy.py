"""The NumPy backend: the IR's own meaning, computed in float32."""

from dataclasses import dataclass

import numpy as np

from ffncc.backend import Abilities
from ffncc.ir import Array, Graph, Weight
from ffncc.ir.reference import outputs_of
from ffncc.support.errors import InputError
from ffncc.support.options import Options

_TOKENS_AT_ONCE = 1024  # Bounds the memory for values on the way.


@dataclass(frozen=True)
class NumpyKernel:
    """A kernel that interprets its graph."""

    graph: Graph

    runs_here = True

    def __call__(self, *inputs: Array) -> list[Array]:
        tokens = len(inputs[0])
        outputs = [np.empty((tokens, width), np.float32) for width in self.graph.ports.outputs]
        for start in range(0, tokens, _TOKENS_AT_ONCE):
            piece = slice(start, start + _TOKENS_AT_ONCE)
            values = outputs_of(self.graph, *(rows[piece] for rows in inputs), dtype=np.float32)
            for output, value in zip(outputs, values, strict=True):
                output[piece] = value
        return outputs

    def describe(self) -> dict[str, str]:
        return {"runtime": f"NumPy {np.__version__}"}

    def unpack(self) -> list[Weight]:
        return list(self.graph.all_weights)


def build(graph: Graph, options: Options) -> NumpyKernel:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the numpy backend has only 'native'")
    return NumpyKernel(graph)


def abilities(options: Options) -> Abilities:
    """Offers the planner nothing: NumPy computes any precision, and gains no speed from one."""
    return Abilities(guards=True)
