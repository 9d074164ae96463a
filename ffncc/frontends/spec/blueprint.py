"""Builds the graph of a spec from its tensors, which stay unread until then."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from ffncc.frontends.spec import layout
from ffncc.frontends.spec.schema import Spec
from ffncc.frontends.tensors import LazyTensor, Region
from ffncc.frontends.wording import blaming
from ffncc.ir import Graph, Routing, Weight
from ffncc.ir.block import Block, Dense, FeedForward, Mixture, Normalizer
from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.support.errors import InputError, OutOfMemoryError, needing_memory
from ffncc.support.machine import allowed_memory

MAX_WEIGHTS = 1 << 36  # A layer of DeepSeek-V3 has 11 billion.


class Blueprint:
    """A block whose names and shapes are checked, and whose weights are not yet read.

    `tensors` goes by the spec's names, as the graph's weights will.
    """

    def __init__(self, name: str, spec: Spec, tensors: Mapping[str, LazyTensor]) -> None:
        if spec.gated is None:
            spec = spec.model_copy(update={"gated": any(matrix in tensors for matrix in layout.GATED)})
        self.name, self.spec, self.tensors = name, spec, tensors
        with blaming(name):
            layout.check_names(spec, tensors)
            for tensor in tensors.values():
                if tensor.dtype not in FLOAT_DTYPES and tensor.dtype.kind not in "fiu":
                    raise InputError(f"{tensor.name} holds {tensor.dtype.name}; expected real numbers")
            self.sizes = layout.check_shapes(spec, tensors)
            count = sum(math.prod(tensor.shape) for tensor in tensors.values())
            if count > MAX_WEIGHTS:
                raise InputError(f"has {count:,} weights, past the limit of {MAX_WEIGHTS:,}")
            self.outline = self._assemble({key: placeholder(key, tensors[key]) for key in tensors})
            """The graph, with zeros that take no memory in place of the tensors."""

    def graph(self) -> Graph:
        """Reads every tensor into a graph, which shares no memory with a file or the user's arrays."""
        check_memory(self.name, self.outline.weights)
        return self._assemble({key: self.weight(key) for key in self.tensors})

    def weight(self, key: str, region: Region = ()) -> Weight:
        """A checked copy of one weight, or of a part of it. Only that part of a file is read."""
        with blaming(self.name):
            return read_weight(key, self.tensors[key], region)

    def _assemble(self, weights: Mapping[str, Weight]) -> Graph:
        spec = self.spec

        def norm(name: str, *positions: str) -> Normalizer | None:
            if spec.norm is None or spec.norm.position not in positions:
                return None
            scale, bias = weights.get(f"{name}_scale"), weights.get(f"{name}_bias")
            return Normalizer(spec.norm.kind, spec.norm.eps, scale, bias, spec.norm.unit_offset)

        skip: Literal["x", "residual"] = "residual" if spec.residual == "parallel" else "x"
        return Block(
            self.sizes["d_model"],
            _core(spec, weights),
            skip if spec.residual else None,
            pre_norm=norm("norm", "pre", "sandwich"),
            sandwich_norm=norm("sandwich", "sandwich"),
            layer_scale=weights.get("layer_scale"),
            post_norm=norm("norm", "post"),
        ).graph(self.name)


def read_weight(name: str, tensor: LazyTensor, region: Region = ()) -> Weight:
    """A checked copy of a tensor, or of a part of it."""
    with needing_memory(f"reading {tensor.name}"):
        values = np.require(tensor.read(region), requirements=["C", "ALIGNED", "OWNDATA"])
        return replace(Weight.checked(tensor.name, values, copy=False), name=name)


def placeholder(name: str, tensor: LazyTensor) -> Weight:
    """Zeros that take no memory, of the shape and type that `read_weight` would give."""
    dtype = tensor.dtype if tensor.dtype in FLOAT_DTYPES else np.dtype(np.float32)
    return Weight(name, np.broadcast_to(np.zeros((), dtype), tensor.shape))


def check_memory(name: str, weights: Iterable[Weight]) -> None:
    """Refuses weights that would not fit in memory."""
    needed, memory = sum(weight.nbytes for weight in weights), allowed_memory()
    if needed > memory:
        raise OutOfMemoryError(
            f"{name}: the weights take {needed / 2**30:,.1f} GiB, "
            f"and this machine has {memory / 2**30:,.1f} GiB of memory for the process"
        )


def _core(spec: Spec, weights: Mapping[str, Weight]) -> FeedForward | Mixture:
    def dense(name: str) -> Dense:
        return Dense(weights[name], weights.get(layout.bias_of(name)))

    def network(prefix: str) -> FeedForward:
        *gate, up, down = (dense(prefix + name) for name in (layout.GATED if spec.gated else layout.PLAIN))
        slope = spec.slope
        return FeedForward(up, down, spec.activation, gate[0] if gate else None, spec.limit, slope)

    if (rule := spec.experts) is None:
        return network("")
    return Mixture(
        dense("w_router"),
        Routing(
            rule.top_k,
            rule.score,
            rule.normalize,
            rule.scale,
            rule.groups,
            rule.top_groups or 1,
            rule.group_top,
        ),
        network(""),
        weights.get("choice_bias"),
        network(layout.SHARED) if any(name.startswith(layout.SHARED) for name in weights) else None,
        Dense(weights["shared_switch"]) if "shared_switch" in weights else None,
    )
