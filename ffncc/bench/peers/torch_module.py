"""A block in the PyTorch calls that a model in transformers would make."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ffncc.ir import Graph, Routing, Weight
from ffncc.ir import nodes as n
from ffncc.ir.routing import NORMALIZE_EPS
from ffncc.ir.walk import walk
from ffncc.support.errors import UnsupportedError

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "mish": functional.mish,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
}


def block_module(graph: Graph, dtype: torch.dtype) -> torch.fx.GraphModule:
    """Makes a module of straight-line code, which costs no more Python than a hand-written one."""
    return _Writer(dtype).module(
        graph.output, [graph.inputs[n] for n in ("x", "residual") if n in graph.inputs]
    )


class _Writer:
    """Writes nodes as an FX graph. With `expert`, it writes only that expert's part of a mixture."""

    def __init__(self, dtype: torch.dtype, expert: int | None = None) -> None:
        self.dtype, self.expert = dtype, expert
        self.root, self.code = torch.nn.Module(), torch.fx.Graph()
        self.values: dict[n.Node, torch.fx.Node] = {}

    def module(self, output: n.Node, inputs: list[n.Node]) -> torch.fx.GraphModule:
        self.values = {node: self.code.placeholder(f"input{place}") for place, node in enumerate(inputs)}
        self.code.output(self.value(output))
        return torch.fx.GraphModule(self.root, self.code).eval()

    def value(self, node: n.Node) -> torch.fx.Node:
        if node not in self.values:
            self.values[node] = self.write(node)
        return self.values[node]

    def write(self, node: n.Node) -> torch.fx.Node:
        match node:
            case n.Bias(n.MatMul(x, w), b):
                return self.call(functional.linear, x, w, b)
            case n.MatMul(x, w):
                return self.call(functional.linear, x, w)
            case n.Bias(x, other) | n.Residual(x, other):
                return self.call(torch.add, x, other)
            case n.Scale(x, other) | n.Multiply(x, other):
                return self.call(torch.mul, x, other)
            case n.Activation(x, "quick_gelu", slope=slope):
                return self.call(torch.mul, x, self.call(torch.sigmoid, self.call(torch.mul, x, slope)))
            case n.Activation(x, function, slope=slope):
                return self.call(_ACTIVATIONS[function], x, *([slope] if slope else []))
            case n.Clip(x, low, high):
                return self.call(torch.clamp, x, low, high)
            case n.Norm(x, kind, eps, scale, bias, unit_offset):
                factor = scale and Weight(scale.name, scale.dense() + unit_offset)
                if kind == "layer":
                    return self.call(functional.layer_norm, x, (node.width,), factor, bias, eps)
                y = self.call(functional.rms_norm, x, (node.width,), factor, eps)
                return self.call(torch.add, y, bias) if bias else y
        if not isinstance(node, n.Combine):
            raise UnsupportedError(f"the benchmark has no PyTorch form of {node.op}")
        dispatch = next(inner for inner in walk(node) if isinstance(inner, n.Dispatch))
        self.root.add_module("mixture", _Mixture(node, dispatch, self.dtype))
        return self.code.call_module("mixture", (self.value(dispatch.x), self.value(node.choice.logits)))

    def call(self, function: Callable[..., Tensor], *arguments: object) -> torch.fx.Node:
        return self.code.call_function(function, tuple(map(self.argument, arguments)))

    def argument(self, value: object) -> torch.fx.node.Argument:
        if isinstance(value, Weight):
            name = f"weight{len(self.code.nodes)}"
            dense = value.dense(index=... if self.expert is None else self.expert)
            self.root.register_parameter(
                name, torch.nn.Parameter(torch.tensor(dense, dtype=self.dtype), False)
            )
            return self.code.get_attr(name)
        return self.value(value) if isinstance(value, n.Node) else value  # type: ignore[return-value]


class _Mixture(torch.nn.Module):
    """A loop over the experts that have tokens."""

    def __init__(self, combine: n.Combine, dispatch: n.Dispatch, dtype: torch.dtype) -> None:
        super().__init__()
        route = combine.choice
        self.rule, self.width = route.rule, combine.width
        self.bias = torch.tensor(route.bias.dense()) if route.bias else None
        self.experts = [
            _Writer(dtype, expert).module(combine.x, [dispatch]) for expert in range(route.experts)
        ]

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        chosen, shares = _route(self.rule, logits.flatten(0, -2).float(), self.bias)
        y = rows.new_zeros(len(rows), self.width)
        for expert in torch.unique(chosen).tolist():
            tokens, places = torch.where(chosen == expert)
            y.index_add_(
                0, tokens, self.experts[expert](rows[tokens]) * shares[tokens, places, None].to(y.dtype)
            )
        return y.view(*x.shape[:-1], self.width)


def _route(rule: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if rule.score == "sigmoid" else logits.softmax(-1)
    merit = scores if bias is None else scores + bias
    if rule.groups > 1:
        runs = merit.view(len(merit), rule.groups, -1)
        best = runs.topk(rule.group_top).values.sum(-1).topk(rule.top_groups).indices
        losers = torch.ones(runs.shape[:2], dtype=torch.bool).scatter(1, best, False)
        merit = runs.masked_fill(losers[..., None], -torch.inf).flatten(1)
    chosen = merit.topk(rule.top_k).indices
    shares = scores.gather(1, chosen)
    if rule.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + NORMALIZE_EPS)
    return chosen, shares * rule.scale
