"""The NumPy backend: the IR's own meaning, computed in float32."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ffncc.backend import Abilities, KeyValueCache
from ffncc.ir import Array, Graph, Weight
from ffncc.ir.model import Attend, Model, Step
from ffncc.ir.model_reference import answers_of, attend, compute_step, run_steps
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


@dataclass
class NumpyCache:
    """A text's ids so far, and for each attention the keys, values and angles that it was given."""

    ids: list[int] = field(default_factory=list)
    inputs: dict[Step, list[Array]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.ids)

    def truncate(self, length: int) -> None:
        del self.ids[length:]
        self.inputs = {step: [rows[:length] for rows in kept] for step, kept in self.inputs.items()}


class NumpyDecoder(NumpyModel):
    """A language model's kernel, which also says what a cache means."""

    def new_cache(self) -> KeyValueCache:
        return NumpyCache()

    def next_logits(self, batch: Batch, caches: Sequence[KeyValueCache], best: int = 0) -> Array:
        texts = zip(caches, batch.rows(), strict=True)
        return np.stack([self._extend(cache, batch.ids[rows]) for cache, rows in texts])

    @np.errstate(all="ignore")
    def _extend(self, cache: KeyValueCache, ids: Array) -> Array:
        assert isinstance(cache, NumpyCache)
        cache.ids += ids.tolist()
        text = Batch.of([cache.ids])

        def run(step: Step, inputs: list[Array]) -> list[Array]:
            if not isinstance(step, Attend):  # A step without inputs reads the whole text's ids.
                return [rows[-len(ids) :] for rows in compute_step(step, inputs, text, np.float32)]
            q, *new = inputs
            earlier = cache.inputs.get(step, [rows[:0] for rows in new])
            cache.inputs[step] = [np.concatenate(both) for both in zip(earlier, new, strict=True)]
            return [attend(step, q, *cache.inputs[step])]

        return np.array(run_steps(self.model, run)[-1])


def _require_native(options: Options) -> None:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the numpy backend has only 'native'")


def build(graph: Graph, options: Options) -> NumpyKernel:
    _require_native(options)
    return NumpyKernel(graph)


def build_model(model: Model, options: Options) -> NumpyModel:
    _require_native(options)
    return (NumpyDecoder if model.decodes else NumpyModel)(model)


def abilities(options: Options) -> Abilities:
    """Offers the planner nothing: NumPy computes any precision, and gains no speed from one."""
    return Abilities(guards=True)
