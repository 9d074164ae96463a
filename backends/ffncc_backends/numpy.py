"""The NumPy backend: the IR's own meaning, computed in float32."""

from dataclasses import dataclass

import numpy as np

from ffncc.backend import Abilities
from ffncc.ir import Array, Graph, Weight
from ffncc.ir.model import Model
from ffncc.ir.model_reference import answers_of
from ffncc.ir.reference import outputs_of
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.options import Options

_TOKENS_AT_ONCE = 1024  # Bounds the memory for values on the way.
_RUNTIME = {"runtime": f"NumPy {np.__version__}"}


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
        return _RUNTIME

    def unpack(self) -> list[Weight]:
        return list(self.graph.all_weights)


@dataclass(frozen=True)
class NumpyModel:
    """A kernel that interprets its model's steps."""

    model: Model

    runs_here = True

    def __call__(self, batch: Batch) -> Array:
        pieces = batch.pieces(_TOKENS_AT_ONCE)
        return np.concatenate([answers_of(self.model, piece, np.float32) for piece in pieces])

    def describe(self) -> dict[str, str]:
        return _RUNTIME


def _require_native(options: Options) -> None:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the numpy backend has only 'native'")


def build(graph: Graph, options: Options) -> NumpyKernel:
    _require_native(options)
    return NumpyKernel(graph)


def build_model(model: Model, options: Options) -> NumpyModel:
    _require_native(options)
    return NumpyModel(model)


def abilities(options: Options) -> Abilities:
    """Offers the planner nothing: NumPy computes any precision, and gains no speed from one."""
    return Abilities(guards=True)
