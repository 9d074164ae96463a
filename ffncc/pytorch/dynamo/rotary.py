"""Moves rotary position embeddings from the heads back onto the rows that a kernel computes.

For one token, the fourteen small operations that they take in each layer cost a third as much as its weights.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ffncc.frontends import terms
from ffncc.frontends.terms.shapes import rearranged
from ffncc.pytorch.dynamo.analysis import GraphInfo, is_plain, leading, size_of
from ffncc.pytorch.dynamo.effects import example


def rotated(rows: Tensor, cos: Tensor, sin: Tensor, head: int) -> Tensor:
    """Rotates each head within the rows. `cos` and `sin` are from `tiled`."""
    return rows * cos + torch.unflatten(rows, -1, (-1, 2, head // 2)).flip(-2).flatten(-3) * sin


def translate_rotated(rows: terms.Tensor, cos: terms.Tensor, sin: terms.Tensor, head: int) -> terms.Tensor:
    return rows * cos + rearranged(rows, -1, lambda at: at.reshape(-1, 2, head // 2)[:, ::-1].ravel()) * sin


def tiled(table: Tensor, batch: int, heads: int, is_sine: bool) -> Tensor:
    """Turns (1 or batch, tokens, head) into a row for each token. A sine's first halves change sign."""
    if is_sine:
        first, second = table.chunk(2, -1)
        table = torch.cat((-first, second), -1)
    return table.expand(batch, -1, -1).repeat(1, 1, heads)


def move_rotations(info: GraphInfo) -> None:
    graph, tables = info.module.graph, dict[object, fx.Node]()
    for node in list(graph.nodes):
        if not (found := _rotation(node)):
            continue
        heads, view, rows, cos, sin = found
        steps = _steps(node, {rows, cos, sin})
        if not all(is_plain(example(each)) and not info.effects.is_written(each) for each in steps):
            continue
        batch, count, length, head = map(size_of, example(heads).shape)
        batch = info.sizes.get(batch, batch)
        fits = all(leading(each)[1:] == (length,) and example(each).shape[-1] == head for each in (cos, sin))
        if not (fits and isinstance(batch, int | fx.Node) and example(node).shape == example(heads).shape):
            continue
        with graph.inserting_before(node):
            keys = [(cos, batch, count, False), (sin, batch, count, True)]
            tables |= {key: _add(graph, tiled, *key) for key in keys if key not in tables}
            turned = _add(graph, rotated, rows, *map(tables.__getitem__, keys), head)
            in_heads = _add(graph, Tensor.view, turned, *view.args[1:])
            node.replace_all_uses_with(_add(graph, torch.transpose, in_heads, 1, 2))


def _steps(node: fx.Node, sources: set[fx.Node]) -> set[fx.Node]:
    """Gives the tensors from `sources` to `node`, both included."""
    inputs = [] if node in sources else [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
    return {node}.union(*(_steps(each, sources) for each in inputs))


def _add(graph: fx.Graph, function: Callable[..., Any], *args: Any) -> fx.Node:
    is_method = function is Tensor.view
    node = graph.call_method("view", args) if is_method else graph.call_function(function, args)
    with example(args[0]).fake_mode:
        node.meta["example_value"] = function(*fx.map_arg(args, example))
    return node


def _rotation(node: fx.Node) -> tuple[fx.Node, ...] | None:
    """Matches heads * cos + cat(-heads[..., half:], heads[..., :half]) * sin, as transformers spells it."""
    try:
        straight, crossed = _arguments(node, operator.add)
        (heads, cos), (halves, sin) = _arguments(straight, operator.mul), _arguments(crossed, operator.mul)
        (cos, cos_axis), (sin, sin_axis) = _arguments(cos, "unsqueeze"), _arguments(sin, "unsqueeze")
        (negated, first), cat_axis = _arguments(halves, torch.cat)
        [second] = _arguments(negated, operator.neg)
        view, *swapped = _arguments(heads, "transpose")
        rows, *_ = _arguments(view, "view")
        _, _, count, head = map(size_of, example(view).shape)
    except (TypeError, ValueError):  # An operation is another one, or has other arguments.
        return None
    if not (isinstance(count, int) and isinstance(head, int)) or head % 2 or view.kwargs:
        return None
    wanted = [[heads, (..., half)] for half in (slice(None, head // 2), slice(head // 2, None))]
    is_halved = [_arguments(half, operator.getitem) for half in (first, second)] == wanted
    has_axes = swapped == [1, 2] and cos_axis == sin_axis == 1 and cat_axis in (-1, 3)
    is_by_token = leading(rows) == leading(view)[:2]
    return (heads, view, rows, cos, sin) if is_halved and has_axes and is_by_token else None


def _arguments(node: Any, target: object) -> list[Any]:
    """Gives the arguments of a call of `target`, and none for anything else."""
    is_call = isinstance(node, fx.Node) and node.target == target
    return [*node.args, *node.kwargs.values()] if is_call else []
