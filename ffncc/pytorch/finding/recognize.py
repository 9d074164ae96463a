"""Turns a trace's symbols into a graph, through the shared terms, and says what kind of block that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ffncc import ir
from ffncc.compiler.check import Reference
from ffncc.frontends.describe import is_rescaling
from ffncc.frontends.terms import (
    Constant,
    NotRowwise,
    Tensor,
    Terms,
    between,
    input_widths,
    lift,
    shared_weight,
)
from ffncc.frontends.terms.arguments import leaves
from ffncc.frontends.tracing.torch.translate import separate_target, translate
from ffncc.ir import Bias, Graph, Input, MatMul, Norm, Residual, Scale
from ffncc.ir.reference import evaluate
from ffncc.ir.scalars import SCALARS
from ffncc.passes.split import split_matmuls
from ffncc.pytorch.code.symbols import VIEWS, Symbol, Tape
from ffncc.pytorch.code.tracing import MOST_MATRICES, parameter_of
from ffncc.pytorch.finding.sites import Kind
from ffncc.pytorch.weights.parameters import Parameters, Slot, Views, views_of

_PRODUCTS = ("linear", "matmul", "einsum")
_STABLE = 1e-5  # A kernel is compared with PyTorch's float32, so the two must not round far apart.


def recognize(
    tape: Tape, output: Symbol, inputs: Sequence[Symbol], parameters: Parameters, name: str
) -> tuple[Graph, dict[Slot, Views], tuple[int, ...]]:
    """Gives the graph, its parameters, and the places in `inputs` of its x and residual, or raises."""
    terms = Terms()
    values: dict[Symbol, Any] = {s: Tensor.input(terms, str(place), None) for place, s in enumerate(inputs)}
    sources = [tensor.term for tensor in values.values()]
    needed, wholes = set(output.ancestry(inputs)), dict[Slot, ir.Weight]()
    for place, symbol in enumerate(tape.symbols):
        if symbol not in needed:
            continue
        if (tensor := parameter_of(symbol)) is None:
            values[symbol] = _translated(symbol, place, values, inputs)
        else:
            slot = parameters.slot(tensor)
            whole = wholes.setdefault(slot, slot.read())
            values[symbol] = Tensor.stored(terms, Constant.of(whole.name, whole.values))
    if not isinstance(result := values[output], Tensor):
        raise NotRowwise("gives no tensor")
    matmuls = [term for term in between([result.term]) if term.op == "matmul"]
    read_first = set(between(matmuls[:1]))
    order = tuple(sorted(range(len(inputs)), key=lambda place: sources[place] not in read_first))
    widths = input_widths([result.term], sources)
    if not len(widths) == len(inputs) <= 2:
        raise NotRowwise("has other inputs than x and a residual")
    ports = {
        sources[p]: ir.Input(key, widths[sources[p]])
        for key, p in zip(("x", "residual"), order, strict=False)
    }
    graph, _ = split_matmuls(lift([result.term], ports, name, shared_weight))
    _require_replaceable(graph)
    return graph, {slot: views_of(slot, whole, graph.weights) for slot, whole in wholes.items()}, order


def _translated(symbol: Symbol, place: int, values: dict[Symbol, Any], inputs: Sequence[Symbol]) -> Any:
    """Translates one symbol, unless its result depends on when a write came, or on the rank of an input."""
    target, *_ = separate_target(symbol.op, symbol.args, symbol.kwargs)
    if target is not None and not (isinstance(target, Symbol) and target.writes):
        raise NotRowwise("writes in place")
    if any(each.written_at < place and each not in inputs and each.name != "chunk" for each in symbol.inputs):
        raise NotRowwise("reads a value that was written to")
    args, kwargs = symbol.arguments(values)
    given = leaves((args, kwargs))
    if any(isinstance(each, torch.Tensor) for each in given):
        raise NotRowwise("reads a tensor that is no parameter")
    result = translate(symbol.op, args, kwargs, ())
    operands = [each for each in given if isinstance(each, Tensor)]
    for tensor in (each for each in leaves(result) if isinstance(each, Tensor)):
        adds_axes = symbol.name not in _PRODUCTS and any((each.rank or 0) > 1 for each in operands)
        if not tensor.is_constant and (tensor.axes or adds_axes):
            raise NotRowwise("depends on its input's rank")
        is_view = tensor.term.op == "slice" or any(tensor.term is each.term for each in operands)
        if symbol.writes and (tensor.is_constant or (is_view and symbol.name not in VIEWS)):
            raise NotRowwise("is a view that is written to")
    return result


def _require_replaceable(graph: Graph) -> None:
    if graph.has_residual_input and graph.inputs["residual"].width != graph.d_out:
        raise NotRowwise("has a second input that is no residual")
    functions = [node.function for node in graph.nodes if isinstance(node, ir.Pointwise)]
    if any(SCALARS[f].jumps for f in functions) or any(isinstance(node, ir.Quantize) for node in graph.nodes):
        raise NotRowwise("rounds or compares, so a last bit can change its result")
    if functions:
        reference = Reference(graph)
        narrow = evaluate(graph, *reference.rows, dtype=np.float32)
        if not np.all(np.isfinite(narrow)) or reference.errors(narrow, reference.exact).max() > _STABLE:
            raise NotRowwise("is too sensitive to rounding to be checked")


def _hidden_layers(graph: Graph) -> int:
    """Counts the most times that a path goes from a matmul, through something nonlinear, to another.

    It is 0 if something nonlinear follows the last matmul, since that is the next part of the model.
    """
    # Each node's count, and whether a matmul and then something nonlinear came since.
    state: dict[ir.Node, tuple[int, int]] = {}
    for node in graph.nodes:
        count, phase = max((state[source] for source in node.inputs), default=(0, 0))
        if isinstance(node, ir.MatMul):
            count, phase = count + (phase == 2), 1
        elif phase and isinstance(node, ir.Activation | ir.Clip | ir.Multiply | ir.Pointwise):
            phase = phase if is_rescaling(node) else 2
        state[node] = count, phase
    count, phase = state[graph.output]
    return 0 if phase == 2 else count


def kind_of(graph: Graph) -> Kind | None:
    """Gives the kind of block that a graph is. Several in a row are none: each is replaced by itself."""
    depth, matmuls = _hidden_layers(graph), len(graph.matmuls)
    if depth == 1 or (depth and matmuls <= MOST_MATRICES):
        return "ffn"
    if not matmuls:
        return "norm" if len(graph.nodes) == 2 and isinstance(graph.output, Norm) else None
    is_plain = all(isinstance(node, Input | MatMul | Bias | Scale | Norm | Residual) for node in graph.nodes)
    return "dense" if matmuls == 1 and is_plain else None
