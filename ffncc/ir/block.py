"""Describes a feed-forward sublayer by its parts. Frontends fill these in, and get a graph from them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ffncc.ir import nodes as n
from ffncc.ir.graph import Graph
from ffncc.ir.routing import Routing
from ffncc.ir.weights import Weight


@dataclass(frozen=True)
class Dense:
    """A linear layer."""

    weight: Weight
    bias: Weight | None = None

    def __call__(self, x: n.Node) -> n.Node:
        product = n.MatMul(x, self.weight)
        return n.Bias(product, self.bias) if self.bias else product


@dataclass(frozen=True)
class FeedForward:
    """An FFN: down(act(up(x))), or with a gate down(act(gate(x)) * up(x)).

    With a `limit` L the gated form is gpt-oss's: act(min(gate, L)) * (clip(up, -L, L) + 1).
    """

    up: Dense
    down: Dense
    activation: str
    gate: Dense | None = None
    limit: float | None = None
    slope: float | None = None

    def __call__(self, x: n.Node) -> n.Node:
        if self.gate is None:
            return self.down(n.Activation(self.up(x), self.activation, slope=self.slope))
        gate, up = self.gate(x), self.up(x)
        if self.limit is not None:
            w = self.up.weight
            ones = Weight(f"{w.name}.offset", np.broadcast_to(np.float32(1), w.shape[:-1]))
            gate, up = n.Clip(gate, None, self.limit), n.Bias(n.Clip(up, -self.limit, self.limit), ones)
        return self.down(n.Multiply(n.Activation(gate, self.activation, slope=self.slope), up))


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, whose `experts` has stacked weights."""

    router: Dense
    rule: Routing
    experts: FeedForward
    choice_bias: Weight | None = None
    shared: FeedForward | None = None  # sees every token, and is scaled by sigmoid(shared_gate(x))
    shared_gate: Dense | None = None

    def __call__(self, x: n.Node) -> n.Node:
        routed = n.Combine(self.experts(n.Dispatch(x, n.Route(self.router(x), self.rule, self.choice_bias))))
        if self.shared is None:
            return routed
        shared = self.shared(x)
        if self.shared_gate:
            shared = n.Multiply(shared, n.Activation(self.shared_gate(x), "sigmoid"))
        return n.Residual(shared, routed)


@dataclass(frozen=True)
class Normalizer:
    """The parameters of a layer norm or an RMS norm."""

    kind: Literal["layer", "rms"]
    eps: float
    scale: Weight | None = None
    bias: Weight | None = None
    unit_offset: bool = False

    def __call__(self, x: n.Node) -> n.Node:
        return n.Norm(x, self.kind, self.eps, self.scale, self.bias, self.unit_offset)


@dataclass(frozen=True)
class Block:
    """A sublayer: post_norm(skip + layer_scale * sandwich_norm(core(pre_norm(x)))), less any absent parts.

    `residual` names the input that is the skip: "x", or "residual" for a parallel block.
    """

    d_model: int
    core: Dense | FeedForward | Mixture
    residual: Literal["x", "residual"] | None = None
    pre_norm: Normalizer | None = None
    sandwich_norm: Normalizer | None = None
    layer_scale: Weight | None = None
    post_norm: Normalizer | None = None

    def graph(self, name: str = "block") -> Graph:
        x = n.Input("x", self.d_model)
        y = self.core(self.pre_norm(x) if self.pre_norm else x)
        if self.sandwich_norm:
            y = self.sandwich_norm(y)
        if self.layer_scale:
            y = n.Scale(y, self.layer_scale)
        if self.residual:
            y = n.Residual(y, x if self.residual == "x" else n.Input("residual", y.width))
        return Graph(self.post_norm(y) if self.post_norm else y, name)
